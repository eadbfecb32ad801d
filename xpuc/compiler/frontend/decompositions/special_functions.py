"""Special functions, as polynomials that are fitted while compiling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import mpmath
import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from xpuc.compiler.frontend.decompositions.rules import Rule, aten, rule, widen
from xpuc.compiler.frontend.primitives import checked, routine

Exact: TypeAlias = Callable[..., Any]
"""A function of mpmath's numbers."""
_Function = TypeVar("_Function", bound=Callable[..., Tensor])

_NODES = 48
_NEGLIGIBLE = {torch.float32: 2e-8, torch.float64: 1e-14}

_SHIFT = 3
_TAIL_FROM = 6.25
_DEEPEST = 750
"""Beyond minus the logarithm of the smallest float64."""

_STIRLING_FROM = 3
_ZETA_TERMS = 9
_SERIES_UP_TO = 2

_I_FAR, _K_FAR, _WAVES_FAR, _AIRY_FAR = 8, 2, 5, 3

_KINDS = {"t": (False, 0, "t"), "u": (True, 1, "u"), "v": (False, 0.5, "w"), "w": (True, 0.5, "v")}
"""Each is f((n + c)θ) / f(cθ) at x = cos θ. Whether f is the sine, c, and the kind that it is at -x."""


# What the special functions share: their dtypes, and polynomials that are fitted while compiling.


def _real_rule(*operators: Any) -> Callable[[_Function], _Function]:
    """Registers a function of float32 or float64 tensors for operators that take any dtype, and numbers."""

    def register(function: _Function) -> _Function:
        rule(*operators)(functools.partial(_in_floats, function))
        return function

    return register


def _in_floats(function: Callable[..., Tensor], *operands: Any) -> Tensor:
    dtype = torch.result_type(operands[0], operands[-1])
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    beside = next(each for each in operands if isinstance(each, Tensor))
    tensors = [
        x.to(dtype) if isinstance(x, Tensor) else beside.new_full((), x, dtype=dtype) for x in operands
    ]
    return function(*map(widen, tensors)).to(dtype)


def _fitted(exact: Exact, x: Tensor, low: float, high: float, *parameters: int) -> Tensor:
    """`exact(x, *parameters)` for `x` between the limits, where it must be smooth and of a steady size."""
    coefficients = _coefficients(exact, low, high, parameters, _NEGLIGIBLE[x.dtype])
    return _polynomial(x * (2 / (high - low)) - (high + low) / (high - low), coefficients)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    result = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result = (result + coefficient) * x
    return result + coefficients[0]


@functools.cache
def _coefficients(
    exact: Exact, low: float, high: float, parameters: tuple[int, ...], negligible: float
) -> list[float]:
    """Interpolates at Chebyshev's nodes, drops the terms too small to count, and expands in powers."""

    def sample(nodes: Any) -> Any:
        points = (high + low) / 2 + (high - low) / 2 * nodes
        with mpmath.workdps(30):
            return np.array([float(exact(mpmath.mpf(float(x)), *parameters)) for x in points])

    series = chebyshev.chebinterpolate(sample, _NODES - 1)
    return list(map(float, chebyshev.cheb2poly(chebyshev.chebtrim(series, negligible * abs(series).max()))))


# The error function's family: its scaled complement, its inverse, and the normal distribution.


@rule(aten.erfc.default)
def erfc(x: Tensor) -> Any:
    return NotImplemented if x.dtype in (torch.float32, torch.float64) else _in_floats(torch.erfc, x)


def _scaled_complement(x: Any) -> Any:
    return mpmath.erfc(x) * mpmath.exp(x * x)


def _steady_complement(reciprocal: Any) -> Any:
    return _scaled_complement(1 / reciprocal - _SHIFT) / reciprocal


def _erfcx_of_positive(x: Tensor) -> Tensor:
    reciprocal = 1 / (x + _SHIFT)
    return _fitted(_steady_complement, reciprocal, 0, 1 / _SHIFT) * reciprocal


