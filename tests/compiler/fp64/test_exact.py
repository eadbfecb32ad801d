"""Emulated operations that must give NumPy's bits."""

import ml_dtypes
import numpy as np
import pytest

from tests.compiler.codegen.test_arithmetic import float_comparisons
from tests.compiler.fp64.samples import INFO, assert_rounds, pairs
from tests.helpers.op_cases import COUNT, Case

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SEEDS = range(40)
BINARY = {"addf": np.add, "subf": np.subtract, "mulf": np.multiply, "divf": np.divide, "remf": np.fmod}
EXTREMA = {"maximumf": np.maximum, "minimumf": np.minimum}
UNARY = {
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "trunc", "isnan", "isinf", "isfinite")},
    "absf": np.abs,
    "roundeven": np.rint,
    "round": lambda a: np.where(abs(np.modf(a)[0]) == 0.5, np.trunc(a) + np.sign(a), np.rint(a)),
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "isnormal": lambda a: np.isfinite(a) & (abs(a) >= INFO.tiny),
}


def arithmetic_cases(seed):
    a, b = pairs(seed)
    product, square = a * b, a * a
    return [
        *(Case(f"arith.{name}", (a, b), function(a, b)) for name, function in BINARY.items()),
        *(Case(f"arith.{name}", (a, b), each(a, b), signed_zero=False) for name, each in EXTREMA.items()),
        *(Case(f"math.{name}", (a,), function(a)) for name, function in UNARY.items()),
        # These results are exact or nearly so, where an estimate is most easily one short.
        Case("arith.divf", (product, b), product / b),
        Case("math.sqrt", (square,), np.sqrt(square)),
        Case("arith.negf", (a,), -a),
        Case("math.copysign", (a, b), np.copysign(a, b)),
        Case("math.fma", (a, b, square), product + square),
        *float_comparisons(a, b),
    ]


def conversion_cases(seed):
    rng, (a, _) = np.random.default_rng(seed), pairs(seed)
    patterns = rng.integers(2**32, size=COUNT, dtype=np.uint32) >> rng.choice(np.uint32([0, 0, 0, 9]), COUNT)
    single = patterns.view(np.float32) if seed else a.astype(np.float32)
    ties = (single.astype(np.float64) + np.nextafter(single, np.float32(0))) / 2
    near_ties = (ties.view(np.int64) + rng.integers(-1, 2, COUNT)).view(np.float64)
    long = (
        rng.integers(-(2**63), 2**63, COUNT) >> rng.integers(64, size=COUNT) << rng.integers(12, size=COUNT)
    )
    long[:4] = 0, -(2**63), 2**63 - 1, 2**53 + 1
    cases = [
        Case("arith.extf", (single,), single.astype(np.float64)),
        *(Case("arith.truncf", (each,), each.astype(np.float32)) for each in (a, near_ties)),
        Case("arith.bitcast", (long,), long.view(np.float64)),
    ]
    for half in (np.float16, ml_dtypes.bfloat16):
        # PyTorch too rounds to float32 first.
        narrow = a.astype(np.float32).astype(half)
        cases += [
            Case("arith.truncf", (a,), narrow),
            Case("arith.extf", (narrow,), narrow.astype(np.float64)),
        ]
    for bits in (8, 32, 64):
        integer = long.astype(f"int{bits}")
        cases.append(Case("arith.sitofp", (integer,), integer.astype(np.float64)))
        cases.append(Case("arith.uitofp", (integer,), integer.view(f"uint{bits}").astype(np.float64)))
    for bits in (32, 64):
        limit = 2.0 ** (bits - 1)
        cases.append(Case("arith.fptosi", (a,), np.where(abs(a) < limit, a, -limit).astype(f"int{bits}")))
    unsigned = (long.view(np.uint64) >> 11 << 11).astype(np.float64)
    return [*cases, Case("arith.fptoui", (unsigned,), long >> 11 << 11)]


@pytest.mark.parametrize("target", ["intel-gpu", "vulkan"])
@pytest.mark.parametrize("cases", [arithmetic_cases, conversion_cases])
def test_scalars(target, cases):
    assert_rounds(target, 1, map(cases, SEEDS))


@pytest.mark.parametrize(("target", "lanes"), [("cpu", 16), ("intel-gpu", 4), ("vulkan", 4)])
def test_vectors(target, lanes):
    def cases(seed):
        a, b = pairs(seed)
        return [
            Case("arith.addf", (a, b), a + b),
            Case("arith.truncf", (a,), a.astype(np.float32)),
            Case("arith.cmpf", (a, b), a < b, "olt"),
            Case("math.copysign", (a, b), np.copysign(a, b)),
        ]

    assert_rounds(target, lanes, map(cases, range(3)))
