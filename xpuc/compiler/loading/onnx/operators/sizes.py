"""Arithmetic on shapes, which stays arithmetic on symbolic sizes."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.sizes.assumptions import exact_quotient
from xpuc.compiler.loading.onnx.operators.rules import ON_SIZES, Operand, rule
from xpuc.compiler.loading.onnx.values import Known, Value, is_narrow, numbers, torch_dtype

_KEPT = (torch.int64, torch.int32, torch.float32, torch.float64, torch.bool)
"""The types that hold any size."""


@rule("Shape", folds=False)
def shape(x: Operand, *, start: int = 0, end: int | None = None) -> Known:
    extents = x.shape[start:end]
    return Known.of(extents, [len(extents)])


@rule("Size", folds=False)
def size(x: Operand) -> Known:
    return Known.of([math.prod(x.shape)], [])


def _elementwise(function: Callable[..., Any], dtype: torch.dtype | None, *operands: Known) -> Value:
    arrays = np.broadcast_arrays(*(each.array for each in operands))
    results = list(map(function, *(map(whole, each.ravel().tolist()) for each in arrays)))
    # The host computes in float64, so a float stays a size only while float32 would give the same.
    is_exact = all(exact_quotient(each.node.expr) for each in results if isinstance(each, torch.SymFloat))
    if not is_exact or any(each is NotImplemented for each in results):
        return NotImplemented
    return Known.of(results, arrays[0].shape, dtype or operands[-1].dtype)


def whole(number: Any) -> Any:
    """A float that is a whole number is held as one, since only sums and products of those simplify."""
    return (
        int(number) if isinstance(number, float) and number.is_integer() and abs(number) <= 2**24 else number
    )


def _is_natural(a: Any, b: Any) -> bool:
    """Where the ways to round a quotient agree."""
    return statically_known_true(a >= 0) and statically_known_true(b > 0)


def _magnitude(number: Any) -> Any:
    return torch.sym_max(number, -number)


def _divide(is_float: bool, a: Any, b: Any) -> Any:
    if not statically_known_true(b > 0):
        return NotImplemented
    if is_float:
        return a / b
    return a // b if _is_natural(a, b) else torch.sym_max(a, 0) // b - torch.sym_max(-a, 0) // b


def _comparing(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def compared(a: Any, b: Any) -> Any:
        if isinstance(a, torch.SymBool) or isinstance(b, torch.SymBool):
            a, b = _choose(a, 1, 0), _choose(b, 1, 0)
        result = compare(a, b)
        if statically_known_true(result):
            return True
        return False if statically_known_true(torch.sym_not(result)) else result

    return compared


def _choose(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, bool):
        return a if condition else b
    is_integer = all(type(each) in (int, torch.SymInt) for each in (a, b))
    return b + (a - b) * torch.sym_ite(condition, 1, 0) if is_integer else NotImplemented


def _rounding(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda a: a if isinstance(a, float) and not math.isfinite(a) else function(a)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": _magnitude,
    "Min": lambda *each: reduce(torch.sym_min, each),
    "Max": lambda *each: reduce(torch.sym_max, each),
    "Floor": _rounding(math.floor),
    "Ceil": _rounding(math.ceil),
    "Where": _choose,
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "Equal": _comparing(operator.eq),
    "Less": _comparing(operator.lt),
    "LessOrEqual": _comparing(operator.le),
    "Greater": _comparing(operator.gt),
    "GreaterOrEqual": _comparing(operator.ge),
    "Not": torch.sym_not,
    "And": operator.and_,
    "Or": operator.or_,
}
ON_SIZES |= {name: partial(_elementwise, each, None) for name, each in _ARITHMETIC.items()}
ON_SIZES |= {name: partial(_elementwise, each, torch.bool) for name, each in _LOGIC.items()}


def _div(a: Known, b: Known) -> Value:
    return _elementwise(partial(_divide, a.dtype.is_floating_point), None, a, b)


def _mod(a: Known, b: Known, fmod: int = 0) -> Value:
    if a.dtype.is_floating_point:
        return NotImplemented
    return _elementwise(lambda x, y: x % y if _is_natural(x, y) else NotImplemented, None, a, b)


def _cast(x: Known, to: int, **_: Any) -> Value:
    dtype = torch_dtype(to)
    if is_narrow(to) or dtype not in _KEPT:
        return NotImplemented

    def converted(number: Any) -> Any:
        if dtype == torch.bool:
            return number if x.dtype == dtype else _comparing(operator.ne)(number, 0)
        number = _choose(number, 1, 0) if x.dtype == torch.bool else number
        return number if dtype.is_floating_point else torch.sym_int(number)

    return _elementwise(converted, dtype, x)


def _reducing(combine: Callable[[Any, Any], Any]) -> Callable[..., Value]:
    def reduced(x: Known, axes: Value = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        is_whole = not noop_with_empty_axes or (axes is not None and numbers(axes))
        if len(x.shape) != 1 or x.dtype.is_floating_point or x.dtype == torch.bool or not is_whole:
            return NotImplemented
        return Known.of([reduce(combine, x.elements)], [1] * keepdims, x.dtype)

    return reduced


ON_SIZES |= {
    "Div": _div,
    "Mod": _mod,
    "Cast": _cast,
    "ReduceProd": _reducing(operator.mul),
    "ReduceSum": _reducing(operator.add),
    "ReduceMin": _reducing(torch.sym_min),
    "ReduceMax": _reducing(torch.sym_max),
}
