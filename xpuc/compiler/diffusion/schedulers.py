"""From a scheduler of diffusers to the settings that the runtime follows, or to a refusal."""

import inspect
import math
from dataclasses import fields
from typing import Any

from xpuc.format.pipelines import Scheduler
from xpuc.format.schema import ManifestError, decode
from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some

_CLASSES = {
    "euler": "EulerDiscreteScheduler",
    "euler-ancestral": "EulerAncestralDiscreteScheduler",
    "ddim": "DDIMScheduler",
    "dpm++": "DPMSolverMultistepScheduler",
    "pndm": "PNDMScheduler",
}
_CHOICES: dict[str, tuple[str, dict[str, Any]]] = {
    **{method: (method, {}) for method in _CLASSES},
    "dpm++-karras": ("dpm++", {"use_karras_sigmas": True, "use_exponential_sigmas": False}),
}
"""What `scheduler=` takes: a method, and the settings that it changes."""
_FOR_LATENTS = {"clip_sample": False, "skip_prk_steps": True}
"""Where the model's config is silent. The classes' own defaults are for models that denoise pixels."""

_FOLLOWED = {field.name for field in fields(Scheduler)}
_WITHOUT_EFFECT = {
    # They have gone into `alphas_cumprod`.
    *("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas"),
    "rescale_betas_zero_snr",
    # They count only together with a setting that is refused.
    *("dynamic_thresholding_ratio", "sample_max_value", "flow_shift", "time_shift_type"),
}


def describe_schedulers(own: Any) -> tuple[str, dict[str, Scheduler], dict[str, str]]:
    """The name of the model's own, those that can run with its settings, and why the others cannot."""
    import diffusers

    class_name = type(own).__name__
    own_name = next((name for name, each in _CLASSES.items() if each == class_name), class_name)
    defaults = own.config.get("_use_default_values", ())
    stated = {name: value for name, value in own.config.items() if name not in defaults}
    described, refused = {}, {}
    if own_name not in _CLASSES:
        refused[own_name] = f"the model's scheduler is {class_name}, which xpuc lacks"
    if not hasattr(own, "alphas_cumprod") or own.config.get("use_flow_sigmas"):
        raise XpucError(
            f"the model's {class_name} has noise levels of a kind that xpuc lacks",
            "use a model that was trained with a beta schedule, as Stable Diffusion 1, 2 and XL were",
        )
    for name, (method, changes) in _CHOICES.items():
        kind = getattr(diffusers, _CLASSES[method])
        config = {
            key: each for key, each in (_FOR_LATENTS | stated | changes).items() if key in _options(kind)
        }
        try:
            described[name] = _describe(method, own if name == own_name else kind.from_config(config))
        except (ValueError, NotImplementedError, ImportError) as error:
            refused[name] = f"the scheduler {name} cannot run with the model's settings: {error}"
    if not described:
        raise XpucError(refused[own_name], "change that in the scheduler's config")
    return own_name, described, refused


def _options(kind: type) -> dict[str, Any]:
    """With their defaults."""
    return {name: each.default for name, each in inspect.signature(kind).parameters.items()}


def _describe(method: str, scheduler: Any) -> Scheduler:
    """A setting that a later diffusers adds is refused unless it is at its default. Raises `ValueError`."""
    defaults = _options(type(scheduler))
    given = {name: scheduler.config[name] for name in defaults if name not in _WITHOUT_EFFECT}
    followed = {name: value for name, value in given.items() if name in _FOLLOWED and value is not None}
    lacking = [
        name
        for name, value in given.items()
        if name not in _FOLLOWED and not _is_neutral(name, value, defaults[name], scheduler)
    ]
    for name, value in followed.items():
        if name in ("sigma_min", "sigma_max", "clip_sample_range"):
            followed[name] = value = float(value)
        try:
            decode(Scheduler, {"method": method, "alphas_cumprod": [], name: value}, name)
        except ManifestError:
            lacking.append(name)
    if lacking:
        raise ValueError(f"xpuc lacks {list_some(f'{name}={given[name]!r}' for name in lacking)}")
    return Scheduler(method, tuple(scheduler.alphas_cumprod.tolist()), **followed)  # type: ignore[arg-type]


def _is_neutral(name: str, value: Any, default: Any, scheduler: Any) -> bool:
    if name == "skip_prk_steps":
        return bool(value)
    if name == "variance_type":
        return value not in ("learned", "learned_range")
    if name == "lambda_min_clipped":
        return bool(value == -math.inf or value <= scheduler.lambda_t.min())
    return bool(value == default or not (value or default))