@_real_rule(aten.special_erfcx.default)
def erfcx(x: Tensor) -> Tensor:
    positive = _erfcx_of_positive(x.abs())
    return torch.where(x < 0, 2 * (x * x).exp() - positive, positive)


@_real_rule(aten.special_log_ndtr.default)
def log_ndtr(x: Tensor) -> Tensor:
    scaled_tail, exponent = _erfcx_of_positive(x.abs() * math.sqrt(0.5)) * 0.5, x * -0.5 * x
    return torch.where(x < 0, scaled_tail.log() + exponent, (-scaled_tail * exponent.exp()).log1p())


def _inverse_ratio(depth: Any) -> Any:
    """erfinv(x) / x, where `depth` is -log(1 - x²). Newton's method runs on log erfc, which loses no tail."""
    x = mpmath.sqrt(-mpmath.expm1(-depth))
    wanted, y = -depth - mpmath.log1p(x), mpmath.sqrt(depth)
    for _ in range(6):
        scaled = _scaled_complement(y)
        y += (mpmath.log(scaled) - y * y - wanted) * scaled * mpmath.sqrt(mpmath.pi) / 2
    return y / x


def _inverse_tail(root: Any) -> Any:
    return _inverse_ratio(root**-4) * root**2


def _inverse(x: Tensor, rest: Tensor) -> Tensor:
    """erfinv(x), given 1 - x² too, which keeps the digits that `x` loses near its ends."""
    depth = -rest.log()
    root = depth.sqrt()
    tail = _fitted(_inverse_tail, root.rsqrt(), _DEEPEST**-0.25, _TAIL_FROM**-0.25) * root
    return x * torch.where(depth < _TAIL_FROM, _fitted(_inverse_ratio, depth, 0, _TAIL_FROM), tail.abs())


@_real_rule(aten.erfinv.default)
def erfinv(x: Tensor) -> Tensor:
    return _inverse(x, (1 - x) * (1 + x))


@_real_rule(aten.special_ndtri.default)
def ndtri(p: Tensor) -> Tensor:
    return _inverse(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2)


# The gamma function's family, with PyTorch's values at the poles.


def _lgamma_without_zeros(x: Any) -> Any:
    return mpmath.loggamma(x) / ((x - 1) * (x - 2))


def _beyond_stirling(reciprocal: Any) -> Any:
    x = 1 / reciprocal
    return mpmath.loggamma(x) - (x - 0.5) * (mpmath.log(x) - 1)


def _stirling_rest(x: Tensor) -> Tensor:
    return _fitted(_beyond_stirling, 1 / x, 0, 1 / _STIRLING_FROM)


def _half_turns(x: Tensor) -> Tensor:
    """πx without the multiples of π, which would round its fraction away."""
    return (x - x.round()) * math.pi


@_real_rule(aten.lgamma.default)
def lgamma(x: Tensor) -> Tensor:
    size = x.abs()
    logarithm, is_small = size.log(), size < 1
    past_one = torch.where(is_small, size, size - 1)
    near = past_one * (past_one - 1) * _fitted(_lgamma_without_zeros, past_one + 1, 1, _STIRLING_FROM)
    far = (size - 0.5) * (logarithm - 1) + _stirling_rest(size)
    positive = torch.where(size > _STIRLING_FROM, far, torch.where(is_small, near - logarithm, near))
    reflected = math.log(math.pi) - _half_turns(x).sin().abs().log() - logarithm - positive
    return torch.where(x < 0, torch.where(x == x.round(), math.inf, reflected), positive)


def _digamma_beyond_log(reciprocal: Any) -> Any:
    return mpmath.digamma(1 / reciprocal) + mpmath.log(reciprocal)


