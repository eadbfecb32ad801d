"""The special functions. Their rules are plain PyTorch, so dense grids need no compiling."""

import functools
import math

import mpmath
import pytest
import torch

from tests.helpers.eager import assert_matches_eager
from xpuc.compiler.frontend.decompositions.rules import RULES, aten

SPECIAL = torch.tensor([0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, math.inf, -math.inf, math.nan])
POWERS = torch.logspace(-30, 30, 241)
MODERATE = torch.linspace(-25, 25, 1001) + 0.013
EVERYWHERE = torch.cat([SPECIAL, MODERATE, POWERS, -POWERS])
UNIT = torch.cat([SPECIAL, torch.linspace(-1, 1, 401), POWERS, 1 - POWERS])
POSITIVE = torch.cat([SPECIAL[:-1], torch.logspace(-3, 4, 50)])
NAMES = "erfcx log_ndtr i1 i0e i1e modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0"

LIKE_EAGER = {
    **dict.fromkeys(("lgamma", "digamma", "i0"), (EVERYWHERE,)),
    **{f"special_{name}": (EVERYWHERE,) for name in NAMES.split()},
    "erfinv": (UNIT,),
    "special_ndtri": (UNIT,),
    "special_zeta": (
        torch.tensor([0.5, 1, 1.01, 2, 2.5, 4, 9.5, 30])[:, None],
        torch.cat([MODERATE, SPECIAL[:8], -POWERS[110:120]]),
    ),
    **{
        f"special_{prefix}chebyshev_polynomial_{kind}": (
            torch.linspace(-2, 2, 41)[:, None],
            torch.arange(-2, 7.0),
        )
        for prefix, kind in (("", "t"), ("", "u"), ("", "v"), ("shifted_", "w"))
    },
}
# PyTorch's own are off by up to 1e-6 in float64.
LIKE_MPMATH = {
    "special_bessel_j0": (functools.partial(mpmath.besselj, 0), MODERATE[::20]),
    "special_bessel_j1": (functools.partial(mpmath.besselj, 1), MODERATE[::20]),
    "special_bessel_y0": (functools.partial(mpmath.bessely, 0), MODERATE[500::20]),
    "special_bessel_y1": (functools.partial(mpmath.bessely, 1), MODERATE[500::20]),
    "special_airy_ai": (mpmath.airyai, MODERATE[::20]),
    "igammac": (
        lambda a, x: mpmath.gammainc(a, x, regularized=True),
        *torch.cartesian_prod(*[torch.tensor([1e-3, 0.3, 1.9, 2.1, 7, 15, 21, 27, 900, 940])] * 2).T,
    ),
}


def _assert_rule_gives(name, exact, *inputs):
    for dtype, tolerance in ((torch.float32, 2e-5), (torch.float64, 1e-11)):
        actual = RULES[getattr(aten, name).default](*(x.to(dtype) for x in inputs))
        torch.testing.assert_close(
            actual, exact.to(dtype), rtol=tolerance, atol=tolerance / 4, equal_nan=True
        )


@pytest.mark.parametrize("name", LIKE_EAGER)
def test_like_eager_in_float64(name):
    _assert_rule_gives(name, getattr(aten, name)(*(x.double() for x in LIKE_EAGER[name])), *LIKE_EAGER[name])


@pytest.mark.parametrize("name", LIKE_MPMATH)
def test_like_mpmath(name):
    function, *inputs = LIKE_MPMATH[name]
    exact = [float(function(*point)) for point in zip(*(x.tolist() for x in inputs), strict=True)]
    _assert_rule_gives(name, torch.tensor(exact, dtype=torch.float64), *inputs)


def test_the_ends_of_the_incomplete_gamma_function():
    a, x = POSITIVE[:, None], POSITIVE
    torch.testing.assert_close(
        RULES[aten.igamma.default](a, x), a.double().igamma(x.double()).float(), equal_nan=True
    )


def _common(x):
    return x.lgamma(), x.digamma(), x.erfinv(), x.erfc(), torch.special.log_ndtr(x), torch.special.i0e(x)


def test_compiled_on_every_driver():
    assert_matches_eager(_common, torch.cat([SPECIAL, torch.randn(21), torch.randn(16) * 9]))


def test_compiled_in_emulated_float64():
    x = torch.cat([SPECIAL, torch.randn(5)]).double()
    assert_matches_eager(torch.lgamma, x, fp64="emulate", targets=["cpu"])


def test_integers_halves_and_numbers_as_operands():
    def model(n, half):
        return n.erfc(), half.erfc(), half.polygamma(1), torch.special.zeta(3, n), n.polygamma(2)

    assert_matches_eager(model, torch.arange(5), torch.rand(5).half() + 0.5, targets=["cpu"])
