"""Running a variant on an open device: instructions, recordings, memory, state, submissions and faults."""
