"""The ways in which a kernel's result may hold one of eager's values. The manifest does not say which."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpuc.format.dtypes import DTYPES, Array, HostBytes, is_bfloat16
from xpuc.format.symbols import Shape
from xpuc.tools.verify.differences import Difference, Tolerance, compare, is_float, largest_size, mismatches
from xpuc.tools.verify.intermediates import Value

_SAMPLES = 64
_STRAYS, _SAMPLED_STRAYS = 0.02, 0.25
"""The share of all elements that may be beyond the tolerance, and that of a sample."""


@dataclass(frozen=True)
class Reader:
    tolerance: Tolerance
    narrow: str
    """The float type that kernels may store, besides float32 and a value's own."""

    def fits(self, data: HostBytes, value: Value) -> bool:
        return bool(self._dtypes(data, value.array))

    def holds(self, data: HostBytes, value: Value) -> bool:
        """A few elements rule out most readings."""
        for actual, expected in self._readings(data, value.array):
            at = _sample(expected.shape)
            sampled = mismatches(actual[at], expected[at], self.tolerance, value.scale)
            if sampled.mean() <= _SAMPLED_STRAYS and self._agree(actual, expected, value):
                return True
        return False

    def holds_in_any_order(self, data: HostBytes, value: Value) -> bool:
        def ordered(array: Array) -> Array:
            return np.sort(array.astype(np.float32) if is_bfloat16(array.dtype) else array, axis=None)

        dtypes = self._dtypes(data, value.array)
        return any(self._agree(ordered(data.view(each)), ordered(value.array), value) for each in dtypes)

    def distance(self, data: HostBytes, value: Value) -> float:
        """From 0 to 1, by a few elements of the nearest reading of a value that fits."""
        return min(_distance(reading, value.scale) for reading in self._readings(data, value.array))

    def difference(self, data: HostBytes, value: Value) -> Difference:
        readings = self._readings(data, value.array)
        return compare(*min(readings, key=lambda reading: _distance(reading, value.scale)), self.tolerance)

    def _agree(self, actual: Array, expected: Array, value: Value) -> bool:
        """Inside a network, a channel far above the mean rounds as coarsely where it crosses zero.

        So a few elements may stray, as long as they are within the tolerance of the largest.
        """
        wrong = mismatches(actual, expected, self.tolerance, value.scale)
        if not wrong.any():
            return True
        strays = mismatches(actual[wrong], expected[wrong], self.tolerance, largest_size(expected))
        return bool(wrong.mean() <= _STRAYS and not strays.any())

    def _dtypes(self, data: HostBytes, expected: Array) -> list[np.dtype[Any]]:
        others = (DTYPES["float32"], DTYPES[self.narrow]) if is_float(expected) else ()
        dtypes = dict.fromkeys((expected.dtype, *others))
        return [dtype for dtype in dtypes if dtype.itemsize * expected.size == data.size]

    def _readings(self, data: HostBytes, expected: Array) -> Iterator[tuple[Array, Array]]:
        """Pairs of one shape."""
        dtypes = self._dtypes(data, expected)
        for stored in _layouts(np.atleast_1d(expected.squeeze())):
            for dtype in dtypes:
                yield data.view(dtype).reshape(stored.shape), stored


def _layouts(array: Array) -> Iterator[Array]:
    """Row-major, or with one axis innermost: an image's channels, or those within each of its groups."""
    yield array
    for axis in range(array.ndim - 1):
        yield np.moveaxis(array, axis, -1)
    for axis in range(2) if array.ndim > 2 else ():
        before, channels, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
        for groups in range(2, channels // 2 + 1):
            if channels % groups == 0:
                yield np.moveaxis(array.reshape(*before, groups, -1, *after), axis + 1, -1)


def _distance(reading: tuple[Array, Array], scale: float) -> float:
    with np.errstate(all="ignore"):
        ours, theirs = (each[_sample(each.shape)].astype(np.float64) for each in reading)
        ratios = np.fmin(np.abs(ours - theirs) / (np.abs(theirs) + scale), 1)
    return float(np.where(ours == theirs, 0, ratios).mean())


@functools.lru_cache(maxsize=256)
def _sample(shape: Shape) -> tuple[Array, ...]:
    return np.unravel_index(np.random.default_rng(0).integers(math.prod(shape), size=_SAMPLES), shape)
