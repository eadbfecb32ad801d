"""Seeded float64 operands that reach the corners, and a check that excuses no subnormal on any device."""

import itertools
from dataclasses import replace

import numpy as np

from tests.helpers.kernels import build_kernel, open_device
from tests.helpers.op_cases import COUNT
from xpuc.targets.profiles import TARGETS

INFO = np.finfo(np.float64)
_SIZES = (
    0,
    5e-324,
    1.5e-323,
    INFO.tiny - 5e-324,
    INFO.tiny,
    0.5 - 2**-54,
    0.5,
    1 - 2**-53,
    1,
    1 + 2**-52,
    1.5,
    2,
)
_LARGE_SIZES = (2.5, 3, 2.0**52 - 0.5, 2.0**52 + 1, 2.0**53 - 1, 2.0**53, 2.0**63, INFO.max, np.inf)
EXTREMES = [np.nan, *(sign * float(size) for size in (*_SIZES, *_LARGE_SIZES) for sign in (1, -1))]


def extreme_pairs():
    pairs = np.array(list(itertools.product(EXTREMES, repeat=2))).T
    return np.resize(pairs[0], COUNT), np.resize(pairs[1], COUNT)


def random_floats(rng):
    """Any bits, subnormals, moderate sizes and neighbours of 1. Half have few bits, which makes ties."""
    kinds = [
        rng.integers(2**63, size=COUNT).view(np.float64),
        (rng.integers(2**54, size=COUNT) >> rng.integers(54, size=COUNT)).view(np.float64),
        np.exp2(rng.uniform(-60, 60, COUNT)),
        np.exp2(rng.uniform(-8, 10, COUNT)),
        1 + rng.normal(size=COUNT) * np.exp2(rng.uniform(-53, -2, COUNT)),
    ]
    bits = np.choose(rng.integers(len(kinds), size=COUNT), kinds).view(np.int64)
    cleared = rng.integers(53, size=COUNT) * rng.integers(2, size=COUNT)
    return np.copysign((bits >> cleared << cleared).view(np.float64), rng.normal(size=COUNT))


def pairs(seed):
    """Seed 0 gives every pair of extremes. Otherwise a third are close in size, and may cancel."""
    if seed == 0:
        return extreme_pairs()
    rng = np.random.default_rng(seed)
    a, b = random_floats(rng), random_floats(rng)
    steps = rng.integers(-(2**54), 2**54, COUNT) >> rng.integers(55, size=COUNT)
    near = np.copysign((a.view(np.int64) + steps).view(np.float64), b)
    return a, np.where(rng.random(COUNT) < 1 / 3, near, b)


def assert_rounds(target_name, lanes, rounds, *, emulated=True):
    """Each round is a list of the same cases with other operands, so one kernel serves them all."""
    target = replace(TARGETS[target_name], fp64=not emulated)
    rounds = iter(rounds)
    first = next(rounds)
    kernel = build_kernel(target, lanes, first)
    with open_device(target) as device:
        built = _BuildsOnce(device)
        for cases in itertools.chain([first], rounds):
            failures = [
                line for pair in _with_cases(kernel, first, cases).run(built) for line in _failures(*pair)
            ]
            assert not failures, "\n".join(failures)


class _BuildsOnce:
    def __init__(self, device):
        self._device, self._kernels = device, None
        self.allocate, self.record = device.allocate, device.record

    def build(self, sources):
        self._kernels = self._kernels or self._device.build(sources)
        return self._kernels


def _with_cases(kernel, old, new):
    operands = {id(operand): operand for case in new for operand in case.operands}.values()
    inputs = [np.stack([each for each in operands if each.dtype == rows.dtype]) for rows in kernel.inputs]
    successors = dict(zip(map(id, old), new, strict=True))
    outputs = {element: [successors[id(case)] for case in cases] for element, cases in kernel.outputs.items()}
    return replace(kernel, inputs=inputs, outputs=outputs)


def _failures(case, actual):
    wrong = case.wrong(actual, flushes=False)
    if case.tolerance:
        # A subnormal has fewer bits, and the last may go either way.
        wrong &= ~(
            (abs(actual - case.expected) == 5e-324) & (np.signbit(actual) == np.signbit(case.expected))
        )
    places = np.flatnonzero(wrong)
    for place in places[:3]:
        operands = [operand[place].item() for operand in case.operands]
        yield f"{case}: {operands} gave {actual[place]!r}, not {case.expected[place]!r} ({len(places)} wrong)"
