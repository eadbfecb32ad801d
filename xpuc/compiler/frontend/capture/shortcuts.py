"""Sparing PyTorch's tracer work that it repeats, or whose result nothing reads. The graph stays the same."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from types import CodeType, SimpleNamespace
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.passes.shape_prop import _extract_tensor_metadata

from xpuc.compiler.frontend.capture.interception import replacing

aten = torch.ops.aten

_Operation: TypeAlias = Callable[[SymNode, SymNode], SymNode]

_ARITHMETIC = ("add", "sub", "mul", "int_floordiv", "mod", "sym_min", "sym_max")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
"""Like the arithmetic, they build an expression and decide nothing, so they leave no guard."""


@contextlib.contextmanager
def taking_shortcuts() -> Iterator[None]:
    replacements: list[tuple[object, str, object]] = [
        *((SymNode, name, _remembered(getattr(SymNode, name))) for name in (*_ARITHMETIC, *_COMPARISONS)),
        (sympy.Expr, "is_number", property(cache(sympy.Expr.is_number.fget))),
        (FakeTensorMode, "_dispatch_impl", _without_inner_caching(FakeTensorMode._dispatch_impl)),
        (
            proxy_tensor,
            "_extract_tensor_metadata",
            partial(_extract_tensor_metadata, include_contiguity=False),
        ),
        (fx.proxy, "CapturedTraceback", _remembered_frames()),
    ]
    with _use_lazy_graph_module(True), contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(replacing(*replacement))
        yield


def _remembered(operation: _Operation) -> _Operation:
    """For each new tensor PyTorch multiplies and compares its sizes, dozens of times and through SymPy."""
    results: dict[Hashable, SymNode] = {}

    def remembered(a: SymNode, b: SymNode) -> SymNode:
        if not (isinstance(b, SymNode) and _is_integer(a) and _is_integer(b) and a.shape_env):
            return operation(a, b)
        mode = proxy_tensor.get_proxy_mode()
        key = mode, a.shape_env, a.expr, a.constant, b.expr, b.constant
        if (result := results.get(key)) is None:
            result = results[key] = operation(a, b)
        # A tracer knows a result by its identity, and takes a new one for the value of its own operation.
        return result if mode else result.with_shape_env(a.shape_env)

    return remembered


def _is_integer(node: SymNode) -> bool:
    return type(node._hint) is int or (node._hint is None and node.pytype is int)


def _without_inner_caching(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    """Once an operator is cached, the steps of its shape function do not come again."""

    def uncached(mode: FakeTensorMode, func: Any, *args: Any) -> Any:
        # Each matmul ends in it. It has the shape function of `view`, but is never cached.
        if func is aten._unsafe_view.default and mode.cache_enabled:
            return mode.dispatch(aten.view.default, *args)
        was_enabled, mode.cache_enabled = mode.cache_enabled, False
        try:
            return dispatch(mode, func, *args)
        finally:
            mode.cache_enabled = was_enabled

    return uncached


def _remembered_frames() -> object:
    """Export describes the whole stack for each node: a hundred frames, nearly all as they were."""
    described: dict[tuple[int, int], tuple[CodeType, traceback.FrameSummary]] = {}

    def summary() -> list[traceback.FrameSummary]:
        stack, frame = [], sys._getframe().f_back
        while frame:
            if (key := (id(code := frame.f_code), frame.f_lasti)) not in described:
                described[key] = code, traceback.FrameSummary(code.co_filename, frame.f_lineno, code.co_name)
            stack.append(described[key][1])
            frame = frame.f_back
        return stack[::-1]

    return SimpleNamespace(extract=lambda: SimpleNamespace(summary=summary))
