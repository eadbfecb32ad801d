"""A typed builder of SPIR-V modules, in which the schedules are written."""
