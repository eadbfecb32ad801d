"""An unpickler that leaves a file with nothing but the objects that it named, and those that they made.

A list of safe names is not enough for that. A layer runs code by its state: a `ParameterDict` hands out any
attribute that it lists as a key, and its own methods lead to the rest of Python.
"""

import inspect
import pickle
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from xpuc.compiler.loading.pickled.placeholders import with_arrays

_LISTS_OF_ATTRIBUTES = ("_keys", "_flat_weights_names")
"""Of `ParameterDict` and of the recurrent layers, which call `getattr` with what is in them."""


class Overreach(pickle.UnpicklingError):
    """The pickle does what no saved tensor, container or layer needs."""


class GuardedUnpickler(pickle._Unpickler):
    """Layers stay empty until the pickle has ended, so that it can neither use them nor change them later."""

    stack: list[Any]

    def load(self) -> Any:
        self._layers: list[tuple[nn.Module, Any]] = []
        content, layers = with_arrays((super().load(), self._layers))
        for layer, state in layers:
            _restore(layer, state)
        return content

    def _load_build(self: Any) -> None:
        target = self.stack[-2]
        if isinstance(target, type | types.FunctionType | types.BuiltinFunctionType):
            raise Overreach("changes a class or a function")
        if isinstance(target, nn.Module):
            self._layers.append((target, self.stack.pop()))
        else:
            self.load_build()

    def _load_reduce(self: Any) -> None:
        _require_no_layer(self.stack[-2])
        self.load_reduce()

    def _instantiate(self, *_: Any) -> None:
        raise Overreach("makes an object in the manner of Python 1")

    dispatch = {  # noqa: RUF012
        **pickle._Unpickler.dispatch,
        pickle.BUILD[0]: _load_build,
        pickle.REDUCE[0]: _load_reduce,
    }


def tensor_with_state(make: Callable[..., Any], kind: type, args: Any, state: Any) -> Any:
    """Replaces `_rebuild_from_type_v2`, which would set the state of any object, even of a layer."""
    if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)):
        raise Overreach("rebuilds something else as a tensor")
    _require_no_layer(make)
    return torch._tensor._rebuild_from_type_v2(make, kind, args, state)


def _require_no_layer(called: object) -> None:
    if isinstance(called, nn.Module) or (isinstance(called, type) and issubclass(called, nn.Module)):
        raise Overreach("calls a layer")


def _restore(layer: nn.Module, state: Any) -> None:
    kind = type(layer)
    if isinstance(state, nn.Module):
        raise Overreach("gives a layer as the state of another")
    layer.__setstate__(state)
    for name, value in vars(layer).items():
        # Data may hide a method: YOLO gives each layer a `type`.
        if callable(value) and inspect.isroutine(getattr(kind, name, None)):
            raise Overreach(f"replaces the method {kind.__name__}.{name}")
    if isinstance(layer, nn.ParameterDict | nn.RNNBase):
        for names in (getattr(layer, each, []) for each in _LISTS_OF_ATTRIBUTES):
            if type(names) not in (dict, list) or any(hasattr(kind, name) for name in names):
                raise Overreach(f"lists a member of the class {kind.__name__} as a parameter")