@_real_rule(aten.digamma.default)
def digamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0, 1 - x, x)
    positive = (y + 2).log() + _fitted(_digamma_beyond_log, 1 / (y + 2), 0, 0.5) - 1 / (y + 1) - 1 / y
    reflected = torch.where(x == x.round(), math.nan, positive - math.pi / _half_turns(x).tan())
    return torch.where(x < 0, reflected, positive)


@rule(aten.polygamma.default)
def polygamma(n: int, x: Tensor) -> Tensor:
    def derivative(x: Tensor) -> Tensor:
        return zeta(x.new_full((), n + 1), x) * float((-1) ** (n + 1) * mpmath.factorial(n))

    return _in_floats((digamma, _trigamma, derivative)[min(n, 2)], x)


def _trigamma(x: Tensor) -> Tensor:
    """It stops where PyTorch does, which is 1e-9 from the truth, and has the same finite values for poles."""
    y, shift = torch.where(x < 0.5, 1 - x, x), 6
    asymptotic = _polynomial(1 / (y + shift), [0, 1, 1 / 2, 1 / 6, 0, -1 / 30, 0, 1 / 42])
    positive = functools.reduce(torch.add, [(y + k) ** -2 for k in range(shift)], asymptotic)
    return torch.where(x < 0.5, (math.pi / (x * math.pi).sin()) ** 2 - positive, positive)


@_real_rule(aten.special_zeta.default, aten.special_zeta.self_scalar, aten.special_zeta.other_scalar)
def zeta(s: Tensor, q: Tensor) -> Tensor:
    """The terms of a negative `q` are the difference of two more sums, mirrored."""
    starts = torch.stack([torch.where(q > 0, q, q - q.floor()), q.ceil() - q, 1 + q.abs()], -1)
    positive, mirrored, excess = _zeta_of_positive(s.unsqueeze(-1), starts).unbind(-1)
    crossing = torch.where(s == s.floor(), positive + (mirrored - excess) * (1 - s % 2 * 2), math.nan)
    result = torch.where(q <= 0, torch.where(q == q.floor(), math.inf, crossing), positive)
    return torch.where(s == 1, math.inf, torch.where(s < 1, math.nan, result))


def _zeta_of_positive(s: Tensor, q: Tensor) -> Tensor:
    """Some terms of the sum, and Euler and Maclaurin's formula for the rest."""
    steps = torch.arange(_ZETA_TERMS, dtype=q.dtype, device=q.device)
    head = (q.unsqueeze(-1) + steps).pow(-s.unsqueeze(-1)).sum(-1)
    end = q + _ZETA_TERMS
    step, corrections = 1 / end, torch.zeros_like(end)
    for k in range(2 * q.itemsize, 0, -2):
        weight = float(mpmath.bernoulli(k) / mpmath.factorial(k))
        corrections = corrections * ((s + (k - 1)) * step) * ((s + k) * step) + weight
    scale = end.pow(1 - s)
    return head + torch.where(scale == 0, 0, scale * (1 / (s - 1) + step * (0.5 + s * step * corrections)))


@_real_rule(aten.igamma.default)
def igamma(a: Tensor, x: Tensor) -> Tensor:
    part, is_upper = _incomplete(a, x)
    return torch.where(is_upper, 1 - part, part)


@_real_rule(aten.igammac.default)
def igammac(a: Tensor, x: Tensor) -> Tensor:
    part, is_upper = _incomplete(a, x)
    return torch.where(is_upper, part, 1 - part)


