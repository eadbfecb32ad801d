"""The schedulers' weights against diffusers, with a small function in place of the UNet."""

import diffusers
import numpy as np
import pytest
import torch

from tests.helpers.diffusion import BETAS
from xpuc import XpucError
from xpuc.compiler.diffusion.schedulers import describe_schedulers
from xpuc.pipelines.diffusion.schedulers import SLOTS, plan_steps

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:diffusers")

Euler, Ancestral = diffusers.EulerDiscreteScheduler, diffusers.EulerAncestralDiscreteScheduler
Ddim, Dpm, Pndm = diffusers.DDIMScheduler, diffusers.DPMSolverMultistepScheduler, diffusers.PNDMScheduler
GUIDANCE, START = 3.0, np.linspace(-2, 2, 9, dtype=np.float32).reshape(1, 1, 3, 3)
V = {"prediction_type": "v_prediction"}
ZERO_SNR = {**V, "rescale_betas_zero_snr": True}
SPREADS = [{"use_karras_sigmas": True}, {"use_exponential_sigmas": True}]
SDE = {"algorithm_type": "sde-dpmsolver++"}
CONFIGS = {
    Euler: [
        *(V, ZERO_SNR, *SPREADS, {"prediction_type": "sample"}, {"final_sigmas_type": "sigma_min"}),
        {"use_karras_sigmas": True, "sigma_min": 0.1, "sigma_max": 10},
    ],
    Ancestral: [V],
    Ddim: [
        *(V, ZERO_SNR, {"prediction_type": "sample"}, {"set_alpha_to_one": False}, {"clip_sample": False}),
        {"clip_sample_range": 3},
        {"beta_schedule": "squaredcos_cap_v2", **V},
        {"trained_betas": np.linspace(1e-3, 2e-2, 100), "num_train_timesteps": 100},
    ],
    Dpm: [
        *(V, ZERO_SNR, *SPREADS, SDE, {"solver_order": 1}, {"solver_type": "heun"}),
        {**SDE, "solver_type": "heun"},
        {"final_sigmas_type": "sigma_min"},
        {"final_sigmas_type": "sigma_min", "euler_at_final": True},
        {"final_sigmas_type": "sigma_min", "lower_order_final": False},
    ],
    Pndm: [V, {"set_alpha_to_one": True}],
}


def predictions(latents, timestep):
    return [0.7 * latents + 0.2 * np.sin(latents * each + float(timestep) / 90) for each in (0.3, 0.5)]


def theirs(scheduler, count):
    scheduler.set_timesteps(count)
    latents = torch.from_numpy(START) * scheduler.init_noise_sigma
    torch.manual_seed(0)
    for timestep in scheduler.timesteps:
        negative, positive = predictions(scheduler.scale_model_input(latents, timestep).numpy(), timestep)
        guided = torch.from_numpy(negative + GUIDANCE * (positive - negative))
        latents = scheduler.step(guided, timestep, latents).prev_sample
    return latents.numpy()


def ours(settings, count):
    slots = np.stack([START, *[0 * START] * (SLOTS - 1)])
    torch.manual_seed(0)
    for step in plan_steps(settings, count, GUIDANCE):
        given, noise = step.as_inputs(), torch.randn(START.shape).numpy()
        terms = [*slots, *predictions(slots[0] * given["input_scale"], given["timestep"][0]), noise]
        terms.append(np.tensordot(given["clip_weights"], terms, 1).clip(-1, 1))
        slots = np.tensordot(given["weights"], terms, 1)
    return slots[0]


def assert_same(settings, scheduler, count):
    wanted = theirs(scheduler, count)
    np.testing.assert_allclose(ours(settings, count), wanted, atol=5e-4 * max(abs(wanted).max(), 1))


def make(kind, **config):
    return kind(**BETAS | ({"skip_prk_steps": True} if kind is Pndm else {}) | config)


@pytest.mark.parametrize(
    ("kind", "config"), [(kind, each) for kind, configs in CONFIGS.items() for each in ({}, *configs)]
)
@pytest.mark.sweep(every=3)
def test_a_scheduler_follows_its_config(kind, config):
    for spacing in ("linspace", "leading", "trailing"):
        scheduler = make(kind, timestep_spacing=spacing, steps_offset=1, **config)
        name, described, _ = describe_schedulers(scheduler)
        for count in (1, 2, 7, 20):
            assert_same(described[name], scheduler, count)


def test_another_scheduler_takes_the_settings_that_the_model_states():
    own = make(Pndm, steps_offset=1, set_alpha_to_one=False, **V)
    _, described, refused = describe_schedulers(own)
    assert not refused
    assert_same(described["euler"], Euler.from_config(own.config), 5)
    assert_same(described["ddim"], Ddim.from_config(own.config, clip_sample=False), 5)
    assert_same(described["dpm++-karras"], Dpm.from_config(own.config, use_karras_sigmas=True), 5)


@pytest.mark.parametrize(
    ("kind", "config", "cause"),
    [
        (Dpm, {"solver_order": 3}, "solver_order=3"),
        (Dpm, {"use_lu_lambdas": True}, "use_lu_lambdas=True"),
        (Dpm, {"lambda_min_clipped": -1.0}, "lambda_min_clipped=-1.0"),
        (Ddim, {"thresholding": True}, "thresholding=True"),
        (Euler, {"interpolation_type": "log_linear"}, "interpolation_type='log_linear'"),
        (Pndm, {"skip_prk_steps": False}, "skip_prk_steps=False"),
        (diffusers.UniPCMultistepScheduler, {}, "UniPCMultistepScheduler, which xpuc lacks"),
    ],
)
def test_what_is_not_followed_is_refused(kind, config, cause):
    name, described, refused = describe_schedulers(make(kind, **config))
    assert cause in refused[name]
    assert name not in described
    assert "euler-ancestral" in described


def test_other_noise_levels_are_refused():
    with pytest.raises(XpucError, match="noise levels of a kind"):
        describe_schedulers(diffusers.EDMEulerScheduler())


def test_steps_that_would_divide_by_zero_are_refused():
    scheduler = make(Ddim, rescale_betas_zero_snr=True, timestep_spacing="trailing")
    with pytest.raises(XpucError, match="cannot take 5 steps"):
        plan_steps(describe_schedulers(scheduler)[1]["ddim"], 5, GUIDANCE)
