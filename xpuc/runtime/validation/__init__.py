"""What an artifact must pass before a driver sees any of it."""

from xpuc.runtime.validation.kernels import ELF_MAGIC
from xpuc.runtime.validation.manifests import validate

__all__ = ["ELF_MAGIC", "validate"]
