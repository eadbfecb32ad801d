"""The scalar operations of a kernel."""
