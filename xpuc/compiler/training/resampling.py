"""`interpolate` as xpuc computes it, for captures under autograd, where PyTorch decomposes it at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xpuc.compiler.frontend.decompositions.resizing import Resizing

_FILTERS = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}


def interpolate(x: Tensor, **options: Any) -> Any:
    """It takes the options as PyTorch hands them to an override: all of them, by name."""
    mode = options["mode"]
    if mode == "area":
        return functional.interpolate(x, **options)
    # PyTorch checks the options and works out the size. Nothing else of its result is used.
    counts = functional.interpolate(x.detach(), **options).shape[2:]
    factor = None if options["recompute_scale_factor"] else options["scale_factor"]
    factors = factor if isinstance(factor, tuple | list) else [factor] * len(counts)
    resizing = Resizing.of(
        _FILTERS.get(mode, mode),
        options["antialias"],
        x.shape[2:],
        counts,
        factors,
        bool(options["align_corners"]),
    )
    return _WithGradient.apply(x, lambda: resizing.apply(x, x), resizing.gradient)  # type: ignore[no-untyped-call]


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, compute: Callable[[], Tensor], gradient: Callable[[Tensor], Tensor]
    ) -> Tensor:
        context.gradient = gradient
        return compute()

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return context.gradient(grads[0]), None, None
