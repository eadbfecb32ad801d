"""`tensor.data`, which PyTorch's tracer does not follow."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from xpuc.compiler.frontend.capture.sources import current_site
from xpuc.support.errors import XpucError

_REACHED = WeakIdKeyDictionary()


def is_data_access(func: object) -> bool:
    return getattr(func, "__self__", None) is Tensor.data


def has_given_data(tensor: Tensor) -> bool:
    """Whether its memory has been reached through `.data`."""
    return len(_REACHED) > 0 and torch._C._has_storage(tensor) and tensor.untyped_storage() in _REACHED


def is_above_autograd() -> bool:
    """Whether the tracer records the model's own calls, and not what autograd makes of them."""
    return getattr(get_proxy_mode(), "pre_dispatch", False)


class DataAccess(TorchFunctionMode):
    """Reading it gives a view that autograd ignores. Assigning to it makes the tensor stand for the value."""

    def __init__(self) -> None:
        super().__init__()
        self._firsts: dict[Tensor, Tensor] = {}
        """What each tensor that has been assigned to stood for at first."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling() or not is_data_access(func):
            return func(*args, **(kwargs or {}))
        if len(args) == 1:
            return _data_of(args[0])
        tensor, value = args
        if not is_fake(tensor):
            raise XpucError(
                "it assigns to .data of a tensor that is neither a parameter nor a buffer",
                current_site().hint("give that tensor to register_buffer"),
            )
        self._firsts.setdefault(tensor, _data_of(tensor))
        return _rebind(tensor, _data_of(value))

    def settled(self, tensor: Tensor) -> Tensor:
        """One that keeps the present value after `undo`."""
        return _data_of(tensor) if tensor in self._firsts else tensor

    def undo(self, tensor: Tensor) -> Tensor:
        """Gives the tensor its first memory back, and returns its last value: itself, if that is the same."""
        if (first := self._firsts.pop(tensor, None)) is None:
            return tensor
        last = _data_of(tensor)
        _rebind(tensor, first)
        return tensor if _place(last) == _place(first) else last


def _data_of(tensor: Tensor) -> Tensor:
    """Under autograd it has its own version counter, so that a write does not fail the backward pass."""
    with contextlib.nullcontext() if is_above_autograd() else torch._C._AutoDispatchBelowADInplaceOrView():
        data = tensor.detach()
    _REACHED[tensor.untyped_storage()] = _REACHED[data.untyped_storage()] = True
    return data


def _rebind(tensor: Tensor, value: Tensor) -> None:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        tensor.data = value
    if isinstance(tensor, FunctionalTensor) and isinstance(value, FunctionalTensor):
        tensor.elem = value.elem
    elif mode := get_proxy_mode():
        proxies: Any = mode.tracer.tensor_tracker
        proxies[tensor] = proxies[value]


def _place(x: Tensor) -> tuple[object, ...]:
    return x.untyped_storage()._cdata, x.dtype, str((x.shape, x.stride(), x.storage_offset()))
