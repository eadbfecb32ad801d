"""xpuc's dialect, index expressions, and typed views of linalg ops."""
