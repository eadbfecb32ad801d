"""Reading a tensor's value into Python while it is traced: `bool(t)`, `t.item()` and `torch.equal`."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import TorchFunctionMode
from torch.types import py_sym_types
from torch.utils.weak import WeakIdKeyDictionary

from xpuc.compiler.frontend.capture.data_access import has_given_data
from xpuc.compiler.frontend.paths.composites import COMPOSITES
from xpuc.compiler.frontend.paths.oracle import Oracle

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
        if func is torch.as_tensor and isinstance(args[0], list | tuple) and any(map(is_from_data, args[0])):
            return torch._refs.tensor(*args, **kwargs)
        if not is_traced(args[0]):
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


def is_traced(value: Any) -> bool:
    return isinstance(value, FakeTensor | FunctionalTensor) or is_from_data(value)


def is_from_data(value: Any) -> bool:
    return isinstance(value, py_sym_types) and value.node.hint is None


def _version(x: Tensor) -> Hashable:
    """A tensor from inference mode does not count the writes to it, nor does any count those to `.data`."""
    return object() if x.is_inference() or has_given_data(x) else x._version
