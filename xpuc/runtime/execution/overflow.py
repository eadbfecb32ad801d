"""The fault of a value that `precision="fp16"` cannot hold, as kernels report it and as callers see it."""

from collections.abc import Sequence

from xpuc.format.dtypes import Array
from xpuc.support.errors import XpucError

OVERFLOW = "an operand is beyond 65504, the largest fp16"
"""The message of the assert."""


class Fp16OverflowError(XpucError):
    outputs: Sequence[Array] = ()
    """What the call computed all the same, for `xpuc verify` to compare."""

    @classmethod
    def of(cls, fault: str, outputs: Sequence[Array]) -> "Fp16OverflowError":
        error = cls(fault, "compile with the precision bf16, or with inputs as large as these as the example")
        error.outputs = outputs
        return error
