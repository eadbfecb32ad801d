"""Holding an artifact to eager PyTorch, and finding the kernel that is to blame."""

from xpuc.compiler.verification.report import Options, verify

__all__ = ["Options", "verify"]
