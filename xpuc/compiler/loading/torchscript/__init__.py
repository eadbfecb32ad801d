"""Files from `torch.jit.save`."""
