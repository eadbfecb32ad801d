"""Files from `torch.save`, and the user's code that they need."""
