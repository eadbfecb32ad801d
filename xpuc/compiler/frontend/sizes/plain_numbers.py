"""Making symbolic sizes behave as the `int` and `float` that a model has in their place in eager PyTorch."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import sympy
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.overrides import TorchFunctionMode
from torch.utils._sympy.functions import FloatTrueDiv

from xpuc.compiler.frontend.capture.interception import caller, is_foreign, module_of, replacing

_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_TORCH = os.path.dirname(torch.__file__) + os.sep


@contextlib.contextmanager
def passing_for_numbers() -> Iterator[None]:
    """To the model's code, `isinstance(n, int)`, `isinstance(n, Integral)` and `type(n) is int` hold.

    Also `len(x)` is `x.shape[0]`, where Python would ask for an `int` and so fix the size.
    """
    with contextlib.ExitStack() as stack:
        for kind in _PLAIN:
            stack.enter_context(replacing(kind, "__getattribute__", _attribute))
        with _Shadowing(stack):
            yield


def _attribute(number: object, name: str) -> Any:
    """`isinstance` asks an object for its `__class__` before it says no."""
    # Nearly all who ask are PyTorch's own functions, which the first test lets through quickly.
    if (
        name == "__class__"
        and not sys._getframe(1).f_code.co_filename.startswith(_TORCH)
        and is_foreign(module_of(caller(past_relays=False)))
    ):
        return _PLAIN[type(number)]
    return object.__getattribute__(number, name)


class _TypeOfType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Type:
            return super().__call__(*args, **kwargs)
        found = type(*args, **kwargs)
        return _Type if found is type else _PLAIN.get(found, found)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, type) if cls is _Type else super().__instancecheck__(instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, type) if cls is _Type else super().__subclasscheck__(subclass)


class _Type(type, metaclass=_TypeOfType):
    """Stands in for the builtin `type`, which gives an object no say."""

    def __class_getitem__(cls, item: Any) -> Any:
        return type[item]


def _length(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.ndim else len(sized)


class _Shadowing(TorchFunctionMode):
    """Hides the builtins `type` and `len` in foreign modules, even those that `sys.modules` lacks."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self._undo = undo
        for name, module in sys.modules.copy().items():
            if issubclass(type(module), ModuleType) and is_foreign(name):
                # A lazy module would load itself on `vars(module)`.
                self._shadow(object.__getattribute__(module, "__dict__"))

    def _shadow(self, namespace: dict[str, Any]) -> None:
        for name, stand_in in (("type", _Type), ("len", _length)):
            if name not in namespace:
                namespace[name] = stand_in
                self._undo.callback(namespace.pop, name, None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling() and is_foreign(module_of(frame := caller())):
            self._shadow(frame.f_globals)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def floats_in_order() -> Iterator[None]:
    """Keeps SymPy from regrouping sums and products of floats, which would round them differently."""

    def in_order(operation: Callable[[SymNode, SymNode], SymNode]) -> Callable[[SymNode, SymNode], SymNode]:
        # The tracer knows its operands by identity. It records the operation, and then calls it again.
        return lambda a, b: operation(a, b) if get_proxy_mode() else operation(_sealed(a), _sealed(b))

    with contextlib.ExitStack() as stack:
        for name in ("add", "sub", "mul"):
            stack.enter_context(replacing(SymNode, name, in_order(getattr(SymNode, name))))
        yield


def _sealed(node: SymNode) -> SymNode:
    """SymPy does not look into PyTorch's quotient of floats."""
    if node.is_float() and isinstance(node.expr, sympy.Add | sympy.Mul | sympy.Pow):
        return SymNode(FloatTrueDiv(node.expr, sympy.Float(1)), node.shape_env, float, node.hint)
    return node
