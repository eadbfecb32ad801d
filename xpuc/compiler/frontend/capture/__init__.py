"""From a module to an exported program, mending what `torch.export` gets wrong."""
