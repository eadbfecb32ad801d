"""From a PyTorch model to an artifact. `pipeline` runs the stages, and the folders are the larger ones."""
