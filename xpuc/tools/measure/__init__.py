"""Measuring a compiled model on a device, for `xpuc bench`, `profile` and `tune`."""
