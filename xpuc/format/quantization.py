"""Between a float weight and its codes and scales. docs/reference/artifact-format.md has their form."""

from collections.abc import Iterator

import numpy as np

from xpuc.format.dtypes import DTYPES, Array
from xpuc.format.manifest import Quantization
from xpuc.support.errors import XpucError

_PEAK_CODES = {8: (127,), 4: (-8, -7, -7.5, -8.5, -9.2, 7)}
"""Where a group's largest element may land. Beyond the range it is clipped, and the rest get finer steps."""

_CHUNK = 2**16
"""Elements to work on at once, so that the search stays in the cache."""


def stored_shapes(form: Quantization) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the codes and of the scales."""
    before, (extent, *after) = form.shape[: form.axis], form.shape[form.axis :]
    return (*before, -(-extent * form.bits // 8), *after), (*before, -(-extent // form.group), *after)


def quantize(array: Array, form: Quantization, name: str) -> tuple[Array, Array]:
    codes_shape, scales_shape = stored_shapes(form)
    codes, scales = np.empty(codes_shape, np.int8), np.empty(scales_shape, DTYPES["bfloat16"])
    for lines, own_codes, own_scales in _chunks(form.axis, array, codes, scales):
        padding = [(0, 0)] * (lines.ndim - 1) + [(0, -lines.shape[-1] % form.group)]
        padded = np.pad(lines.astype(np.float32), padding)
        # With a group to a column, every step below runs along long rows.
        groups = np.ascontiguousarray(padded.reshape(-1, form.group).T)
        _check_range(groups, form, name)
        steps = _best_scales(groups, form.bits).astype(DTYPES["bfloat16"])
        numbers = _round(_divide(groups, steps.astype(np.float32)), form.bits).astype(np.int8)
        numbers = numbers.T.reshape(padded.shape)
        if form.bits == 4:
            numbers = numbers[..., ::2] & 15 | numbers[..., 1::2] << 4
        own_codes[...] = numbers[..., : own_codes.shape[-1]]
        own_scales[...] = steps.reshape(own_scales.shape)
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


def _check_range(groups: Array, form: Quantization, name: str) -> None:
    largest = np.abs(groups).max()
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


def _best_scales(groups: Array, bits: int) -> Array:
    """For each column, the least-squares scale of whichever candidate's codes leave the least error."""
    highest, lowest = groups.max(0), groups.min(0)
    peak: Array = np.where(highest >= -lowest, highest, lowest)
    if len(candidates := _PEAK_CODES[bits]) == 1:
        return peak / candidates[0]
    unit = _divide(groups, peak)
    best_gain, best = np.zeros_like(peak), np.zeros_like(peak)
    for peak_code in candidates:
        codes = _round(unit * peak_code, bits)
        overlap = np.einsum("ij,ij->j", codes, unit)
        scale = _divide(overlap, np.einsum("ij,ij->j", codes, codes))
        gain = scale * overlap
        best, best_gain = np.where(gain > best_gain, scale, best), np.maximum(gain, best_gain)
    scales: Array = best * peak
    return scales


def _divide(dividend: Array, divisor: Array) -> Array:
    """Zero where the divisor is, as in a group of zeros."""
    quotient: Array = dividend / np.where(divisor == 0, np.float32("inf"), divisor)
    return quotient


def _round(values: Array, bits: int) -> Array:
    """To the nearest code, in place."""
    codes: Array = np.rint(values, out=values).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=values)
    return codes
