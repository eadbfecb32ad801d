"""A variant's debug member: the dtype, shape and layout of every launch's results, for `xpuc verify`.

It is optional. Loading a model carries it along as bytes, unless its layers are split between variants.
"""

from typing import Any

import msgspec

from xpuc.support.errors import XpucError


class LaunchResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """One tensor that a launch writes, and how it lies in its buffer."""

    dtype: str
    """Kernels do not tell unsigned integers from signed ones, so an integer's dtype is the signed one."""
    shape: tuple[Any, ...]
    """Size expressions, in the order of the model's dimensions."""
    order: tuple[int, ...]
    """The dimensions as they are stored, from outermost to innermost."""
    panel: int = 0
    """If set, the outermost dimension is cut into panels this wide, and the place in a panel goes innermost.
    The last panel is padded."""
    paired: int = 0
    """If set, so many of the last dimensions are stored as one, padded, in words of 32 bits.
    The place in a word goes inside that in a panel."""
    is_partial: bool = False
    """True if it is a step inside an operator, which a later launch completes."""
    stacked: int = 0
    """So many of the outermost dimensions lie outside the panels, which then cut the next one."""
    value: str = ""
    """If set, a result of this entry point that has the same, in any variant, can stand in for it."""


class DebugInfo(msgspec.Struct, frozen=True):
    results: dict[str, list[list[LaunchResult]]]
    """By entry point or `init`, then by launch, then in the order of the launch's `writes`."""


def debug_member(target: str) -> str:
    return f"{target}/debug.json"


def encode_debug_info(info: DebugInfo) -> bytes:
    return msgspec.json.encode(info)


def decode_debug_info(member: bytes) -> DebugInfo:
    try:
        return msgspec.json.decode(member, type=DebugInfo)
    except (ValueError, RecursionError) as error:
        raise damaged_debug_info(error) from error


def damaged_debug_info(problem: object) -> XpucError:
    return XpucError(f"the artifact's debug information is damaged: {problem}", "compile the model again")
