"""Remembering the arithmetic on symbolic sizes, which is most of what a tensor costs while tracing.

For each new tensor PyTorch multiplies and compares its sizes and strides, dozens of times and through SymPy.
A model has only a few different ones.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import TypeAlias

from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

from xpuc.compiler.frontend.capture.interception import replacing

_Operation: TypeAlias = Callable[[SymNode, SymNode], SymNode]

_OPERATIONS = (
    "add",
    "sub",
    "mul",
    "int_floordiv",
    "mod",
    "sym_min",
    "sym_max",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
)
"""They build an expression and decide nothing, so they leave no guard."""


@contextlib.contextmanager
def remembering_arithmetic() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _OPERATIONS:
            stack.enter_context(replacing(SymNode, name, _remembered(getattr(SymNode, name))))
        yield


def _remembered(operation: _Operation) -> _Operation:
    results: dict[Hashable, SymNode] = {}

    def remembered(a: SymNode, b: SymNode) -> SymNode:
        if not (isinstance(b, SymNode) and type(a._hint) is int and type(b._hint) is int):
            return operation(a, b)
        mode = get_proxy_mode()
        key = mode, a.shape_env, a.expr, a.constant, b.expr, b.constant
        if (result := results.get(key)) is None:
            result = results[key] = operation(a, b)
        # A tracer knows a result by its identity, and takes a new one for the value of its own operation.
        return result if mode else result.with_shape_env(result.shape_env)

    return remembered
