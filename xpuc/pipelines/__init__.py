"""Whole jobs over compiled models: generating text, and training."""
