"""Random numbers, each made from the 64 bits that the generator gives its element."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from xpuc.compiler.frontend.decompositions.rules import (
    HALVES,
    Rule,
    Unsupported,
    aten,
    pure_overloads,
    rule,
    widen,
)
from xpuc.compiler.frontend.primitives import checked, random_bits

Shape = Sequence[int]


def _drawing(*packets: Any) -> Callable[[Rule], Rule]:
    """Registers a rule for the overloads that return a new tensor, and spares it what only places one."""

    def register(function: Rule) -> Rule:
        def apply(*args: Any, **kwargs: Any) -> Any:
            if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
                raise Unsupported("it takes a generator; leave that out, and pass seed= to load_compiled")
            placing = ("generator", "layout", "device", "pin_memory", "memory_format")
            return function(*args, **{name: kwargs[name] for name in kwargs if name not in placing})

        for packet in packets:
            is_packet = isinstance(packet, torch._ops.OpOverloadPacket)
            rule(*pure_overloads(packet) if is_packet else [packet])(apply)
        return function

    return register


def _bits(shape: Shape) -> Tensor:
    return random_bits(torch.arange(math.prod(shape))).reshape(shape)


def _low(bits: Tensor, count: int) -> Tensor:
    return bits.bitwise_and(2**count - 1)


def _digits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _fraction(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """In [0, 1), and in the wide type, with no more digits than `dtype` holds: rounding could give 1."""
    digits = _digits(dtype)
    whole = _low(bits, digits) if dtype == torch.float64 else _low(bits, digits).int()
    return whole.to(_wide(dtype)) * 2.0**-digits


def _exponential(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Positive and finite. Small values keep all their digits, since a choice among many rests on those."""
    fraction = (_low(bits, 62) | 1).to(dtype) * 2.0**-62
    return -torch.log1p(-fraction.clamp(max=1 - 2.0 ** -_digits(dtype)))


def _gaussian(shape: Shape, dtype: torch.dtype) -> Tensor:
    """By the method of Box and Muller, in the wide type."""
    dtype, bits = _wide(dtype), _bits(shape)
    turn = _fraction(_bits(shape) if dtype == torch.float64 else bits >> 32, dtype)
    return (torch.log(1 - _fraction(bits, dtype)) * -2).sqrt() * torch.cos(turn * math.tau)


def _integers(shape: Shape, low: Any, high: Any, dtype: torch.dtype) -> Tensor:
    """From `low` up to, and without, `high`."""
    bits, span = _bits(shape), high - low
    if isinstance(span, Tensor):
        bits, span = checked(bits, span > 0, "its range is empty"), span.long().clamp(min=1)
    elif span <= 0:
        raise Unsupported("its range is empty")
    elif isinstance(span, int) and span >= 2**63:
        # The range holds half of all int64 or more, so flipping the sign bit brings any other into it.
        return torch.where((bits >= low) & (bits <= high - 1), bits, bits ^ -(2**63)).to(dtype)
    return torch.add(_low(bits, 63) % span, low).to(dtype)


def _happens(shape: Shape, probability: float) -> Tensor:
    if not 0 <= probability <= 1:
        raise Unsupported(f"{probability} is not a probability")
    return _low(_bits(shape), 53).lt(round(probability * 2**53))


