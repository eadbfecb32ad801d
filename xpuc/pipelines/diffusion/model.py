"""Loading an image generator, and its loop: encode the prompts, denoise, decode."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import Array
from xpuc.format.pipelines import Diffusion, SafetyCheck, Scheduler
from xpuc.format.tensors import to_array
from xpuc.format.weights import Checkpoint, checked_seed
from xpuc.pipelines.base import WIDER_PRECISION, InferenceError, Pipeline, inferring
from xpuc.pipelines.checks import check_count, is_whole
from xpuc.pipelines.diffusion.names import CHECK, DECODE, ENCODE, NATIVE_STEP, STEP, tokenizer_member
from xpuc.pipelines.diffusion.schedulers import SLOTS, Step, plan_steps
from xpuc.pipelines.load import load_compiled, open_artifact
from xpuc.pipelines.tokenizer import Tokenizer
from xpuc.runtime.model import CompiledModel
from xpuc.support.errors import XpucError
from xpuc.support.files import PathLike
from xpuc.support.progress import showing, stage

STEPS = 50
"""For a call that gives none, as in diffusers."""
_PIXEL_MULTIPLE = 8
_MOST_CHARACTERS = 20_000
"""A longer prompt is refused before it is tokenized."""


class FlaggedImageError(XpucError):
    """The model's own safety checker has flagged the image."""


def load_image_generator(
    path: PathLike | Artifact,
    device: str | None = None,
    target: str | None = None,
    weights: Checkpoint | None = None,
    *,
    adapter: PathLike | None = None,
    threads: int | None = None,
) -> "ImageGenerator":
    """Load a compiled Stable Diffusion model onto a device. The arguments are those of `load_compiled`."""
    artifact, name = open_artifact(path, Diffusion)
    settings, safety = Diffusion.of(artifact.modules), SafetyCheck.of(artifact.modules)
    members = [tokenizer_member(each) for each in range(len(settings.pad_tokens) if settings else 0)]
    entries = {ENCODE, STEP, NATIVE_STEP, DECODE, *[CHECK] * bool(safety)}
    if not (
        settings and entries == set(artifact.manifest.signatures) and set(members) <= set(artifact.modules)
    ):
        raise XpucError(
            f"{name} is not an image generator",
            "compile a Stable Diffusion folder without example inputs: `xpuc compile hf:NAME`",
        )
    tokenizers = [Tokenizer(artifact.modules[each]) for each in members]
    model = load_compiled(artifact, device, target, weights, adapter=adapter, threads=threads)
    return ImageGenerator(model, tokenizers, settings, safety)


