"""The MLIR passes, one to a file. `order` lists them, and `base` says what a pass is."""
