"""The errors for the faults that kernels report: a failed assert stores its number in the fault buffer."""

from collections.abc import Sequence

from xpuc.format.dtypes import Array
from xpuc.support.errors import XpucError

OVERFLOW = "an operand is beyond 65504, the largest fp16"
"""The message of the assert on a value that `precision="fp16"` cannot hold."""


class Fp16OverflowError(XpucError):
    outputs: Sequence[Array] = ()
    """What the call computed all the same, for `xpuc verify` to compare."""


def fault_error(faults: Sequence[str], code: int, outputs: Sequence[Array] = ()) -> XpucError:
    """`faults` are the messages of a program's asserts, and `code` is the value in the fault buffer."""
    if not 0 < code <= len(faults):
        return XpucError(f"a kernel reported the unknown fault {code}")
    message = faults[code - 1]
    if OVERFLOW not in message:
        return XpucError(message, "check the values of the inputs, such as indices, labels and divisors")
    error = Fp16OverflowError(
        message, "compile with the precision bf16, or with inputs as large as these as the example"
    )
    error.outputs = outputs
    return error
