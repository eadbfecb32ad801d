"""Emulated transcendental functions, against NumPy's."""

import mpmath
import numpy as np
import pytest

from tests.compiler.codegen.test_functions import REFERENCES
from tests.compiler.fp64.samples import assert_rounds, pairs
from tests.helpers.op_cases import COUNT, Case
from tests.helpers.samples import repeated
from xpuc.compiler.codegen.math import functions
from xpuc.compiler.codegen.math.softfloat import transcendentals

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TOLERANCE = 2e-15
UNARY = [name for name in functions.NAMES if name not in ("pow", "atan2")]


def operands():
    yield from map(pairs, range(12))
    rng = np.random.default_rng(12)
    for reach in (1, 6, 30, 750, 1100):
        yield rng.uniform(-reach, reach, COUNT), rng.uniform(-100, 100, COUNT).round()
    # The first is the f64 that lies nearest to a quarter turn.
    turns = np.array([6381956970095103 * 2.0**797, *(np.arange(1, COUNT) ** 3 * (np.pi / 2))])
    yield turns, -turns
    bases = np.exp(rng.normal(size=COUNT) * np.exp2(rng.uniform(-40, 1, COUNT)))
    yield bases, rng.uniform(-750, 715, COUNT) / np.log(bases)


def case(name, *values, tolerance=TOLERANCE):
    return Case(f"math.{name}", values, REFERENCES[name](*values), tolerance=tolerance)


# The emulation is the same integer code in both flavours, and test_models.py runs some of it as a Kernel.
@pytest.mark.parametrize("target", [pytest.param("intel-gpu", marks=pytest.mark.slow), "vulkan"])
def test_whole_range(target):
    rounds = (
        [*(case(name, x) for name in UNARY), case("powf", x, y), case("atan2", x, y)] for x, y in operands()
    )
    assert_rounds(target, 1, rounds)


def test_a_shader_with_float64_of_its_own():
    x, y = pairs(1)
    assert_rounds("vulkan-lavapipe", 4, [[case("sin", x), case("powf", x, y)]], emulated=False)


def test_results_that_models_floor_or_compare_are_exact():
    def exact(name, results, *values):
        return Case(f"math.{name}", tuple(repeated(each, "f64") for each in values), repeated(results, "f64"))

    twos, tens = range(-1074, 1024), range(23)
    powers = [(base, power) for base in range(-40, 41) for power in range(34) if abs(base) ** power < 2**50]
    powers += [(2, power) for power in twos] + [(10, power) for power in tens]
    cases = [
        exact("exp2", [2.0**each for each in twos], twos),
        exact("log2", twos, [2.0**each for each in twos]),
        exact("log10", tens, [float(10**each) for each in tens]),
        exact("cbrt", range(1000), [each**3 for each in range(1000)]),
        exact("powf", [float(base**power) for base, power in powers], *zip(*powers, strict=True)),
        exact("tanh", [0, 1, -1], [0, 20, -1e300]),
        exact("erf", [0, 1, -1], [0, 6, -1e300]),
        *(exact(name, [1], [0]) for name in ("exp", "cos", "cosh", "erfc")),
    ]
    assert_rounds("vulkan", 1, [cases])


def test_every_function_is_emulated():
    assert set(transcendentals.FUNCTIONS) == set(functions.NAMES)


def test_constants():
    with mpmath.workprec(1400):
        true = {
            "PI": +mpmath.pi,
            "SQRT_PI": mpmath.sqrt(mpmath.pi),
            "LN2": mpmath.ln(2),
            "LN10": mpmath.ln(10),
        }
        for name, value in true.items():
            numerator, denominator = getattr(transcendentals, name).as_integer_ratio()
            assert abs(mpmath.mpf(numerator) / denominator - value) < mpmath.mpf(2) ** -1250


def test_the_fit_of_erfc_can_be_derived_again():
    def scaled(u):
        x = 4 * (1 + u) / (1 - u)
        return mpmath.erfc(x) * mpmath.exp(x * x) * (x + 4) / 4

    with mpmath.workdps(40):
        fit = mpmath.chebyfit(scaled, [-0.6, 0.75], 20)
        assert (
            tuple(int(mpmath.nint(each * 2**63)) for each in reversed(fit))
            == transcendentals.ERFC_COEFFICIENTS
        )
