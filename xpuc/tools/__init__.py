"""What the commands do with a compiled model or a machine: run, inspect, verify, measure and diagnose."""
