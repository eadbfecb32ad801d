"""How far a tensor is from eager's, and how far it may be."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpuc.format.dtypes import Array, is_bfloat16

TOLERANCES = {"bfloat16": 0.2, "float16": 0.03, "float32": 2e-4, "float64": 1e-9}
"""From the coarsest type to the finest. Each leaves room for the rounding of a deep network."""

_OUTLIERS = 0.02
"""The share of an intermediate's elements that may be beyond the tolerance."""
_FLOAT_OF = {"complex64": "float32", "complex128": "float64"}
_MASKING = 1e30
"""A number beyond this stands for minus infinity in a mask, and says nothing of a tensor's scale."""


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * abs(expected)`."""

    rtol: float
    atol: float | None = None
    """By default `rtol` times the mean size of the expected elements that are not zero."""


@dataclass(frozen=True)
class Difference:
    elements: int
    mismatches: int
    first_mismatch: tuple[int, ...] | None
    max_error: float
    """Like `relative_error`, over the elements that are finite on both sides."""
    relative_error: float
    """The largest ratio of an error to the expected element's size plus the mean size."""
    new_nans: int
    new_infinities: int
    shared_nans: int


def coarsest(dtypes: Iterable[str]) -> str:
    """The float type that rounds most."""
    floats = {_FLOAT_OF.get(dtype, dtype) for dtype in dtypes}
    return next((dtype for dtype in TOLERANCES if dtype in floats), "float32")


def is_float(array: Array) -> bool:
    return array.dtype.kind in "fc" or is_bfloat16(array.dtype)


def typical_size(array: Array) -> float:
    """Zeros do not count, or the empty part of a KV cache would tighten the tolerance of the rest."""
    sizes = _sizes(array[array != 0])
    return float((sizes / sizes.size).sum())


def largest_size(array: Array) -> float:
    return float(_sizes(array).max(initial=0))


def compare(actual: Array, expected: Array, tolerance: Tolerance) -> Difference:
    """Integers and booleans must be equal. So must infinities, and NaN must meet NaN."""
    scale = typical_size(expected)
    wrong = mismatches(actual, expected, tolerance, scale)
    ours, theirs = _widened(actual), _widened(expected)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    with np.errstate(all="ignore"):
        errors = np.abs(ours[finite] - theirs[finite])
        ratios = errors / (np.abs(theirs[finite]) + scale)
    first = np.unravel_index(wrong.argmax(), wrong.shape) if wrong.any() else None
    return Difference(
        elements=wrong.size,
        mismatches=int(wrong.sum()),
        first_mismatch=None if first is None else tuple(map(int, first)),
        max_error=float(np.nan_to_num(errors).max(initial=0)),
        relative_error=float(np.nan_to_num(ratios).max(initial=0)),
        new_nans=int((np.isnan(ours) & wrong).sum()),
        new_infinities=int((np.isinf(ours) & wrong).sum()),
        shared_nans=int((np.isnan(ours) & np.isnan(theirs)).sum()),
    )


def agrees(actual: Array, expected: Array, tolerance: Tolerance) -> bool:
    """For a tensor inside a network, where a channel far above the mean rounds as coarsely near zero.

    So a few elements may be off, as long as they are within the tolerance of the largest.
    """
    wrong = mismatches(actual, expected, tolerance, typical_size(expected))
    outliers = mismatches(actual[wrong], expected[wrong], tolerance, largest_size(expected))
    return bool(wrong.mean() <= _OUTLIERS and not outliers.any())


def mismatches(actual: Array, expected: Array, tolerance: Tolerance, scale: float) -> Array:
    if not is_float(expected):
        return np.asarray(actual != expected)
    ours, theirs = _widened(actual), _widened(expected)
    atol = tolerance.rtol * scale if tolerance.atol is None else tolerance.atol
    with np.errstate(all="ignore"):
        close = np.isfinite(theirs) & (np.abs(ours - theirs) <= atol + tolerance.rtol * np.abs(theirs))
    return np.asarray(~(close | (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))))


def _sizes(array: Array) -> Array:
    sizes = np.abs(_widened(array))
    ordinary: Array = sizes[sizes < _MASKING]
    return ordinary if ordinary.any() else sizes[np.isfinite(sizes)]


def _widened(array: Array) -> Array:
    dtype: Any = np.complex128 if array.dtype.kind == "c" else np.float64
    with np.errstate(invalid="ignore"):
        return np.asarray(array).astype(dtype)