def _incomplete(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The share of Γ(a) on one side of `x`, which is seldom much over half, and whether it is the upper."""
    is_upper = (x > a) & ((x > _SERIES_UP_TO) | (a == 0))
    series = torch.ones_like(x)
    for k in range(3 * x.itemsize, 0, -1):
        series = series * x / (a + k) + 1
    part = _peak(a, x) * torch.where(x > _SERIES_UP_TO, _integral_away(a, x), series / a)
    is_at_end = (torch.minimum(a, x) == 0) | (torch.maximum(a, x) == math.inf)
    undefined = (a < 0) | (x < 0) | (is_at_end & (a == x))
    return torch.where(undefined, math.nan, torch.where(is_at_end, 0, part)), is_upper


def _peak(a: Tensor, x: Tensor) -> Tensor:
    """x^a e^-x / Γ(a). For a large `a`, the large parts of its logarithm are cancelled beforehand."""
    excess = (x - a) / a
    ratio = torch.where(excess < -0.5, (x / a).log(), excess.log1p())
    large = a * (ratio - excess) + 0.5 * (a.log() - 1) - _stirling_rest(a)
    return torch.where(a > _STIRLING_FROM, large, a * x.log() - x - lgamma(a)).exp()


def _integral_away(a: Tensor, x: Tensor) -> Tensor:
    """Of exp(av - x(e^v - 1)), from 0 in the direction in which it falls.

    The trapezoidal rule converges quickly after v = exp(t - exp(-t)), scaled to the width of the fall. Unlike
    a continued fraction, it takes the same number of steps for any `a`.
    """
    spacing = 0.8 / x.itemsize
    t = torch.arange(round(7.6 / spacing), dtype=x.dtype, device=x.device) * spacing - 3.5
    nodes = (t - (-t).exp()).exp()
    width = 1 / ((x - a).abs() + x.sqrt())
    v = torch.where(x > a, width, -width).unsqueeze(-1) * nodes
    exponents = (a - x).unsqueeze(-1) * v - x.unsqueeze(-1) * (v.expm1() - v)
    return (exponents.exp() * (nodes * (1 + (-t).exp()))).sum(-1) * width * spacing


# Bessel's functions of the orders 0 and 1, and Airy's.
#
# Near zero each is a polynomial, once its logarithm and its pole are taken out. Farther out it is its leading
# asymptotic form times a polynomial in 1/x.


def _i_near(x: Any, order: int) -> Any:
    return mpmath.besseli(order, x) * mpmath.exp(-x) * ((x + 1) / x) ** order


def _i_far(reciprocal: Any, order: int) -> Any:
    return mpmath.besseli(order, 1 / reciprocal) * mpmath.exp(-1 / reciprocal) / mpmath.sqrt(reciprocal)


def _scaled_i(order: int, x: Tensor) -> Tensor:
    size = x.abs()
    near = _fitted(_i_near, size, 0, _I_FAR, order)
    far = _fitted(_i_far, 1 / size, 0, 1 / _I_FAR, order) * size.rsqrt()
    if order:
        near, far = near * x / (size + 1), torch.where(x < 0, -far, far)
    return torch.where(size <= _I_FAR, near, far)


def _i(order: int, x: Tensor) -> Tensor:
    return _scaled_i(order, x) * x.abs().exp()


def _regular(square: Any, order: int, modified: int) -> Any:
    x = mpmath.sqrt(square)
    return (mpmath.besseli if modified else mpmath.besselj)(order, x) / x**order


def _irregular_rest(square: Any, order: int, modified: int) -> Any:
    x = mpmath.sqrt(square)
    whole = (mpmath.besselk if modified else mpmath.bessely)(order, x) * x**order
    return (
        whole
        - _log_weight(order, modified) * mpmath.log(x) * _regular(square, order, modified) * square**order
    )


def _log_weight(order: int, modified: int) -> float:
    return 2 * order - 1 if modified else 2 / math.pi


def _regular_near(order: int, modified: bool, x: Tensor) -> Tensor:
    """I or J."""
    return _fitted(_regular, x * x, 0, (_K_FAR if modified else _WAVES_FAR) ** 2, order, modified) * x**order


def _irregular_near(order: int, modified: bool, x: Tensor) -> Tensor:
    """K or Y."""
    rest = _fitted(_irregular_rest, x * x, 0, (_K_FAR if modified else _WAVES_FAR) ** 2, order, modified)
    result = rest / x**order + _log_weight(order, modified) * x.log() * _regular_near(order, modified, x)
    return torch.where(x == 0, math.inf if modified else -math.inf, result)


def _k_far(reciprocal: Any, order: int) -> Any:
    return mpmath.besselk(order, 1 / reciprocal) * mpmath.exp(1 / reciprocal) / mpmath.sqrt(reciprocal)


def _k(order: int, x: Tensor, scaled: bool = False) -> Tensor:
    near, far = _irregular_near(order, True, x), _fitted(_k_far, 1 / x, 0, 1 / _K_FAR, order) * x.rsqrt()
    return torch.where(x <= _K_FAR, near * x.exp() if scaled else near, far if scaled else far * (-x).exp())


@functools.cache
def _envelope(reciprocal: Any, order: int) -> Any:
    """J + iY without its oscillation and its decay."""
    x = 1 / reciprocal
    return mpmath.mpc(mpmath.besselj(order, x), mpmath.bessely(order, x)) * mpmath.expj(-x) * mpmath.sqrt(x)


def _envelope_part(reciprocal: Any, order: int, quarter_turns: int) -> Any:
    return (_envelope(reciprocal, order) * (-1j) ** quarter_turns).real


def _waves(order: int, quarter_turns: int, x: Tensor) -> Tensor:
    """J far out, or Y, which is a quarter turn behind."""
    along, across = (
        _fitted(_envelope_part, 1 / x, 0, 1 / _WAVES_FAR, order, quarter_turns + k) for k in (0, 1)
    )
    return (along * x.cos() - across * x.sin()) * x.rsqrt()


def _j(order: int, x: Tensor) -> Tensor:
    far = _waves(order, 0, x.abs())
    far = torch.where(x < 0, -far, far) if order else far
    return torch.where(x.abs() <= _WAVES_FAR, _regular_near(order, False, x), far)


def _y(order: int, x: Tensor) -> Tensor:
    return torch.where(x <= _WAVES_FAR, _irregular_near(order, False, x), _waves(order, 1, x))


_BY_NAME: dict[str, Rule] = {
    "special_modified_bessel_i{}": _i,
    "special_i{}e": _scaled_i,
    "special_modified_bessel_k{}": _k,
    "special_scaled_modified_bessel_k{}": functools.partial(_k, scaled=True),
    "special_bessel_j{}": _j,
    "special_bessel_y{}": _y,
}
for _order, _short in enumerate((aten.i0, aten.special_i1)):
    _real_rule(_short.default)(functools.partial(_i, _order))
    for _name, _function in _BY_NAME.items():
        _real_rule(getattr(aten, _name.format(_order)).default)(functools.partial(_function, _order))


@_real_rule(aten.special_spherical_bessel_j0.default)
def spherical_j0(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x))


def _airy_distance(reciprocal: Any) -> Any:
    """The x whose phase, 2/3 x^1.5, has this reciprocal."""
    return mpmath.cbrt(1.5 / reciprocal) ** 2


def _airy_decay(reciprocal: Any) -> Any:
    x = _airy_distance(reciprocal)
    return mpmath.airyai(x) * mpmath.exp(1 / reciprocal) * x**0.25


def _airy_envelope(reciprocal: Any, quarter_turns: int) -> Any:
    x = _airy_distance(reciprocal)
    wave = mpmath.mpc(mpmath.airyai(-x), -mpmath.airybi(-x))
    return (wave * mpmath.expj(-1 / reciprocal) * (-1j) ** quarter_turns).real * x**0.25


@_real_rule(aten.special_airy_ai.default)
def airy_ai(x: Tensor) -> Tensor:
    root, limit = x.abs().sqrt(), 1.5 / _AIRY_FAR**1.5
    phase = x.abs() * root * (2 / 3)
    along, across = (_fitted(_airy_envelope, 1 / phase, 0, limit, k) for k in (0, 1))
    decay = _fitted(_airy_decay, 1 / phase, 0, limit) * (-phase).exp()
    far = torch.where(x < 0, along * phase.cos() - across * phase.sin(), decay) * root.rsqrt()
    near = _fitted(mpmath.airyai, x, -_AIRY_FAR, _AIRY_FAR)
    return torch.where((x.abs() <= _AIRY_FAR) | x.isinf(), torch.where(x.isinf(), math.nan, near), far)


# Chebyshev's polynomials in closed form, since their degree is data and a recurrence would have no bound.


def _of_positive(kind: str, x: Tensor, n: Tensor) -> Tensor:
    is_sine, offset, _ = _KINDS[kind]
    angle = torch.where(x < 1, x.acos(), x.acosh())
    whole, part = (n + offset) * angle, offset * angle
    inside = whole.sin() / part.sin() if is_sine else whole.cos() / part.cos()
    # The hyperbolic functions are divided by their growth, which could overflow before the quotient does.
    top, bottom = ((each * -2).expm1() + (0 if is_sine else 2) for each in (whole, part))
    outside = (n * angle).exp() * (top / bottom if offset else top / 2)
    return torch.where(x == 1, n / offset + 1 if is_sine else 1, torch.where(x < 1, inside, outside))


def _chebyshev(kind: str, is_shifted: bool, x: Tensor, degree: Tensor) -> Tensor:
    x, n = 2 * x - 1 if is_shifted else x, degree.trunc()
    mirrored = _of_positive(_KINDS[kind][2], x.abs(), n) * (1 - n % 2 * 2)
    result = torch.where(x < 0, mirrored, _of_positive(kind, x.abs(), n))
    return torch.where(n > 0, result, (n == 0).to(x.dtype))


for _kind in _KINDS:
    for _prefix in ("", "shifted_"):
        _operator = getattr(aten, f"special_{_prefix}chebyshev_polynomial_{_kind}")
        _real_rule(_operator.default, _operator.x_scalar, _operator.n_scalar)(
            functools.partial(_chebyshev, _kind, bool(_prefix))
        )


# The orthogonal polynomials that have no closed form, by their recurrences.

_HIGHEST_DEGREE = 2**15
_HIGHEST_HERMITE = {torch.float32: 128, torch.float64: 512}
"""Above it PyTorch gives NaN."""


def _recurrence(n: Tensor, a: Tensor, b: Tensor, fall: int, rise: int) -> Tensor:
    """See the routine `polynomial`."""
    n, a, b = torch.broadcast_tensors(torch.where(n.isfinite(), n.trunc(), -1), a, b)
    degrees = checked(n.clamp(min=0), n <= _HIGHEST_DEGREE, f"the degree is above {_HIGHEST_DEGREE}").int()
    inputs = [torch.stack([a, b], -1).view(n.numel(), 2), degrees.reshape(n.numel(), 1)]
    (values,) = routine("polynomial", inputs, [a.new_empty(n.numel(), 1)], fall, rise, _HIGHEST_DEGREE)
    return torch.where(n > 0, values.view(n.shape), (n == 0).to(a.dtype))


def _hermite(factor: int, x: Tensor, n: Tensor) -> Tensor:
    is_high = n.isfinite() & (n.trunc() > _HIGHEST_HERMITE[x.dtype])
    values = _recurrence(torch.where(is_high, 0, n), factor * x, torch.zeros_like(x), factor, 0)
    return torch.where(is_high, math.nan, values)


_RECURRENCES: dict[str, Rule] = {
    "hermite_polynomial_h": functools.partial(_hermite, 2),
    "hermite_polynomial_he": functools.partial(_hermite, 1),
    "laguerre_polynomial_l": lambda x, n: _recurrence(n, 1 - x, torch.full_like(x, 2), 1, 1),
    "legendre_polynomial_p": lambda x, n: _recurrence(n, x, 2 * x, 1, 1),
}
for _name, _function in _RECURRENCES.items():
    _operator = getattr(aten, f"special_{_name}")
    _real_rule(_operator.default, _operator.x_scalar, _operator.n_scalar)(_function)
