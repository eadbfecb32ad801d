"""Intel GPUs, through the Level Zero loader."""
