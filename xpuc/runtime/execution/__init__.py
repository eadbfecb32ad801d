"""Running a variant on an open device: memory, state and submissions."""
