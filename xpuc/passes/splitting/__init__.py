"""The pass `split-tensors`: which programs it changes, and how it cuts their tensors and ops."""
