"""Kernels on a CPU read a call's inputs and write its results where the caller has them, without copies."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from xpuc.format.dtypes import Array, HostBytes
from xpuc.format.manifest import Program, Split
from xpuc.format.symbols import Shape
from xpuc.runtime.drivers.native import address_of
from xpuc.runtime.drivers.protocol import BUFFER_ALIGNMENT, Loan

_LARGE = 16 * 2**20


def lendable(
    program: Program,
    split: Split,
    written: Set[int],
    arenas: Mapping[int, int],
    transfers: Sequence[tuple[int, int]],
) -> set[int]:
    """The buffers of those `transfers` whose array can serve for the whole call.

    It must be as large as the buffer, and an input's must not be written.
    """
    roles = Counter(_boundary(program, split))
    return {
        index
        for index, nbytes in transfers
        if roles[index] == 1
        and 0 < nbytes == arenas.get(index)
        and (index in written) != (index in split.input_buffers)
    }


def large_temporaries(program: Program, split: Split, arenas: Mapping[int, int]) -> set[int]:
    """The buffers that a call may make for itself, so that they take no memory between calls."""
    return {index for index, nbytes in arenas.items() if nbytes >= _LARGE} - set(_boundary(program, split))


def _boundary(program: Program, split: Split) -> tuple[int, ...]:
    return (*split.input_buffers, *split.output_buffers, *(update.source for update in program.updates))


def lend_input(loan: Loan, data: HostBytes) -> None:
    """The caller keeps `data` alive. It is copied if it is not aligned as kernels assume."""
    address = address_of(data)
    if address % BUFFER_ALIGNMENT:
        loan.buffer.write(data)
        address = 0
    loan.address = address


def lend_new(loan: Loan, shape: Shape, dtype: np.dtype[Any], nbytes: int) -> Array:
    """A new array, with room to round it up at both ends."""
    room = np.empty(nbytes + 2 * BUFFER_ALIGNMENT, np.uint8)
    start = address_of(room)
    offset = -start % BUFFER_ALIGNMENT
    loan.address = start + offset
    return np.ndarray(shape, dtype, room, offset)
