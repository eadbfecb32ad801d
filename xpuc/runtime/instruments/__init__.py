"""Watching a compiled model on a device, for `xpuc bench`, `profile`, `tune` and `verify`."""
