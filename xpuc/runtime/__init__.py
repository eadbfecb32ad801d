"""A compiled model on a device.

Loading: `devices` lists the devices, best first; `selection` finds the first that can run a variant;
`placement` tests that choice on the device, and adds the weights.

Calling: `model` is what users hold; `arguments` flattens a call; `device_tensors` keeps results on the
device; `leases` lets models share one. `execution/` runs the call, through one of the `drivers/`.
"""
