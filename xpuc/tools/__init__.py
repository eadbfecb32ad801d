"""Tools that look at a compiled model."""
