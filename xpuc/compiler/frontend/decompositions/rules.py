"""The tables that decompositions register in. A rule may decline by returning `NotImplemented`."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from xpuc.compiler.frontend.registering import registering
from xpuc.ir.shapes import LARGEST_INDEX

Rule: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=Rule)

aten = torch.ops.aten

HALVES = (torch.float16, torch.bfloat16)

RULES: dict[Any, Rule] = {}
"""Applied wherever the operator turns up, inside other rules too. Mutation has been removed by then."""

COMPOSITE_RULES: dict[Any, Rule] = {}
"""Applied to the model's own calls, before PyTorch's dispatcher can break them up in its own way."""


class Unsupported(Exception):
    """A use of a rule's operator that cannot be compiled, with the reason in the user's terms."""


def rule(*operators: Any) -> Callable[[_Function], _Function]:
    return registering(RULES, operators)


def composite_rule(*operators: Any) -> Callable[[_Function], _Function]:
    return registering(COMPOSITE_RULES, operators)


def pure_overloads(packet: Any) -> list[Any]:
    """Those of an operator that write to no argument."""
    overloads = [getattr(packet, name) for name in packet.overloads()]
    return [each for each in overloads if not each._schema.is_mutable]


def widen(x: Tensor) -> Tensor:
    """Half types are for storage: PyTorch computes on them in float32."""
    return x.float() if x.dtype in HALVES else x


def is_integral(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and not dtype.is_complex


def largest_value(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    return int(min(size.node.shape_env.bound_sympy(size.node.expr).upper, LARGEST_INDEX))
