"""The table of rules for complex operands, and what they are written with."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table as every_decomposition
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.decompositions.rules import Rule
from xpuc.compiler.frontend.primitives import join, part
from xpuc.compiler.frontend.registering import registering
from xpuc.ir.origin import Refusal

Parts: TypeAlias = tuple[Tensor, Tensor]

NOT_FOR_COMPLEX = "it is not supported for complex numbers"
_RULES: dict[Any, Rule] = {}


def complex_rule(*operators: Any) -> Callable[[Rule], Rule]:
    return registering(_RULES, operators)


def with_complex_rules(table: Mapping[Any, Rule]) -> dict[Any, Rule]:
    """xpuc's other rules assume real numbers. PyTorch's do not, so they fill the gaps."""
    general = {
        operator: rule
        for operator, rule in every_decomposition.items()
        if isinstance(operator, torch._ops.OpOverload) and not operator._schema.is_mutable
    }
    general |= _RULES
    return {
        operator: functools.partial(_either, general.get(operator), table.get(operator))
        for operator in (*general, *table)
    }


def _either(for_complex: Rule | None, for_real: Rule | None, /, *args: Any, **kwargs: Any) -> Any:
    rule = for_complex if involves_complex((*args, *kwargs.values())) else for_real
    return rule(*args, **kwargs) if rule else NotImplemented


def involves_complex(arguments: Iterable[Any]) -> bool:
    return any(
        involves_complex(each) if isinstance(each, list | tuple) else is_complex(each) for each in arguments
    )


def is_complex(value: Any) -> bool:
    dtype = value.dtype if isinstance(value, Tensor) else value
    return dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(value, complex)


def part_of(value: Any, which: int) -> Any:
    """Of a tensor or a number, complex or not."""
    if isinstance(value, Tensor):
        return part(value, which) if value.is_complex() else torch.zeros_like(value) if which else value
    number = (value.real, value.imag) if isinstance(value, complex) else (value, 0)
    return number[which]


def parts(value: Any, dtype: torch.dtype | None = None) -> Parts:
    """Of a tensor or a number, once it is converted to `dtype`."""
    real = (dtype or value.dtype).to_real()
    first, second = (
        each.to(real) if isinstance(each, Tensor) else torch.scalar_tensor(each, dtype=real)
        for each in (part_of(value, 0), part_of(value, 1))
    )
    return first, second


def joined(real: Tensor, imag: Tensor) -> Tensor:
    dtype = torch.promote_types(real.dtype, imag.dtype)
    return join(*torch.broadcast_tensors(real.to(dtype), imag.to(dtype)))


# Takes the complex dtypes out of a traced graph.

aten = torch.ops.aten


def make_real(graph: fx.Graph) -> list[Refusal]:
    """Afterwards each complex value is a real one with a last axis of 2. Gives the calls that had no rule."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    refusals = [Refusal(node.meta["origin"], reason) for node in calls if (reason := _obstacle(node))]
    for node in calls:
        if node.target is aten.view_as_real.default:
            node.target = aten.alias.default
        elif node.target is part:
            _take_part(node, *node.args)
    for node in graph.nodes:
        if involves_complex([node.meta.get("val")]):
            node.meta["val"] = pytree.tree_map_only(torch.Tensor, _as_real, node.meta["val"])
            node.meta.pop("tensor_meta", None)
    return refusals


def _obstacle(node: fx.Node) -> str | None:
    if isinstance(node.meta.get("val"), torch.SymInt | int):
        return None
    examples = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    dtypes = {each.dtype for each in examples if isinstance(each, torch.Tensor) and each.is_complex()}
    if dtypes - {torch.complex64, torch.complex128}:
        return "it needs complex32; use complex64"
    if dtypes and node.target not in (part, join, aten.view_as_real.default):
        return NOT_FOR_COMPLEX
    return None


def _take_part(node: fx.Node, source: Any, which: Any) -> None:
    if source.target is join:
        node.replace_all_uses_with(source.args[which])
        node.graph.erase_node(node)
    else:
        node.target, node.args = aten.select.int, (source, -1, which)


def _as_real(example: torch.Tensor) -> torch.Tensor:
    if not is_complex(example):
        return example
    return example.new_empty((*example.shape, 2), dtype=example.dtype.to_real())
