"""The settings of the jobs that loop around entry points. Each kind travels in an archive member of its own.

The manifest knows none of them, and a reader keeps a member that it does not know. So a new pipeline needs
only a class here, and may add any other members to the artifact's `modules`.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from xpuc.format.schema import Float, Int, ManifestError, decode, encode, parse_document, to_bytes

TOKENIZER = "tokenizer.json"
"""The archive member that holds a pipeline's tokenizer."""

DECODE_BATCH, COPY_CACHE = "decode_batch", "copy_cache"
"""The entry points that a language model has besides `prefill` and `decode`, if it batches."""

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
