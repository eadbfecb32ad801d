"""Stand-ins for `int`, `float`, `range` and `math.isnan`, which insist on plain numbers."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.types import py_sym_types

from xpuc.compiler.frontend.capture.interception import replacing
from xpuc.compiler.frontend.paths.oracle import is_models_call
from xpuc.compiler.frontend.paths.reads import is_from_data, is_traced


def _as_number(convert: Callable[[Any], Any], value: Any) -> Any:
    number = value.item() if isinstance(value, Tensor) else value
    return convert(torch.sym_ite(number, 1, 0) if isinstance(number, torch.SymBool) else number)


def _as_range(*bounds: Any) -> Any:
    """A tensor, which serves as an index, as in `x[range(n), labels]`. A loop over it is still refused."""
    numbers = [_as_number(torch.sym_int, each) for each in bounds]
    return torch.arange(*numbers) if any(map(is_from_data, numbers)) else range(*numbers)


class BuiltinStandIn(type):
    """The type of a stand-in for a builtin, which serves `isinstance` and `==` as that does."""

    builtin: type
    on_data: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_symbolic = any(is_traced(each) or isinstance(each, py_sym_types) for each in args)
        return cls.on_data(*args) if is_symbolic else cls.builtin(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.builtin, name)

    def __instancecheck__(cls, instance: object) -> bool:
        is_symbolic = isinstance(instance, py_sym_types)
        return issubclass(instance.node.pytype if is_symbolic else type(instance), cls.builtin)  # type: ignore[attr-defined]

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.builtin)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.builtin

    def __hash__(cls) -> int:
        return hash(cls.builtin)


_STAND_INS = {
    builtin.__name__: BuiltinStandIn(builtin.__name__, (), {"builtin": builtin, "on_data": on_data})
    for builtin, on_data in (
        (int, partial(_as_number, torch.sym_int)),
        (float, partial(_as_number, torch.sym_float)),
        (range, _as_range),
    )
}


def converts_with_builtin(frame: FrameType, namespaces: Sequence[dict[str, Any]]) -> bool:
    """Whether the frame's function names one of those builtins, and its module is not yet among these."""
    is_new = all(each is not frame.f_globals for each in namespaces)
    return is_new and not _STAND_INS.keys().isdisjoint(frame.f_code.co_names)


@contextlib.contextmanager
def reading_numbers(namespaces: Sequence[dict[str, Any]]) -> Iterator[None]:
    """Those builtins keep data symbolic in these modules, as `math.isnan` and the like do in all."""
    with contextlib.ExitStack() as stack:
        for namespace in namespaces:
            for name in _STAND_INS.keys() - namespace.keys():
                namespace[name] = _STAND_INS[name]
                stack.callback(namespace.pop, name, None)
        for name in ("isnan", "isinf", "isfinite"):
            stack.enter_context(
                replacing(math, name, _classifying(getattr(math, name), getattr(torch, name)))
            )
        for name in ("__eq__", "__ne__"):
            comparison = _minding_nan(getattr(torch.SymFloat, name), name)
            stack.enter_context(replacing(torch.SymFloat, name, comparison))
        yield


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=torch.float64)


def _classifying(plain: Callable[[Any], bool], of_tensor: Callable[[Tensor], Tensor]) -> Callable[[Any], Any]:
    return lambda value: of_tensor(_as_tensor(value)).item() if is_traced(value) else plain(value)


def _minding_nan(compare: Callable[[Any, Any], Any], name: str) -> Callable[[Any, Any], Any]:
    """To SymPy, `v != v` is false."""

    def compared(a: Any, b: Any) -> Any:
        is_itself = is_from_data(a) and isinstance(b, torch.SymFloat) and a.node.expr == b.node.expr
        if is_itself and is_models_call():
            return getattr(_as_tensor(a), name)(_as_tensor(b)).item()
        return compare(a, b)

    return compared
