import math

import numpy as np
import pytest

from tests.helpers.kernels import assert_cases
from tests.helpers.op_cases import Case
from tests.helpers.samples import float_pairs, repeated, scalar, uniform
from xpuc.compiler.codegen.math import functions

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CONFIGURATIONS = [("cpu", 16), ("cpu", 1), ("intel-gpu", 4), ("vulkan", 4), ("vulkan", 1)]
TOLERANCES = {np.dtype("float32"): 1e-6, np.dtype("float64"): 4e-15}

INVERTIBLE = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
UNARY = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("sqrt", "cbrt", *INVERTIBLE)},
    **{f"a{name}": getattr(np, f"arc{name}") for name in INVERTIBLE},
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
REFERENCES = {**UNARY, "atan2": np.arctan2, "powf": np.power, "fpowi": np.power}


def case(name, *operands, exact=False):
    dtype = operands[0].dtype
    expected = REFERENCES[name](*(operand.astype(np.float64) for operand in operands)).astype(dtype)
    return Case(f"math.{name}", operands, expected, tolerance=0 if exact else TOLERANCES[dtype])


def whole_range_cases(element="f32"):
    x, y = float_pairs(element)
    exponents = repeated(range(-20, 21), "i64")
    binary = [case("atan2", x, y), case("powf", x, y), case("fpowi", x, exponents)]
    return [*(case(name, x) for name in UNARY), *binary]


def hard_cases():
    # The second set has f32 values that lie very close to a multiple of pi / 2.
    positions = uniform(-2e5, 2e5)
    near_zeros = repeated([*(np.arange(1, 4000) * np.pi / 2), 16367173 * 2.0**72, 252.89821], "f32")
    near_overflow = uniform(-105, 90)
    bases = np.exp(uniform(-0.5, 0.5))
    large_exponents = (np.flip(uniform(-87, 88)) / np.log(bases)).astype(np.float32)
    return [
        *(case(name, x) for name in ("sin", "cos", "tan") for x in (positions, near_zeros)),
        *(case(name, near_overflow) for name in ("exp", "sinh", "cosh")),
        *(case(name, uniform(-11, 11)) for name in ("tanh", "erf", "erfc")),
        case("powf", bases, large_exponents),
        case("powf", scalar(10000, "f32"), uniform(-1, 1)),
        case("powf", uniform(-9, 9), scalar(3, "f32")),
    ]


def exact_cases():
    """Results that models floor, compare or subtract from 1."""
    far = repeated([10, -10, 1e4, -1e30], "f32")
    return [
        case("log2", repeated(2.0 ** np.arange(-126, 128), "f32"), exact=True),
        case("log10", repeated(10.0 ** np.arange(11), "f32"), exact=True),
        case("exp2", repeated(range(-126, 128), "f32"), exact=True),
        case("exp", repeated([0, -np.inf, -1e9, -3e38], "f32"), exact=True),
        *(case(name, far, exact=True) for name in ("tanh", "erf")),
        *(case(name, repeated([0], "f32"), exact=True) for name in ("cos", "cosh", "erfc")),
    ]


@pytest.mark.parametrize(("target", "lanes"), CONFIGURATIONS)
@pytest.mark.parametrize("cases", [whole_range_cases, hard_cases, exact_cases])
def test_f32(target, lanes, cases):
    assert_cases(target, lanes, cases())


def test_f64():
    assert_cases("cpu", 8, whole_range_cases("f64"))


def test_every_function_has_a_reference():
    assert set(functions.NAMES) - REFERENCES.keys() == {"pow"}
