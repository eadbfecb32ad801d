"""The element types of inputs, outputs and weights, by the names that NumPy and PyTorch share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

HostBytes: TypeAlias = NDArray[np.uint8]
"""A contiguous, one-dimensional view of host memory."""

Array: TypeAlias = NDArray[Any]

_NUMPY_NAMES = (
    *("float16", "float32", "float64", "complex64", "complex128", "bool"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)


class _Dtypes(Mapping[str, np.dtype[Any]]):
    """bfloat16 is imported when it is first looked up: `ml_dtypes` can take longer to load than a model."""

    def __init__(self) -> None:
        self._loaded: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in _NUMPY_NAMES}

    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name == "bfloat16" and name not in self._loaded:
            import ml_dtypes

            self._loaded[name] = np.dtype(ml_dtypes.bfloat16)
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(("bfloat16", *_NUMPY_NAMES))

    def __len__(self) -> int:
        return 1 + len(_NUMPY_NAMES)


DTYPES: Mapping[str, np.dtype[Any]] = _Dtypes()


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def count_bytes(dtype: str, shape: Sequence[int]) -> int:
    return DTYPES[dtype].itemsize * math.prod(shape)


def as_bytes(array: Array) -> HostBytes:
    """The elements in row-major order: a view if the array is dense, else a copy."""
    return array.ravel().view(np.uint8)
