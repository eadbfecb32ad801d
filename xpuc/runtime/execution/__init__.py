"""Running a variant on an open device: memory, state, submissions and faults."""
