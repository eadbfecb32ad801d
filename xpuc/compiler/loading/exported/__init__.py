"""Files from `torch.export.save`."""
