"""The version of the package, apart from it so that building reads it without importing NumPy."""

__version__ = "0.2.0"
