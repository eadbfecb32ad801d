"""Running a model in PyTorch, to find what capturing it would miss."""
