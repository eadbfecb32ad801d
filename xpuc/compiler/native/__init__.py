"""Machine code for Intel GPUs, from Intel's offline compiler."""
