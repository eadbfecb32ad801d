"""Reading a tensor's value into Python while it is traced: `bool(t)`, `int(t)`, `torch.equal`, and text."""

import contextlib
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import TorchFunctionMode
from torch.types import py_sym_types
from torch.utils.weak import WeakIdKeyDictionary

from xpuc.compiler.frontend.capture.data_access import has_given_data
from xpuc.compiler.frontend.capture.interception import module_of, replacing, runs_in_eager
from xpuc.compiler.frontend.paths.composites import COMPOSITES
from xpuc.compiler.frontend.paths.oracle import OWN, Oracle
from xpuc.compiler.frontend.paths.raising import UNKNOWN_TEXT

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_IN_CONDITIONS = {
    *_COMPARISONS,
    *(f"__{name}__" for name in (*_COMPARISONS, "invert", "and", "or")),
    *(
        "any",
        "all",
        "sum",
        "mean",
        "max",
        "min",
        "norm",
        "abs",
        "count_nonzero",
        "isnan",
        "isinf",
        "isfinite",
    ),
}
"""Functions that give the same result for the same operands, and that conditions are commonly made of."""


class ValueReads(TorchFunctionMode):
    """A value that is computed and read a second time is the same symbol, and so no second question."""

    def __init__(self, oracle: Oracle) -> None:
        super().__init__()
        self._oracle = oracle
        self.begin_call()

    def begin_call(self) -> None:
        self._recipes: Any = WeakIdKeyDictionary()
        self._items: dict[Hashable, Any] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not args:
            return func(*args, **kwargs)
        if func is torch.as_tensor and isinstance(args[0], list | tuple) and any(map(_is_from_data, args[0])):
            return torch._refs.tensor(*args, **kwargs)
        if not _is_traced(args[0]):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if func is torch._assert:
            return self._assert(*args, **kwargs)
        if name in ("__bool__", "is_nonzero"):
            return bool(self._truth(args[0]))
        if name == "item":
            return self._item(args[0], args[0].item)
        if composite := COMPOSITES.get(getattr(func, "overloadpacket", func)):
            with self:
                result = composite(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        if name in _IN_CONDITIONS and isinstance(result, Tensor) and "out" not in kwargs:
            recipe = func, *kwargs, *map(self._recipe, (*args, *kwargs.values()))
            self._recipes[result] = recipe, _version(result)
        return result

    def _recipe(self, value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return (type(value), value) if isinstance(value, int | float) else object()
        recipe, version = self._recipes.setdefault(value, (object(), _version(value)))
        return recipe, version, _version(value)

    def _item(self, x: Tensor, read: Callable[[], Any], purpose: str = "") -> Any:
        if (key := (self._recipe(x), purpose)) not in self._items:
            self._items[key] = read()
        return self._items[key]

    def _truth(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x if isinstance(x, torch.SymBool) else x != 0
        torch._check(
            x.numel() == 1, lambda: "Boolean value of a tensor without exactly one value is ambiguous"
        )
        if x.is_floating_point() or x.is_complex():
            return self._item(x, lambda: (x != 0).item(), "truth")
        return self._truth(self._item(x, x.item))

    def _assert(self, condition: Any, message: str) -> None:
        holds = self._truth(condition)
        if not (isinstance(holds, torch.SymBool) and self._oracle.require(holds, lambda: message)):
            torch._assert(bool(holds), message)


def _is_traced(value: Any) -> bool:
    return isinstance(value, FakeTensor | FunctionalTensor) or _is_from_data(value)


def _is_from_data(value: Any) -> bool:
    return isinstance(value, py_sym_types) and value.node.hint is None


def _version(x: Tensor) -> Hashable:
    """A tensor from inference mode does not count the writes to it, nor does any count those to `.data`."""
    return object() if x.is_inference() or has_given_data(x) else x._version


# `int`, `float` and `range` insist on plain numbers, so they are replaced where they meet data.


def _as_number(convert: Callable[[Any], Any], value: Any) -> Any:
    number = value.item() if isinstance(value, Tensor) else value
    return convert(torch.sym_ite(number, 1, 0) if isinstance(number, torch.SymBool) else number)


def _as_range(*bounds: Any) -> Any:
    """A tensor, which serves as an index, as in `x[range(n), labels]`. A loop over it is still refused."""
    numbers = [_as_number(torch.sym_int, each) for each in bounds]
    return torch.arange(*numbers) if any(map(_is_from_data, numbers)) else range(*numbers)


class _StandIn(type):
    """The type of a stand-in for a builtin, which serves `isinstance` and `==` as that does."""

    builtin: type
    on_data: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_symbolic = any(_is_traced(each) or isinstance(each, py_sym_types) for each in args)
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
    builtin.__name__: _StandIn(builtin.__name__, (), {"builtin": builtin, "on_data": on_data})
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
    return lambda value: of_tensor(_as_tensor(value)).item() if _is_traced(value) else plain(value)


def _minding_nan(compare: Callable[[Any, Any], Any], name: str) -> Callable[[Any, Any], Any]:
    """To SymPy, `v != v` is false."""

    def compared(a: Any, b: Any) -> Any:
        is_itself = _is_from_data(a) and isinstance(b, torch.SymFloat) and a.node.expr == b.node.expr
        if is_itself and _is_models_call():
            return getattr(_as_tensor(a), name)(_as_tensor(b)).item()
        return compare(a, b)

    return compared


def _is_models_call() -> bool:
    frame = sys._getframe()
    while frame.f_back and module_of(frame).startswith(OWN):
        frame = frame.f_back
    return runs_in_eager(frame) and module_of(frame) != "torch"


@contextlib.contextmanager
def leaving_gaps_in_text() -> Iterator[None]:
    """The model's messages get an ellipsis for what is traced, and not a symbol's name or a `TypeError`."""

    def with_gap(method: Callable[[Any], str]) -> Callable[[Any], str]:
        return lambda value: UNKNOWN_TEXT if _is_models_call() else method(value)

    def __format__(value: Any, specification: str) -> str:
        text = str(value)
        return UNKNOWN_TEXT if specification else text

    with contextlib.ExitStack() as stack:
        for kind in (FakeTensor, FunctionalTensor, *py_sym_types):
            stack.enter_context(replacing(kind, "__repr__", with_gap(kind.__repr__)))
            stack.enter_context(replacing(kind, "__format__", __format__))
        yield
