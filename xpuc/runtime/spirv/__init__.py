"""SPIR-V binaries, as far as the runtime must read and write them without MLIR."""
