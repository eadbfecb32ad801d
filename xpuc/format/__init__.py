"""The .xpu file: its manifest, sizes, dtypes, archive, weights and validation."""
