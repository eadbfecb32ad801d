"""What is in force while a model's own code is traced, for the idioms that export cannot capture."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import _trace
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from xpuc.compiler.frontend.capture.data_access import DataAccess, is_above_autograd
from xpuc.compiler.frontend.capture.interception import replacing
from xpuc.compiler.frontend.capture.known_values import Constants, KnownValues
from xpuc.compiler.frontend.capture.observers import observing_without_branches
from xpuc.compiler.frontend.decompositions.resizing import has_dynamic_factor, interpolate


@contextlib.contextmanager
def following_idioms(weights: Mapping[Tensor, Tensor], constants: Constants) -> Iterator[DataAccess]:
    """`weights` has the real tensor that each traced one stands for."""
    known = KnownValues(weights, constants)
    with observing_without_branches(), _OwnResizing(), DataAccess() as data, known:
        yield data


@contextlib.contextmanager
def tracing_under_autograd(takes_gradient: bool) -> Iterator[None]:
    """Export by itself records calls above autograd, and so misses what they save for a backward pass."""
    if not takes_gradient:
        yield
        return

    def under_autograd(function: Callable[..., Any], **options: Any) -> Any:
        @functools.wraps(function)
        def run(*args: Any) -> Any:
            with torch.enable_grad():
                return function(*args)

        options["pre_dispatch"] = False
        return make_fx(run, **options)

    with (
        replacing(_trace, "make_fx", under_autograd),
        sdpa_kernel(SDPBackend.MATH),
        torch.inference_mode(False),
    ):
        yield


class _OwnResizing(TorchFunctionMode):
    """Where PyTorch's `interpolate` would be decomposed at once, or would fix a factor that is dynamic."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.interpolate and (not is_above_autograd() or has_dynamic_factor(kwargs)):
            return interpolate(*args, **kwargs)
        return func(*args, **(kwargs or {}))