class ImageGenerator(Pipeline):
    """A diffusion model on a device. `load_image_generator` makes one.

    Threads may share it. Each image has latents of its own, and their steps take turns.
    """

    def __init__(
        self,
        model: CompiledModel,
        tokenizers: Sequence[Tokenizer],
        settings: Diffusion,
        safety: SafetyCheck | None,
    ) -> None:
        super().__init__(model)
        self._tokenizers, self._settings, self._safety = tokenizers, settings, safety
        _, self._channels, *self._native = self._shape_of(NATIVE_STEP, 0)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width that the model was trained for, which are the default and the quickest."""
        height, width = self._native
        return height * self._settings.scale, width * self._settings.scale

    @property
    def sides(self) -> range:
        """The heights and widths that it can draw."""
        symbol, scale = self._model.entries[STEP].symbols[0], self._settings.scale
        multiple = math.lcm(scale, _PIXEL_MULTIPLE)
        lowest, highest = symbol.lower * scale, (symbol.upper or 0) * scale
        return range(lowest + -lowest % multiple, highest + 1, multiple)

    @property
    def schedulers(self) -> list[str]:
        """The names that `generate` takes as its `scheduler`."""
        return list(self._settings.schedulers)

    def generate(
        self,
        prompt: str,
        negative_prompt: str | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        height: int | None = None,
        width: int | None = None,
        seed: int | None = None,
        latents: Any = None,
        *,
        scheduler: str | None = None,
        on_step: Callable[[int, int], object] | None = None,
    ) -> Array:
        """Draw an image, as `uint8[height, width, 3]` in RGB.

        Args:
            prompt: What to draw.
            negative_prompt: What guidance steers away from.
            steps: Of denoising. The default is 50.
            guidance: How strongly the prompt counts. 1 or less turns guidance off. The default is 7.5, or 5
                for XL.
            height: In pixels, a multiple of 8. The default is the model's own, and so is that of `width`.
            seed: Makes the noise, and so the image, repeatable.
            latents: The noise to start from, with unit variance: `[1, channels, height / 8, width / 8]`.
            scheduler: One of `schedulers`, instead of the model's own.
            on_step: Called after each run of the UNet, with how many are done and how many there are in all.
                An exception from it stops the work.
        """
        if steps is not None:
            check_count("the number of steps", steps)
        plan = plan_steps(self._scheduler(scheduler), int(steps or STEPS), self._guidance(guidance))
        negative = "" if negative_prompt is None else negative_prompt
        tokens = np.stack([self._tokens(negative, "negative prompt"), self._tokens(prompt, "prompt")], 1)
        has_negative = negative_prompt is not None or not self._settings.zero_negative
        random = np.random.default_rng(None if seed is None else checked_seed(seed))
        slots = self._first_slots(latents, height, width, random)
        with showing():
            stage("encode the prompt")
            with inferring():
                conditions = self._model.entry(ENCODE, on_device=True)(tokens, np.array([has_negative, True]))
            denoised = self._denoise(slots, conditions, plan, random, on_step)
            stage("decode the image")
            return self._decode(denoised)

    def _denoise(
        self,
        slots: Any,
        conditions: dict[str, Any],
        plan: Sequence[Step],
        random: np.random.Generator,
        on_step: Callable[[int, int], object] | None,
    ) -> Any:
        _, *shape = slots.shape
        run = self._model.entry(NATIVE_STEP if shape[1:] == self._native else STEP, on_device=True)
        silence = np.zeros(shape, np.float32)
        for done, step in enumerate(plan, 1):
            stage(f"denoise, step {done} of {len(plan)}")
            noise = random.standard_normal(shape, np.float32) if step.draws_noise else silence
            with inferring():
                slots = run(slots=slots, noise=noise, **step.as_inputs(), **conditions)
            if on_step is not None:
                on_step(done, len(plan))
        return slots

    def _decode(self, slots: Any) -> Array:
        with inferring():
            image, is_finite = self._model.entry(DECODE)(slots)
        if not is_finite:
            raise InferenceError(
                "the image's values are not finite", f"use less guidance, or {WIDER_PRECISION}"
            )
        if self._safety is not None:
            sides, edge = image.shape[:2], self._safety.shortest_edge
            filters = (
                _bicubic_filter(side, edge * side // min(sides), self._shape_of(CHECK, place)[0])
                for place, side in enumerate(sides, 1)
            )
            with inferring():
                is_flagged = self._model.entry(CHECK)(image, *filters)
            if is_flagged:
                raise FlaggedImageError(
                    "the model's safety checker has flagged the image", "try another prompt or seed"
                )
        return np.asarray(image)

    def _shape_of(self, entry: str, place: int) -> list[Any]:
        return list(self._model.entries[entry].inputs[place].shape)

    def _scheduler(self, asked: str | None) -> Scheduler:
        name = self._settings.scheduler if asked is None else str(asked)
        if name not in self._settings.schedulers:
            raise XpucError(
                self._settings.refused.get(name, f"the scheduler {name!r} is unknown"),
                f"choose one of {', '.join(self.schedulers)}, with scheduler= or --scheduler",
            )
        return self._settings.schedulers[name]

    def _guidance(self, asked: object) -> float:
        if asked is None:
            return self._settings.guidance
        if not (isinstance(asked, numbers.Real) and 0 <= float(asked) < math.inf):
            raise XpucError(f"the guidance cannot be {asked!r}", "give a number, 0 or more")
        return float(asked)

    def _tokens(self, text: object, name: str) -> Array:
        """A padded row for each text encoder."""
        if not isinstance(text, str):
            raise XpucError(f"the {name} is a {type(text).__name__}", "give one text")
        length = self._shape_of(ENCODE, 0)[-1]
        limit = f"the text encoder takes {length} tokens, with those that start and end a text"
        if len(text) > _MOST_CHARACTERS:
            raise XpucError(f"the {name} has {len(text):,} characters, and {limit}", "shorten it")
        rows = []
        for tokenizer, pad in zip(self._tokenizers, self._settings.pad_tokens, strict=True):
            tokens = tokenizer.encode(text, add_special_tokens=True)
            if len(tokens) > length:
                raise XpucError(f"the {name} has {len(tokens)} tokens, and {limit}", "shorten it")
            rows.append(tokens + [pad] * (length - len(tokens)))
        return np.array(rows, np.int64)

    def _first_slots(
        self, latents: Any, height: int | None, width: int | None, random: np.random.Generator
    ) -> Array:
        """Without a height or width, given latents decide it."""
        scale, sides = self._settings.scale, self.sides
        given = None if latents is None else to_array(latents, "latents")
        defaults = self._native if given is None or given.ndim < 2 else given.shape[-2:]
        size = tuple(defaults[n] * scale if side is None else side for n, side in enumerate((height, width)))
        shape = [self._channels]
        for name, side in zip(("height", "width"), size, strict=True):
            if not (is_whole(side) and (int(side) in sides or size == self.size)):
                raise XpucError(
                    f"the {name} cannot be {side!r}",
                    f"give a multiple of {sides.step} from {sides[0]} to {sides[-1]}",
                )
            shape.append(int(side) // scale)
        if given is not None and list(given.shape) not in (shape, [1, *shape]):
            raise XpucError(f"the latents have the shape {list(given.shape)}", f"give {[1, *shape]}")
        if given is not None and not ("float" in given.dtype.name and np.isfinite(given).all()):
            raise XpucError("the latents are not finite floating-point numbers", "give normal noise")
        slots = np.zeros((SLOTS, *shape), np.float32)
        slots[0] = random.standard_normal(shape, np.float32) if given is None else given
        return slots


def _bicubic_filter(side: int, resized: int, kept: int) -> Array:
    """`[kept, side]`: the weights with which Pillow resizes a line, for the middle of the result."""
    stride = side / resized
    centres = (np.arange(kept) + (resized - kept) // 2 + 0.5) * stride
    x = np.abs(np.arange(side) + 0.5 - centres[:, None]) / max(stride, 1)
    weights = np.select([x < 1, x < 2], [(1.5 * x - 2.5) * x**2 + 1, -0.5 * (x - 1) * (x - 2) ** 2])
    return np.array(weights / weights.sum(1, keepdims=True), np.float32)
