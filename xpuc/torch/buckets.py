"""Collectives on many arrays, a few large messages at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from xpuc.format.dtypes import Array, as_bytes

BUCKET_BYTES = 25 * 2**20


def weighted_sums(arrays: Mapping[str, Array], share: float) -> dict[str, Array]:
    """The sums over the ranks of each one's arrays times its share."""

    def start(flat: Array) -> Any:
        flat *= share
        return dist.all_reduce(torch.from_numpy(flat), async_op=True)

    return _exchange(arrays, start)


def from_first_rank(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return _exchange(arrays, lambda flat: dist.broadcast(torch.from_numpy(as_bytes(flat)), 0, async_op=True))


def _exchange(arrays: Mapping[str, Array], start: Callable[[Array], Any]) -> dict[str, Array]:
    """A bucket travels while the next is filled. The results are views of the buckets."""
    results: dict[str, Array] = {}
    pending = []
    for names in _buckets(arrays):
        flat = np.concatenate([arrays[name].ravel() for name in names])
        pending.append(start(flat))
        pieces = np.split(flat, np.cumsum([arrays[name].size for name in names[:-1]], dtype=np.int64))
        results |= {
            name: piece.reshape(arrays[name].shape) for name, piece in zip(names, pieces, strict=True)
        }
    for work in pending:
        work.wait()
    return results


def _buckets(arrays: Mapping[str, Array]) -> Iterator[list[str]]:
    """Each has one dtype, and ends with the array that fills it."""
    for dtype in dict.fromkeys(array.dtype for array in arrays.values()):
        names, nbytes = [], 0
        for name in (name for name, array in arrays.items() if array.dtype == dtype):
            names.append(name)
            nbytes += arrays[name].nbytes
            if nbytes >= BUCKET_BYTES:
                yield names
                names, nbytes = [], 0
        if names:
            yield names
