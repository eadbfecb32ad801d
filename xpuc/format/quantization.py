"""Between a float weight and its codes and scales. docs/reference/artifact-format.md has their form."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from xpuc.format.dtypes import DTYPES, Array
from xpuc.format.manifest import Quantization
from xpuc.support.errors import XpucError
from xpuc.support.workers import run_together

GROUPS = {8: 64, 4: 32}
"""By the bits of a word's codes, how many of them a kernel takes together, and `quantize` gives one scale."""

_PEAK_CODES = (-8, -7, -7.5, -8.5, -6.5)
"""Where a group's largest element may land in int4. Clipping it further costs more than finer steps gain."""

_SAMPLE = 512
"""Lines of a weight from which the importance of its channels is judged."""
_PRIOR = 16
"""A few lines show only chance, so they are counted together with so many usual ones."""
_MOST_UNUSUAL = 2.5
"""The factor in energy from which a channel counts no more, so that the others in its group still do."""

_CHUNK = 2**18
"""Elements to work on at once: few enough for the cache, and enough that threads seldom wait for the GIL."""


def stored_shapes(form: Quantization) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the codes and of the scales."""
    before, (extent, *after) = form.shape[: form.axis], form.shape[form.axis :]
    return (*before, -(-extent * form.bits // 8), *after), (*before, -(-extent // form.group), *after)


def quantize(array: Array, form: Quantization, name: str) -> tuple[Array, Array]:
    codes_shape, scales_shape = stored_shapes(form)
    codes, scales = np.empty(codes_shape, np.int8), np.empty(scales_shape, DTYPES["bfloat16"])
    chunks = list(_chunks(form.axis, array, codes, scales))
    if form.bits == 4:
        importance = _in_groups(_importance(array, form.axis), form.group)
        weighting = np.tile(importance.copy("C"), math.prod(chunks[0][0].shape[:-1]))

    def quantize_chunk(lines: Array, own_codes: Array, own_scales: Array) -> None:
        source = _in_groups(lines, form.group)
        # One block, which the allocator keeps for the next chunk. Several would be new pages each time.
        groups, units, *scratch = np.empty((4, *source.shape), np.float32)
        groups[...] = source
        highest, lowest = groups.max(0), groups.min(0)
        peaks = np.where(highest >= -lowest, highest, lowest)
        _check_range(peaks, form, name)
        if form.bits == 4:
            steps = peaks * _best_steps(_divide(groups, peaks, units), weighting[:, : len(peaks)], *scratch)
        else:
            steps = peaks / 127
        steps = steps.astype(DTYPES["bfloat16"])
        numbers = _round(_divide(groups, steps.astype(np.float32), units), form.bits).astype(np.int8)
        if form.bits == 4:
            numbers = numbers[::2] & 15 | numbers[1::2] * 16
        own_codes[...] = numbers.T.reshape(*lines.shape[:-1], -1)[..., : own_codes.shape[-1]]
        own_scales[...] = steps.reshape(own_scales.shape)

    run_together(partial(quantize_chunk, *chunk) for chunk in chunks)
    return codes, scales


def dequantize(codes: Array, scales: Array, form: Quantization) -> Array:
    """In float32, which holds every product of a code and a scale exactly."""
    array = np.empty(form.shape, np.float32)
    for lines, numbers, steps in _chunks(form.axis, array, codes, scales):
        if form.bits == 4:
            numbers = np.stack([numbers << 4 >> 4, numbers >> 4], -1).reshape(*numbers.shape[:-1], -1)
        extent = lines.shape[-1]
        lines[...] = numbers[..., :extent] * steps.astype(np.float32).repeat(form.group, -1)[..., :extent]
    return array


def _chunks(axis: int, *arrays: Array) -> Iterator[list[Array]]:
    """Views of the same few lines of each array, with `axis` last."""
    views = [np.atleast_2d(np.moveaxis(array, axis, -1)) for array in arrays]
    count = max(_CHUNK // views[0][0].size, 1)
    for first in range(0, len(views[0]), count):
        yield [view[first : first + count] for view in views]


def _in_groups(lines: Array, group: int) -> Array:
    """Padded with zeros, and with a group to a column, so that every step runs along long rows."""
    if rest := -lines.shape[-1] % group:
        lines = np.pad(lines, [(0, 0)] * (lines.ndim - 1) + [(0, rest)])
    return lines.reshape(-1, group).T


def _check_range(peaks: Array, form: Quantization, name: str) -> None:
    largest = np.abs(peaks).max()
    if not np.isfinite(largest):
        raise XpucError(
            f"the weight {name!r} holds an infinity or a NaN, which int{form.bits} cannot",
            "mend the weight, or compile without quantize",
        )
    # The search may round the largest element up by a step.
    if largest > float(np.finfo(form.dtype).max) * 0.85:
        raise XpucError(
            f"the weight {name!r} has values too large to be quantized and multiplied in {form.dtype}",
            "compile with a wider precision, or without quantize",
        )


def _importance(array: Array, axis: int) -> Array:
    """What an error costs at each place along `axis`, as far as the weight alone can tell.

    In a trained network a few input channels are far larger than the rest, and cause most of the error in a
    product. Their weights stand out too: they are unusually small where a layer ignores the channel, and
    unusually large where it relies on it.
    """
    lines = np.atleast_2d(np.moveaxis(array, axis, -1))
    sample = lines[:: -(-len(lines) // _SAMPLE)].reshape(-1, lines.shape[-1]).astype(np.float32)
    energy = np.einsum("ij,ij->j", sample, sample, dtype=np.float64)
    usual = np.median(energy)
    if not (usual and np.isfinite(energy).all()):
        return np.ones(len(energy), np.float32)
    ratio = (energy / usual * len(sample) + _PRIOR) / (len(sample) + _PRIOR)
    importance: Array = np.minimum(np.maximum(ratio, 1 / ratio), _MOST_UNUSUAL) ** 3
    return importance.astype(np.float32)


def _best_steps(groups: Array, weighting: Array, codes: Array, weighted: Array) -> Array:
    """For columns whose peak is 1: the least-squares step of the candidate with the least weighted error."""
    overlaps, norms = np.empty((2, len(_PEAK_CODES), groups.shape[1]), np.float32)
    for peak_code, overlap, norm in zip(_PEAK_CODES, overlaps, norms, strict=True):
        _round(np.multiply(groups, peak_code, out=codes), 4)
        np.multiply(codes, weighting, out=weighted)
        np.einsum("ij,ij->j", weighted, groups, out=overlap)
        np.einsum("ij,ij->j", weighted, codes, out=norm)
    steps = _divide(overlaps, norms)
    best: Array = np.take_along_axis(steps, (steps * overlaps).argmax(0)[None], 0)[0]
    return best


def _divide(dividend: Array, divisor: Array, out: Array | None = None) -> Array:
    """Zero where the divisor is, as in a group of zeros."""
    quotient: Array = np.divide(dividend, np.where(divisor == 0, np.float32("inf"), divisor), out=out)
    return quotient


def _round(values: Array, bits: int) -> Array:
    """To the nearest code, in place."""
    codes: Array = np.rint(values, out=values).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=values)
    return codes
