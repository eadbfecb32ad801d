"""Euler, DDIM, DPM++ and PNDM as coefficients for one kernel.

Each of their steps is a weighted sum of a few tensors, the *terms*: the latents, what the scheduler
remembers, the UNet's two predictions, fresh noise, and one clipped sum of those. So the algorithms run here
on unit vectors in place of tensors, which leaves the weights, and the device takes the sums.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.pipelines import Scheduler
from xpuc.support.errors import XpucError

SLOTS = 4
"""The tensors that last from step to step: the latents, and three for the scheduler to remember."""
TERMS = SLOTS + 4
_LATENTS, *_REMEMBERED, _NEGATIVE, _POSITIVE, _NOISE, _CLIPPED = np.eye(TERMS)

_KARRAS_RHO = 7
_FEW_STEPS = 15
"""With fewer, DPM++ is unstable unless its last step is of the first order."""
_ADAMS_BASHFORTH = {2: (3, -1), 3: (23, -16, 5), 4: (55, -59, 37, -9)}


@dataclass(frozen=True)
class Step:
    """One run of the UNet, and the weights of the terms in what follows it."""

    timestep: float
    slots: Sequence[Array]
    """The new value of the first slots. The rest become zeros."""
    input_scale: float = 1.0
    """Of the latents, on their way into the UNet."""
    unclipped: Array | None = None
    """The sum that gives the last term when it is clipped to [-1, 1]."""

    @property
    def draws_noise(self) -> bool:
        return any(slot @ _NOISE for slot in self.slots)

    def as_inputs(self) -> dict[str, Array]:
        weights = np.zeros((SLOTS, TERMS))
        weights[: len(self.slots)] = self.slots
        unclipped = np.zeros(TERMS) if self.unclipped is None else self.unclipped
        values = {"timestep": [self.timestep], "input_scale": [self.input_scale], "weights": weights}
        inputs = {name: np.array(each, np.float32) for name, each in values.items()}
        return inputs | {"clip_weights": unclipped[:-1].astype(np.float32)}


def plan_steps(scheduler: Scheduler, count: int, guidance: float) -> list[Step]:
    """From latents of unit variance to those of an image. A `guidance` of 1 or less turns it off."""
    prediction = _NEGATIVE + max(guidance, 1) * (_POSITIVE - _NEGATIVE)
    if count <= len(scheduler.alphas_cumprod) - max(scheduler.steps_offset, 0):
        with np.errstate(all="ignore"):
            steps = list(_METHODS[scheduler.method](scheduler, count, prediction))
            if all(np.isfinite(each).all() for step in steps for each in step.as_inputs().values()):
                return steps
    raise XpucError(
        f"the scheduler {scheduler.method} cannot take {count} steps with this model's noise levels "
        f"and a guidance of {guidance:g}",
        "ask for fewer steps or less guidance, or choose another scheduler",
    )


def _euler(scheduler: Scheduler, count: int, prediction: Array) -> Iterator[Step]:
    """Its latents are the image plus sigma times the noise."""
    timesteps = _timesteps(scheduler, count)
    sigmas = _sigmas_at(scheduler, timesteps)
    if (spread := _spread_sigmas(scheduler, sigmas, count)) is not None:
        sigmas, timesteps = spread, _timesteps_at(scheduler, spread)
    start = np.hypot(sigmas.max(), 1) if scheduler.timestep_spacing == "leading" else sigmas.max()
    latents = start * _LATENTS
    for timestep, (sigma, following) in zip(timesteps, _to_the_end(scheduler, sigmas), strict=True):
        scaled = latents * _signal(sigma)
        _, noise = _image_and_noise(scheduler, scaled, prediction, _signal(sigma) ** 2)
        kept = following**2 / sigma if scheduler.method == "euler-ancestral" else following
        fresh = np.sqrt(max(following**2 - kept**2, 0)) * _NOISE
        yield Step(timestep, [latents + (kept - sigma) * noise + fresh], scaled @ _LATENTS)
        latents = _LATENTS


def _ddim(scheduler: Scheduler, count: int, prediction: Array) -> Iterator[Step]:
    stride, limit = len(scheduler.alphas_cumprod) // count, scheduler.clip_sample_range
    for timestep in _timesteps(scheduler, count).round():
        image, noise = _image_and_noise(scheduler, _LATENTS, prediction, _alpha(scheduler, timestep))
        unclipped = None
        if scheduler.clip_sample:
            unclipped, image = image / limit, limit * _CLIPPED
        latents = _noised(image, noise, _alpha(scheduler, timestep - stride))
        yield Step(timestep, [latents], unclipped=unclipped)


def _pndm(scheduler: Scheduler, count: int, prediction: Array) -> Iterator[Step]:
    """DDIM's step along a blend of the last four predictions. The first is taken twice, by Heun's method."""
    timesteps, stride = _timesteps(scheduler, count).round(), len(scheduler.alphas_cumprod) // count

    def advance(latents: Array, blend: Array, start: float) -> Array:
        parts = _image_and_noise(scheduler, latents, blend, _alpha(scheduler, start))
        return _noised(*parts, _alpha(scheduler, start - stride))

    yield Step(timesteps[0], [advance(_LATENTS, prediction, timesteps[0]), prediction, _LATENTS])
    first, start, _ = _REMEMBERED
    for timestep in timesteps[1:2]:
        yield Step(timestep, [advance(start, (prediction + first) / 2, timestep + stride), first])
    for taken, timestep in enumerate(timesteps[1:], 1):
        known = [prediction, *_REMEMBERED[:taken]]
        blend = np.average(known, 0, _ADAMS_BASHFORTH[len(known)])
        yield Step(timestep, [advance(_LATENTS, blend, timestep), *known[: SLOTS - 1]])


def _dpm(scheduler: Scheduler, count: int, prediction: Array) -> Iterator[Step]:
    """DPM-Solver++ of Lu et al., 2022. It remembers the last estimate of the image, to extrapolate it."""
    is_trailing = scheduler.timestep_spacing == "trailing"
    timesteps = _timesteps(scheduler, count + (not is_trailing))[:count].round()
    sigmas = _sigmas_at(scheduler, timesteps)
    if (spread := _spread_sigmas(scheduler, _all_sigmas(scheduler), count)) is not None:
        sigmas, timesteps = spread, _timesteps_at(scheduler, spread)
        timesteps = timesteps.round() if scheduler.use_karras_sigmas else np.floor(timesteps)
    ends_in_first_order = (
        scheduler.euler_at_final
        or scheduler.final_sigmas_type == "zero"
        or (scheduler.lower_order_final and count < _FEW_STEPS)
    )
    power = 2 if scheduler.algorithm_type == "sde-dpmsolver++" else 1
    for index, (sigma, following) in enumerate(_to_the_end(scheduler, sigmas)):
        image, _ = _image_and_noise(scheduler, _LATENTS, prediction, _signal(sigma) ** 2)
        decay = (following / sigma) ** power
        latents = decay * _LATENTS / _signal(sigma) + (1 - decay) * image
        if scheduler.solver_order == 2 and index > 0 and not (index == count - 1 and ends_in_first_order):
            stride = np.log(sigma / following)
            change = (image - _REMEMBERED[0]) * stride / np.log(sigmas[index - 1] / sigma)
            is_midpoint = scheduler.solver_type == "midpoint"
            latents += change * ((1 - decay) / 2 if is_midpoint else 1 - (1 - decay) / (power * stride))
        if power == 2:
            latents += following * np.sqrt(max(1 - decay, 0)) * _NOISE
        yield Step(timesteps[index], [_signal(following) * latents, image])


_METHODS: dict[str, Callable[[Scheduler, int, Array], Iterator[Step]]] = {
    "euler": _euler,
    "euler-ancestral": _euler,
    "ddim": _ddim,
    "pndm": _pndm,
    "dpm++": _dpm,
}


def _image_and_noise(
    scheduler: Scheduler, latents: Array, prediction: Array, alpha: float
) -> tuple[Array, Array]:
    """The two that `_noised` would make `latents` from, if the UNet is right."""
    signal, spread = np.sqrt(alpha), np.sqrt(1 - alpha)
    if scheduler.prediction_type == "epsilon":
        return (latents - spread * prediction) / signal, prediction
    if scheduler.prediction_type == "sample":
        return prediction, (latents - signal * prediction) / spread
    return signal * latents - spread * prediction, signal * prediction + spread * latents


def _noised(image: Array, noise: Array, alpha: float) -> Array:
    latents: Array = np.sqrt(alpha) * image + np.sqrt(1 - alpha) * noise
    return latents


# Timesteps and noise levels. A sigma is the noise's size over the signal's.


def _timesteps(scheduler: Scheduler, count: int) -> Array:
    """From the noisiest."""
    total = len(scheduler.alphas_cumprod)
    if scheduler.timestep_spacing == "linspace":
        return np.linspace(0, total - 1, count)[::-1]
    if scheduler.timestep_spacing == "leading":
        return np.arange(count, dtype=float)[::-1] * (total // count) + scheduler.steps_offset
    # Rounding can give `arange` one element too many.
    return np.arange(total, 0, -total / count)[:count].round() - 1


def _alpha(scheduler: Scheduler, timestep: float) -> float:
    alphas = scheduler.alphas_cumprod
    if timestep < 0 and scheduler.set_alpha_to_one:
        return 1.0
    return alphas[min(max(int(timestep), 0), len(alphas) - 1)]


def _signal(sigma: float) -> float:
    return float(1 / np.hypot(sigma, 1))


def _all_sigmas(scheduler: Scheduler) -> Array:
    alphas = np.array(scheduler.alphas_cumprod, np.float32)
    return np.array(np.sqrt((1 - alphas) / alphas), float)


def _sigmas_at(scheduler: Scheduler, timesteps: Array) -> Array:
    return np.interp(timesteps, np.arange(len(scheduler.alphas_cumprod)), _all_sigmas(scheduler))


def _timesteps_at(scheduler: Scheduler, sigmas: Array) -> Array:
    """The table is in float32 as in diffusers, since DPM++ cuts a timestep of 998.9999 to 998."""
    table = np.log(_all_sigmas(scheduler).astype(np.float32))
    return np.interp(np.log(sigmas), table, np.arange(len(table)))


def _spread_sigmas(scheduler: Scheduler, sigmas: Array, count: int) -> Array | None:
    """Others over the same range, if the scheduler spaces its steps by sigma and not by timestep."""
    highest, lowest = np.array([scheduler.sigma_max or sigmas.max(), scheduler.sigma_min or sigmas.min()])
    if scheduler.use_karras_sigmas:
        return np.linspace(highest ** (1 / _KARRAS_RHO), lowest ** (1 / _KARRAS_RHO), count) ** _KARRAS_RHO
    if scheduler.use_exponential_sigmas:
        return np.exp(np.linspace(np.log(highest), np.log(lowest), count))
    return None


def _to_the_end(scheduler: Scheduler, sigmas: Array) -> Iterator[tuple[float, float]]:
    """Each step's sigma, and the one that it leaves."""
    last = 0 if scheduler.final_sigmas_type == "zero" else _all_sigmas(scheduler)[0]
    return pairwise(np.append(sigmas, last))
