"""Seeded operands for scalar ops: every pair of extreme values, then random ones."""

import itertools

import ml_dtypes
import numpy as np

from tests.helpers.op_cases import COUNT, DTYPES


def _pairs(extremes, random):
    pairs = np.array(list(itertools.product(extremes, repeat=2)), random.dtype).T
    random[:, : pairs.shape[1]] = pairs
    return tuple(random)


def integer_pairs(element):
    dtype, rng = DTYPES[element], np.random.default_rng(1)
    if element == "i1":
        return _pairs([False, True], rng.random((2, COUNT)) < 0.5)
    info = np.iinfo(dtype)
    extremes = [0, 1, -1, 2, -2, 3, 7, -7, info.bits - 1, info.bits, info.min, info.min + 1, info.max]
    random = rng.integers(info.min, info.max, (2, COUNT), dtype, endpoint=True)
    return _pairs(extremes, random >> rng.integers(info.bits, size=(2, COUNT), dtype=dtype))


def float_pairs(element):
    """The random values are of every magnitude, moderate, or close to 1. None is subnormal."""
    dtype, rng = DTYPES[element], np.random.default_rng(2)
    info = ml_dtypes.finfo(dtype)
    sizes = [
        0,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        21,
        0.5 - info.eps / 4,
        1 / info.eps + 1,
        info.smallest_normal,
        info.max,
    ]
    extremes = [np.nan, *(sign * float(size) for size in (*sizes, np.inf) for sign in (1, -1))]
    shape = (2, COUNT)
    signs = rng.choice([-1, 1], shape)
    kinds = [
        signs * np.exp2(rng.uniform(info.minexp, info.maxexp - 1, shape)),
        signs * np.exp2(rng.uniform(-12, 7, shape)),
        signs * (1 + rng.normal(size=shape) * np.exp2(rng.uniform(-24, -2, shape))),
        rng.normal(size=shape) * 3,
    ]
    return _pairs(extremes, np.choose(rng.integers(len(kinds), size=shape), kinds).astype(dtype))


def uniform(low, high, element="f32"):
    return np.random.default_rng(3).uniform(low, high, COUNT).astype(DTYPES[element])


def repeated(values, element):
    return np.resize(np.array(values, DTYPES[element]), COUNT)


def scalar(value, element):
    """An operand that a kernel holds as a scalar, beside vectors."""
    return np.broadcast_to(np.array(value, DTYPES[element]), COUNT)
