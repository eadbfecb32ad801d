"""What an image generator's artifact holds besides its programs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from xpuc.format.pipelines import PipelineSettings
from xpuc.format.schema import Float, Int

ENCODE, STEP, NATIVE_STEP, DECODE, CHECK = "encode", "step", "native_step", "decode_image", "check"
"""The entry points. `NATIVE_STEP` is `STEP` at the size that the model was trained for, with tiles for it."""


def tokenizer_member(encoder: int) -> str:
    return f"tokenizer-{encoder + 1}.json"


@dataclass(frozen=True)
class Scheduler:
    """A scheduler of diffusers. The fields after the first two have the names that its config has."""

    method: Literal["euler", "euler-ancestral", "ddim", "dpm++", "pndm"]
    alphas_cumprod: tuple[Float, ...]
    """For each timestep of training, the signal's share of the variance."""
    prediction_type: Literal["epsilon", "v_prediction", "sample"] = "epsilon"
    timestep_spacing: Literal["linspace", "leading", "trailing"] = "linspace"
    steps_offset: Int = 0
    use_karras_sigmas: bool = False
    use_exponential_sigmas: bool = False
    sigma_min: Float | None = None
    sigma_max: Float | None = None
    final_sigmas_type: Literal["zero", "sigma_min"] = "zero"
    set_alpha_to_one: bool = False
    clip_sample: bool = False
    clip_sample_range: Float = 1.0
    algorithm_type: Literal["dpmsolver++", "sde-dpmsolver++"] = "dpmsolver++"
    solver_order: Literal[1, 2] = 2
    solver_type: Literal["midpoint", "heun"] = "midpoint"
    lower_order_final: bool = True
    euler_at_final: bool = False


@dataclass(frozen=True)
class Diffusion(PipelineSettings):
    """What it takes to draw, besides the entry points and a tokenizer for each text encoder."""

    member: ClassVar[str] = "diffusion.json"
    scheduler: str
    """The model's own: a key of `schedulers`, or else of `refused`."""
    schedulers: dict[str, Scheduler]
    refused: dict[str, str]
    """For each scheduler that cannot run with the model's settings, why."""
    pad_tokens: tuple[Int, ...]
    """Of each text encoder."""
    scale: Int
    """How many pixels a latent spans, each way."""
    guidance: Float
    """For a call that gives none."""
    zero_negative: bool = False
    """If set, guidance without a negative prompt steers away from zeros, and not from an empty prompt."""

    def problems(self) -> Iterator[str]:
        if self.scale <= 0:
            yield "a latent spans no pixel"
        if self.scheduler not in (*self.schedulers, *self.refused):
            yield f"the scheduler {self.scheduler!r} is not described"
        for name, each in self.schedulers.items():
            if not (each.alphas_cumprod and all(0 <= alpha <= 1 for alpha in each.alphas_cumprod)):
                yield f"the scheduler {name!r} has no valid noise levels"


@dataclass(frozen=True)
class SafetyCheck(PipelineSettings):
    """How an image is cut to size for `CHECK`: its shorter side is resized, and the middle is kept."""

    member: ClassVar[str] = "safety.json"
    shortest_edge: Int

    def problems(self) -> Iterator[str]:
        if not 0 < self.shortest_edge <= 2**14:
            yield f"the safety checker cannot take images of {self.shortest_edge} pixels"
