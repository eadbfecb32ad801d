"""The settings of the pipelines. Each kind travels in an archive member of its own.

The manifest knows none of them, and a reader keeps a member that it does not know. So a new pipeline needs
only a class here, and may add any other members to the artifact's `modules`.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypeVar

from xpuc.format.schema import Float, Int, ManifestError, decode, encode, parse_document, to_bytes

TOKENIZER = "tokenizer.json"
"""The archive member that holds a pipeline's tokenizer."""

DECODE_BATCH, COPY_CACHE = "decode_batch", "copy_cache"
"""The entry points that a language model has besides `prefill` and `decode`, if it batches."""

SPECTROGRAM = "spectrogram"
"""A speech model's entry point from a window of samples to the encoder's input."""

_Settings = TypeVar("_Settings", bound="PipelineSettings")


class PipelineSettings:
    """Loading an artifact checks the member of every subclass."""

    member: ClassVar[str]

    @classmethod
    def of(cls: type[_Settings], members: Mapping[str, bytes]) -> _Settings | None:
        """From an artifact's `modules`, if it is for this pipeline."""
        if cls.member not in members:
            return None
        settings = decode(cls, parse_document(members[cls.member], cls.member), cls.member)
        for problem in settings.problems():
            raise ManifestError(problem)
        return settings

    def as_members(self) -> dict[str, bytes]:
        return {self.member: to_bytes(encode(self))}

    def problems(self) -> Iterator[str]:
        """What is wrong with fields that have the right types."""
        yield from ()


@dataclass(frozen=True)
class Language(PipelineSettings):
    """What it takes to generate text, besides the entry points and the tokenizer."""

    member: ClassVar[str] = "language.json"
    context_length: Int
    """The most tokens of one text."""
    end_tokens: tuple[Int, ...]
    special_tokens: dict[str, str]
    """By the names that a chat template knows them under: `bos_token`, `eos_token`."""
    chat_template: str = ""
    tool_template: str = ""
    """The chat template for a conversation with tools, if that is another."""

    def problems(self) -> Iterator[str]:
        if self.context_length <= 0:
            yield "the context holds no token"


@dataclass(frozen=True)
class EncoderDecoder(PipelineSettings):
    """What it takes to call the entry points of an encoder-decoder model."""

    member: ClassVar[str] = "encoder_decoder.json"
    context_length: Int
    """The most tokens in one sequence of the decoder."""
    slots: Int
    """How many places the KV cache of self-attention has, for all beams together."""
    start_token: Int

    def problems(self) -> Iterator[str]:
        if not 0 < self.context_length <= self.slots:
            yield "the KV cache does not hold the decoder's context"


@dataclass(frozen=True)
class Pieces(PipelineSettings):
    """How the pieces become tokens. The model numbers them otherwise than SentencePiece does."""

    member: ClassVar[str] = "pieces.json"
    vocabulary: dict[str, Int]
    unknown_token: Int
    added_tokens: tuple[str, ...]
    """Those of the vocabulary that stand for themselves wherever they are written."""
    prefix: tuple[Int, ...]
    suffix: tuple[Int, ...]
    has_language_tags: bool
    """Whether a text may begin with one, such as `>>fr<<`."""


@dataclass(frozen=True)
class Speech(PipelineSettings):
    """What it takes to transcribe, besides the encoder, the decoder and the tokenizer."""

    member: ClassVar[str] = "speech.json"
    sampling_rate: Int
    frame_samples: Int
    """The length of one Fourier transform."""
    hop_samples: Int
    """From one frame of the spectrogram to the next."""
    window_frames: Int
    """How many frames the encoder takes."""
    timestamp_frames: Int
    """From one timestamp to the next."""
    end_token: Int
    """Text tokens are below it."""
    no_timestamps_token: Int
    """Timestamps are above it."""
    prompt_token: Int | None
    """What comes before a prompt."""
    latest_first_timestamp: Int | None
    languages: dict[str, Int]
    """The token of each code. A model that knows only English has none."""
    language_names: dict[str, str]
    """The code of each name."""
    tasks: dict[str, Int]
    language: str | None = None
    """The code that the checkpoint sets, in place of detecting one."""

    @property
    def window_samples(self) -> int:
        return self.window_frames * self.hop_samples

    @property
    def padded_samples(self) -> int:
        """All that a window's frames cover."""
        return self.window_samples - self.hop_samples + self.frame_samples

    def problems(self) -> Iterator[str]:
        for name in ("sampling_rate", "frame_samples", "hop_samples", "window_frames", "timestamp_frames"):
            if getattr(self, name) <= 0:
                yield f"{name} is not above 0"
        if not 0 < self.end_token < self.no_timestamps_token:
            yield "the special tokens are out of order"
        if not {self.language, *self.language_names.values()} <= {None, "en", *self.languages}:
            yield "a language has no token"


@dataclass(frozen=True)
class Embedding(PipelineSettings):
    """What it takes to embed texts or to score pairs. The tokenizer itself truncates and lower-cases."""

    member: ClassVar[str] = "embedding.json"
    result: Literal["sentence_embedding", "last_hidden_state", "logits"]
    """The one to read: an embedding, the tokens' for the entry point `pool`, or a cross-encoder's."""
    pad_token: Int | None = None
    """It goes on the right. Without one, only texts of equal length share a batch."""
    special_tokens: tuple[Int, ...] = ()
    split_special_tokens: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    activation: Literal["Identity", "Sigmoid", "Tanh", "ReLU", "Softmax"] = "Identity"
    refusal: str = ""
    """Why the folder's way with texts cannot be followed, though its model is compiled."""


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
    """How an image is cut for the safety checker: its shorter side is resized, and the middle is kept."""

    member: ClassVar[str] = "safety.json"
    shortest_edge: Int

    def problems(self) -> Iterator[str]:
        if not 0 < self.shortest_edge <= 2**14:
            yield f"the safety checker cannot take images of {self.shortest_edge} pixels"


@dataclass(frozen=True)
class Training(PipelineSettings):
    """What a training step's last arguments mean."""

    member: ClassVar[str] = "training.json"
    optimizer: str
    """The name of its class."""
    learning_rates: tuple[Float, ...]
    """Of each parameter group, for a call that gives none."""
    hyperparameters: tuple[dict[str, Float], ...] = ()
    """Of each group, the other numbers that a call may set. Adam's betas are `beta1` and `beta2`."""
    fixed: tuple[dict[str, Float], ...] = ()
    """Of each group, the options that are compiled in. True is 1."""
    scheduled: tuple[str, ...] = ()
    """What a scheduler moves, and so every call must give: `lr`, or hyperparameters."""

    def problems(self) -> Iterator[str]:
        yield from (f"a learning rate is {rate}" for rate in self.learning_rates if not 0 <= rate < math.inf)
        if {len(self.hyperparameters), len(self.fixed)} not in ({0}, {len(self.learning_rates)}):
            yield "the parameter groups differ in number"
        for name, value in (item for group in self.hyperparameters for item in group.items()):
            if not 0 <= value < math.inf:
                yield f"the hyperparameter {name!r} is {value}"
