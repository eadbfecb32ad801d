"""What only Intel's GPUs have: XMX, block reads, and a GEMV on the integer dpas."""
