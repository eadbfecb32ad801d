"""The tables that decompositions register in. A rule may decline by returning `NotImplemented`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, fx

from xpuc.compiler.frontend.registering import registering
from xpuc.ir.shapes import LARGEST_INDEX

Rule: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=Rule)

aten = torch.ops.aten

HALVES = (torch.float16, torch.bfloat16)

RULES: dict[Any, Rule] = {}
"""Applied wherever the operator turns up, inside other rules too. Mutation has been removed by then.

An operator of a library that may not be loaded is entered by its name, such as "torchvision::nms".
"""

COMPOSITE_RULES: dict[Any, Rule] = {}
"""Applied to the model's own calls, before PyTorch's dispatcher can break them up in its own way."""


class Unsupported(Exception):
    """A use of a rule's operator that cannot be compiled, with the reason in the user's terms."""


def rule(*operators: Any) -> Callable[[_Function], _Function]:
    return registering(RULES, operators)


def composite_rule(*operators: Any) -> Callable[[_Function], _Function]:
    return registering(COMPOSITE_RULES, operators)


def rule_by_rank(name: str) -> Callable[[_Function], _Function]:
    """For an operator's 2-D and 3-D forms, such as `avg_pool{}d`. The rule takes the rank first."""

    def register(function: _Function) -> _Function:
        for rank in (2, 3):
            rule(getattr(aten, name.format(rank)).default)(partial(function, rank))
        return function

    return register


def pure_overloads(packet: Any) -> list[Any]:
    """Those of an operator that write to no argument."""
    overloads = [getattr(packet, name) for name in packet.overloads()]
    return [each for each in overloads if not each._schema.is_mutable]


def gradients(function: Rule, grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Of a rule's result, by autograd. Only a composite rule runs early enough to ask for them."""
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in inputs]
        found = torch.autograd.grad(function(*leaves), leaves, grad, materialize_grads=True)
    return tuple(each.detach().contiguous() for each in found)


def widen(x: Tensor) -> Tensor:
    """Half types are for storage: PyTorch computes on them in float32."""
    return x.float() if x.dtype in HALVES else x


def is_integral(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and not dtype.is_complex


def largest_value(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    return int(min(size.node.shape_env.bound_sympy(size.node.expr).upper, LARGEST_INDEX))


# PyTorch lets `stride=[2]` stand for every axis. torch-mlir reads past the end of such a list.

_OF_CONVOLUTION = ("stride", "padding", "dilation", "output_padding")


def for_each_axis(values: Sequence[int], rank: int) -> list[int]:
    return [values[axis % len(values)] for axis in range(rank)]


def spell_out_axes(node: fx.Node) -> None:
    if not isinstance(node.target, torch._ops.OpOverload):
        return
    parameters = node.target._schema.arguments
    for place, parameter in enumerate(parameters[: len(node.args)]):
        given: Any = node.args[place]
        if isinstance(given, list | tuple) and len(given) == 1 and (rank := _rank(node, parameter)) > 1:
            node.update_arg(place, for_each_axis(given, rank))


def _rank(node: fx.Node, parameter: Any) -> int:
    """How many axes the parameter has an entry for. A schema's `int[2]` also marks lists of any length."""
    if node.target is torch.ops.aten.convolution.default and parameter.name in _OF_CONVOLUTION:
        return int(node.meta["val"].ndim - 2)
    return (parameter.N or 0) if "pool" in str(node.target) else 0
