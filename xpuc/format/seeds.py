"""The state of a program's random generator, which is a mutable weight like any other."""

import os

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.manifest import Weight
from xpuc.format.weight_store import WeightStore
from xpuc.support.errors import XpucError

RANDOM_STATE = Weight("xpuc:random", "int64", (2,), "int64", persistent=False, mutable=True)
"""The seed, then how many calls have drawn from it."""


def initial_state(seed: int) -> Array:
    return np.array([seed, 0], np.uint64).view(np.int64)


def seeded(arrays: WeightStore, seed: int | None) -> WeightStore:
    """The weights, with the generator at the start of the stream of `seed`, or of a random seed."""
    state = initial_state(int.from_bytes(os.urandom(8), "little") if seed is None else checked_seed(seed))
    return arrays | {RANDOM_STATE.name: state} if RANDOM_STATE.name in arrays else arrays


def checked_seed(seed: int) -> int:
    """Every seed that a user gives passes through here."""
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= int(seed) < 2**64:
        raise XpucError(f"{seed!r} cannot be a seed", "pass an integer from 0 to 2**64 - 1")
    return int(seed)
