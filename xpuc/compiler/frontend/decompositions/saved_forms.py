"""Operators that no model calls, but that a saved graph may hold, as the ones that they came from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xpuc.compiler.frontend.decompositions.rules import Rule, aten, composite_rule, rule

prims = torch.ops.prims

_SAME = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor cat ceil
    clone conj conj_physical cos cosh digamma eq erf erfc exp exp2 expm1 fill floor fmax fmin fmod frexp gcd
    ge gt hypot igamma igammac imag isfinite le lgamma log log10 log1p log2 lt maximum minimum mul ne neg
    nextafter pow real reciprocal remainder round rsqrt sign signbit sin sinh sqrt sub tan tanh trunc where
"""
RENAMED = {
    **{name: name for name in _SAME.split()},
    **{
        name: f"special_{name}"
        for name in ["bessel_j0", "bessel_j1", "erfcx", "ndtri", "spherical_bessel_j0", "zeta"]
    },
    **{f"bessel_{name}": f"special_{name}" for name in ("i0e", "i1", "i1e")},
    "bessel_i0": "i0",
    "collapse_view": "flatten",
    "erf_inv": "erfinv",
    "rev": "flip",
    "shift_left": "bitwise_left_shift",
    "shift_right_arithmetic": "bitwise_right_shift",
    "squeeze": "squeeze",
    "transpose": "permute",
    "view_of": "alias",
    "view_of_dtype": "view",
}


def _broadcast_in_dim(x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    for axis in range(len(shape)):
        x = x if axis in dims else x.unsqueeze(axis)
    return x.expand(*shape)


def _divide(a: Any, b: Any) -> Any:
    return (
        aten.div(a, b) if torch.result_type(a, b).is_floating_point else aten.div(a, b, rounding_mode="trunc")
    )


def _reduction(reduce: Rule) -> Rule:
    """Unlike ATen's, it reduces no axis if none is listed."""

    def reduced(x: Tensor, dims: Sequence[int], *options: Any, output_dtype: Any = None) -> Any:
        last = x.unsqueeze(-1).movedim(tuple(dims), tuple(range(-len(dims), 0)))
        return reduce(last.flatten(-len(dims) - 1), *options).to(output_dtype or x.dtype)

    return reduced


_REWRITTEN: dict[str, Rule] = {
    "amax": _reduction(lambda x: x.amax(-1)),
    "amin": _reduction(lambda x: x.amin(-1)),
    "prod": _reduction(lambda x: x.prod(-1)),
    "sum": _reduction(lambda x: x.sum(-1)),
    "var": _reduction(lambda x, correction=1: x.var(-1, correction=correction)),
    "broadcast_in_dim": _broadcast_in_dim,
    "cbrt": lambda x: (x.abs() ** (1 / 3)).copysign(x),
    "collapse": lambda x, start, end: x.flatten(start, end).clone(),
    "copy_strided": lambda x, strides: torch.empty_strided(x.shape, strides, dtype=x.dtype).copy_(x),
    "copy_to": aten.copy_,
    "device_put": lambda x, *_: x.clone(),
    "div": _divide,
    "empty_strided": lambda shape, strides, *, dtype, **_: torch.empty_strided(shape, strides, dtype=dtype),
    "fft_c2c": lambda x, *, dim, forward: aten._fft_c2c(x, dim, 0, forward),
    "fft_c2r": lambda x, *, dim, last_dim_size: aten._fft_c2r(x, dim, 0, last_dim_size),
    "fft_r2c": lambda x, *, dim, onesided: aten._fft_r2c(x, dim, 0, onesided),
    "normal": lambda shape, *, mean, std, dtype, **_: torch.randn(shape, dtype=dtype) * std + mean,
    "reshape": lambda x, shape: x.reshape(shape).clone(),
    "split_dim": lambda x, dim, outer: x.unflatten(dim, (outer, x.shape[dim] // outer)),
    "svd": torch.linalg.svd,
    "uniform": lambda shape, *, low, high, dtype, **_: torch.rand(shape, dtype=dtype) * (high - low) + low,
}


# These apply to the graph's own calls only, since PyTorch's decompositions lead the other way.
for _name, _rule in ({name: getattr(aten, to) for name, to in RENAMED.items()} | _REWRITTEN).items():
    composite_rule(getattr(prims, _name).default)(_rule)


@rule(aten._index_put_impl.default)
def index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Any:
    return aten.index_put.default(x, indices, values, accumulate)


@composite_rule(aten._index_put_impl_.default)
def index_put_(
    x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Any:
    return aten.index_put_.default(x, indices, values, accumulate)