@_drawing(aten.rand)
def rand(shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    return _fraction(_bits(shape), dtype).to(dtype)


@_drawing(aten.rand_like)
def rand_like(x: Tensor, dtype: torch.dtype | None = None) -> Any:
    return rand(x.shape, dtype or x.dtype)


@_drawing(aten.uniform)
def uniform(x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    value = (_fraction(_bits(x.shape), x.dtype) * (high - low) + low).to(x.dtype)
    return torch.where(value == high, low, value)


@_drawing(aten.randn)
def randn(shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    return _gaussian(shape, dtype).to(dtype)


@_drawing(aten.randn_like)
def randn_like(x: Tensor, dtype: torch.dtype | None = None) -> Any:
    return randn(x.shape, dtype or x.dtype)


@_drawing(aten.normal_functional)
def normal_like(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Any:
    return normal(mean, std, x.shape, x.dtype)


@_drawing(aten.normal)
def normal(mean: Any, std: Any = 1.0, shape: Shape | None = None, dtype: torch.dtype | None = None) -> Any:
    if shape is None:
        tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
        shape, dtype = torch.broadcast_shapes(*(each.shape for each in tensors)), tensors[0].dtype
    if isinstance(std, Tensor):
        std = checked(std, std >= 0, "a standard deviation is negative or NaN")
    elif std < 0:
        raise Unsupported("its standard deviation is negative")
    dtype = dtype or torch.get_default_dtype()
    return (_gaussian(shape, dtype) * std + mean).to(dtype)


@_drawing(aten.log_normal)
def log_normal(x: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    return torch.exp(_gaussian(x.shape, x.dtype) * std + mean).to(x.dtype)


@_drawing(aten.exponential)
def exponential(x: Tensor, rate: float = 1.0) -> Tensor:
    value = _exponential(_bits(x.shape), _wide(x.dtype)) / rate
    # Gumbel noise is its logarithm, so it must not round to zero.
    return (value.clamp(min=2.0**-24) if x.dtype == torch.float16 and rate < math.inf else value).to(x.dtype)


@_drawing(aten.geometric)
def geometric(x: Tensor, p: float) -> Tensor:
    waited = _exponential(_bits(x.shape), _wide(x.dtype)) / -math.log1p(-p)
    return (waited.floor() + 1).to(x.dtype)


@_drawing(aten.cauchy)
def cauchy(x: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    angle = (_fraction(_bits(x.shape), _wide(x.dtype)) - 0.5) * math.pi
    value = torch.tan(angle) * sigma + median
    if x.dtype in HALVES:
        value = value.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
    return value.to(x.dtype)


@_drawing(aten.randint)
def randint(*arguments: Any, dtype: torch.dtype | None = None) -> Tensor:
    low, high = (0, *arguments[:-1])[-2:]
    return _integers(arguments[-1], low, high, dtype or torch.int64)


@_drawing(aten.randint_like)
def randint_like(x: Tensor, *bounds: Any, dtype: torch.dtype | None = None) -> Tensor:
    low, high = (0, *bounds)[-2:]
    return _integers(x.shape, low, high, dtype or x.dtype)


@_drawing(aten.random)
def whole_numbers(x: Tensor, *bounds: Any) -> Tensor:
    """With no upper bound, up to the last integer that the dtype can count to."""
    low, high = (0, *(bounds or [None]))[-2:]
    if high is None and x.is_floating_point():
        high = 2 ** _digits(x.dtype) + 1
    elif high is None:
        high = 2 if x.dtype == torch.bool else torch.iinfo(x.dtype).max + 1
    return _integers(x.shape, low, high, x.dtype)


@_drawing(aten.bernoulli.p)
def bernoulli(x: Tensor, p: float = 0.5) -> Tensor:
    return _happens(x.shape, p).to(x.dtype)


@_drawing(aten.bernoulli.default, aten.bernoulli.Tensor)
def bernoulli_of_each(x: Tensor, p: Tensor | None = None) -> Tensor:
    p = widen(x if p is None else p)
    p = checked(p, (p >= 0) & (p <= 1), "a probability is not between 0 and 1")
    return (_fraction(_bits(x.shape), _wide(p.dtype)) < p).to(x.dtype)


@rule(aten.native_dropout.default)
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _happens(x.shape, 1 - p)
    return (widen(x) * kept * (1 / (1 - p) if p < 1 else 0)).to(x.dtype), kept


@_drawing(aten.rrelu_with_noise_functional)
def leaky_at_random(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any
) -> tuple[Tensor, Tensor]:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2), noise.clone()
    slopes = torch.where(x <= 0, uniform(x, lower, upper), 1)
    return x * slopes, slopes


# Rejection sampling. Each element makes a fixed number of tries at once, and takes the first good one.

_GAMMA_TRIES = 8
"""Each is accepted 19 times in 20 or more."""
_POISSON_TRIES = 20
"""Each is accepted about 3 times in 4 or more."""
_SMALL_RATE, _MOST_EVENTS = 10, 48
"""A rate below the first gives more than the second less often than once in 10**17 draws."""


def _open_fraction(shape: Shape, dtype: torch.dtype) -> Tensor:
    """Neither 0 nor 1."""
    return _fraction(_bits(shape) | 1, dtype)


def _first_accepted(tries: Tensor, accepted: Tensor) -> Tensor:
    return tries.gather(-1, accepted.int().argmax(-1, keepdim=True)).squeeze(-1)


def _log_gamma_variate(concentration: Tensor) -> Tensor:
    """By the method of Marsaglia and Tsang. The logarithm does not underflow for a small concentration."""
    alpha, shape = widen(concentration), [*concentration.shape, _GAMMA_TRIES]
    d = torch.where(alpha < 1, alpha + 1, alpha)[..., None] - 1 / 3
    z = _gaussian(shape, d.dtype)
    step = z * (9 * d).rsqrt()
    log_cube = 3 * step.log1p()
    accepted = _open_fraction(shape, d.dtype).log() < z * z / 2 + d * (log_cube - log_cube.expm1())
    boost = torch.where(alpha < 1, _open_fraction(alpha.shape, d.dtype).log() / alpha, 0)
    return _first_accepted(d.log() + log_cube, accepted) + boost


@_drawing(aten._standard_gamma)
def gamma(concentration: Tensor) -> Tensor:
    dtype = concentration.dtype
    return _log_gamma_variate(concentration).exp().clamp(min=torch.finfo(dtype).tiny).to(dtype)


@_drawing(aten._sample_dirichlet)
def dirichlet(concentration: Tensor) -> Tensor:
    limits = torch.finfo(concentration.dtype)
    shares = _log_gamma_variate(concentration).softmax(-1)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2).to(concentration.dtype)


@_drawing(aten.poisson)
def poisson(rates: Tensor) -> Tensor:
    rate = widen(checked(rates, rates >= 0, "a rate is negative or NaN"))[..., None]
    counts = torch.arange(_MOST_EVENTS, dtype=rate.dtype)
    # The count with the largest sum of its log-probability and of Gumbel noise has that probability.
    noise = -_exponential(_bits([*rates.shape, _MOST_EVENTS]), rate.dtype).log()
    few = (counts.xlogy(rate) - (counts + 1).lgamma() + noise).argmax(-1)
    return torch.where(rates < _SMALL_RATE, few, _many_events(rate.clamp(min=_SMALL_RATE))).to(rates.dtype)


def _many_events(rate: Tensor) -> Tensor:
    """By Hörmann's transformed rejection. The last axis has one element."""
    shape = [*rate.shape[:-1], _POISSON_TRIES]
    u, v = _open_fraction(shape, rate.dtype) - 0.5, _open_fraction(shape, rate.dtype)
    b = 0.931 + 2.53 * rate.sqrt()
    a, margin = 0.02483 * b - 0.059, 0.5 - u.abs()
    count = ((2 * a / margin + b) * u + 0.43 + rate).floor()
    hat = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b)
    # By Stirling's series, since `count * log(rate)` and `lgamma(count + 1)` would cancel.
    n, excess = count + 1, count + 1 - rate
    log_mass = excess - count * (excess / rate).log1p() - (math.tau * n).log() / 2 - 1 / (12 * n)
    return _first_accepted(count.clamp(min=0), (count >= 0) & (hat.log() <= log_mass))


@_drawing(aten.randperm)
def permutation(length: int, dtype: torch.dtype | None = None) -> Tensor:
    return _bits([length]).argsort().to(dtype or torch.int64)


@_drawing(aten.multinomial)
def choose(weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    weights = widen(weights)
    valid = (weights >= 0) & (weights < math.inf) & (weights > 0).any(-1, keepdim=True)
    weights = checked(weights, valid, "the probabilities are negative, infinite, NaN or all zero")
    if count > 1 and replacement:
        return _choose_by_running_sum(weights, count)
    # Each category arrives after a random time, sooner the greater its weight, and the first are chosen.
    earliness = weights.log() - _exponential(_bits(weights.shape), weights.dtype).log()
    return earliness.argmax(-1, keepdim=True) if count == 1 else earliness.topk(count).indices


def _choose_by_running_sum(weights: Tensor, count: int) -> Tensor:
    # Sums of integers are exact in any order, so they never fall, and a weight of zero is never chosen.
    shares = (weights / weights.amax(-1, keepdim=True) * 2**31).long()
    ends = shares.cumsum(-1)
    points = _low(_bits([*weights.shape[:-1], count]), 63) % ends[..., -1:].clamp(min=1)
    return torch.searchsorted(ends, points, right=True)
