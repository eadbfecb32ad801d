"""Fourier transforms, as stages of small GEMMs. The pass `expand-fourier` takes the other lengths.

Roots of unity are reduced in integers, so each is good to its last digit or two however long the transform.
For a fixed length they depend on no input, and are computed at load.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.complex_numbers.arithmetic import side_by_side
from xpuc.compiler.frontend.complex_numbers.rules import complex_rule, joined, part_of, parts
from xpuc.compiler.frontend.decompositions.rules import aten, rule
from xpuc.compiler.frontend.primitives import fourier

_LARGEST_RADIX = 32
_ONE_STAGE = 64
_ONE_STAGE_IF_UNSPLIT = 256
"""A length that cannot be split takes transforms of twice its size or more, so one GEMM serves longer."""


@complex_rule(aten._fft_c2c.default)
def complex_to_complex(z: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    return _normalized(_along(z, dims, -1 if forward else 1), z.shape, dims, normalization)


@rule(aten._fft_r2c.default)
def real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    *others, last = dims
    z = _transform(x.movedim(last, -1), -1, x.shape[last] // 2 + 1 if onesided else None).movedim(-1, last)
    return _normalized(_along(z, others, -1), x.shape, dims, normalization)


@complex_rule(aten._fft_c2r.default)
def complex_to_real(z: Tensor, dims: Sequence[int], normalization: int, length: int) -> Tensor:
    *others, last = dims
    real, imag = parts(_along(z, others, 1).movedim(last, -1))
    # The missing half of the spectrum is the conjugate of the given one, backwards.
    places = torch.arange(length)
    twins = torch.minimum(places, length - places)
    real, imag = real.index_select(-1, twins), imag.index_select(-1, twins)
    x = part_of(_transform(joined(real, torch.where(places == twins, imag, -imag)), 1), 0).movedim(-1, last)
    return _normalized(x, x.shape, dims, normalization)


@rule(aten.fft_fftfreq.default)
def frequencies(n: int, d: float = 1.0, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _in_cycles((torch.arange(n) + n // 2) % n - n // 2, n * d, dtype)


@rule(aten.fft_rfftfreq.default)
def real_frequencies(n: int, d: float = 1.0, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _in_cycles(torch.arange(n // 2 + 1), n * d, dtype)


def _in_cycles(bins: Tensor, duration: float, dtype: torch.dtype | None) -> Tensor:
    return bins.to(dtype or torch.get_default_dtype()) * (1 / duration)


def _normalized(x: Tensor, shape: Sequence[int], dims: Sequence[int], normalization: int) -> Tensor:
    """By nothing (0), by the root of the number of points (1), or by that number (2)."""
    if normalization:
        points = math.prod(shape[dim] for dim in dims)
        divisor = points if normalization == 2 else torch.sym_sqrt(points)
        x = joined(*(each / divisor for each in parts(x))) if x.is_complex() else x / divisor
    return x.clone(memory_format=torch.contiguous_format)


def _along(z: Tensor, dims: Sequence[int], sign: int) -> Tensor:
    for dim in dims:
        z = _transform(z.movedim(dim, -1), sign).movedim(-1, dim)
    return z


def _transform(z: Tensor, sign: int, count: int | None = None) -> Tensor:
    """Of the last axis, given the sign of the exponent, and cut to `count`. It takes real tensors too."""
    length = z.shape[-1]
    if isinstance(length, int) and length > _ONE_STAGE and (radix := _radix(length)) < length:
        whole = _in_two_stages(z, sign, radix)
    elif statically_known_true(length <= _ONE_STAGE_IF_UNSPLIT):
        whole = _by_matrix(z, sign)
    else:
        return _by_butterflies(z, sign, length if count is None else count)
    return whole if count is None else whole.narrow(-1, 0, count)


def _radix(length: int) -> int:
    """Its largest small divisor, or else its smallest."""
    candidates = (*range(_LARGEST_RADIX, 1, -1), *range(_LARGEST_RADIX, math.isqrt(length) + 1))
    return next((each for each in candidates if length % each == 0), length)


def _cosine(steps: Tensor, turn: int, quarters: Tensor | int, dtype: torch.dtype) -> Tensor:
    """Of `steps / turn + quarters / 4` of a full circle, as the sine of at most a right angle."""
    rest = ((steps * 4 + quarters * turn) % (turn * 4) - turn * 2).abs() - turn
    return torch.sin(rest.to(dtype.to_real()) / turn * (math.pi / 2))


def _roots(steps: Tensor, turn: int, dtype: torch.dtype) -> Tensor:
    return joined(_cosine(steps, turn, 0, dtype), _cosine(steps, turn, -1, dtype))


def _by_matrix(z: Tensor, sign: int) -> Tensor:
    """The real matrix has a block for each part that comes in and each that goes out."""
    length, given = z.shape[-1], parts(z) if z.is_complex() else (z,)
    places = torch.arange(length)
    quarters = torch.arange(len(given)).view(-1, 1, 1, 1) - torch.arange(2).view(2, 1)
    matrix = _cosine(places[:, None, None] * places * sign, length, quarters, z.dtype)
    rows = torch.cat(given, -1).reshape(math.prod(z.shape[:-1]), len(given) * length)
    return side_by_side(rows @ matrix.view(len(given) * length, 2 * length)).reshape(z.shape)


def _in_two_stages(z: Tensor, sign: int, radix: int) -> Tensor:
    """Cooley and Tukey's: transform the columns of a matrix of `radix` rows, twiddle, and then its rows."""
    length = z.shape[-1]
    matrices = z.reshape(math.prod(z.shape[:-1]), radix, length // radix)
    twiddles = _roots(torch.arange(length // radix)[:, None] * torch.arange(radix) * sign, length, z.dtype)
    columns = _transform(matrices.transpose(1, 2), sign) * twiddles
    return _transform(columns.transpose(1, 2), sign).transpose(1, 2).reshape(z.shape)


def _by_butterflies(z: Tensor, sign: int, count: int) -> Tensor:
    """Swapping the parts before and after a forward transform makes it a backward one."""
    given = parts(z.reshape(math.prod(z.shape[:-1]), z.shape[-1]))
    return joined(*fourier(*given[::-sign], count).unbind(1)[::-sign]).reshape(*z.shape[:-1], count)
