"""Reading a tensor's value into Python while it is traced: `bool(t)`, `int(t)`, `torch.equal`, and text."""

import builtins
import contextlib
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import sym_eq
from torch.overrides import TorchFunctionMode
from torch.types import py_sym_types
from torch.utils.weak import WeakIdKeyDictionary

from xpuc.compiler.frontend.capture.interception import module_of, replacing, runs_in_eager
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
        if torch.compiler.is_dynamo_compiling() or not (args and _is_traced(args[0])):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if func is torch._assert:
            return self._assert(*args, **kwargs)
        if name in ("__bool__", "is_nonzero"):
            return bool(self._truth(args[0]))
        if name == "item":
            return self._item(args[0], args[0].item)
        if name == "equal":
            return self._equal(*args, **kwargs)
        if name == "allclose":
            return torch.isclose(*args, **kwargs).all().item()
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

    def _equal(self, input: Tensor, other: Tensor) -> Any:
        return bool(sym_eq(input.shape, other.shape)) and (input == other).all().item()


def _is_traced(value: Any) -> bool:
    return isinstance(value, FakeTensor | FunctionalTensor) or _is_from_data(value)


def _is_from_data(value: Any) -> bool:
    return isinstance(value, py_sym_types) and value.node.hint is None


def _version(x: Tensor) -> Hashable:
    """A tensor from inference mode does not count the writes to it."""
    return object() if x.is_inference() else x._version


# Python insists that `int(t)` and `float(t)` give plain numbers. So where they meet data they are replaced.


class _NumberType(type):
    """Of a stand-in for a builtin, which serves `isinstance` and comparisons of types as that does."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        builtin = cls.__base__
        assert builtin is not None
        value = args[0] if len(args) == 1 and not kwargs else None
        if not _is_traced(value):
            return builtin(*args, **kwargs)
        number = value.item() if isinstance(value, Tensor) else value
        if not _is_from_data(number):
            return builtin(number)
        number = torch.sym_ite(number, 1, 0) if isinstance(number, torch.SymBool) else number
        return (torch.sym_int if builtin is int else torch.sym_float)(number)

    def __instancecheck__(cls, instance: object) -> bool:
        # `isinstance(n, int)` holds for a symbolic size only if the model's own code asks it.
        symbolic = torch.SymInt if cls.__base__ is int else torch.SymFloat
        return isinstance(instance, (getattr(builtins, cls.__name__), symbolic))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, getattr(builtins, cls.__name__))

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


_STAND_INS = {kind.__name__: _NumberType(kind.__name__, (kind,), {}) for kind in (int, float)}


def converts_with_builtin(frame: Any) -> bool:
    """Whether the frame's function names `int` or `float`, and its module has not been given others."""
    return any(name in frame.f_code.co_names and name not in frame.f_globals for name in _STAND_INS)


@contextlib.contextmanager
def reading_numbers(namespaces: Sequence[dict[str, Any]]) -> Iterator[None]:
    """`int` and `float` keep data symbolic in these modules, as `math.isnan` and the like do in all."""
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
