"""Holding an artifact to eager PyTorch, and finding the kernel that is to blame."""

from xpuc.tools.verify.report import Options, verify

__all__ = ["Options", "verify"]
