"""A compiled model on a device: choosing the device, and calling the model."""
