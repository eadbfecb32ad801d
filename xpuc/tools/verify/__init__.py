"""`xpuc verify`: comparing an artifact with its model, and finding the first kernel that diverges."""

from xpuc.tools.verify.report import VerifyOptions, verify
from xpuc.tools.verify.text import format_report

__all__ = ["VerifyOptions", "format_report", "verify"]
