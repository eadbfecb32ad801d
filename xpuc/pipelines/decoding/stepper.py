"""What the engine asks of a decoder, and how every decoder keeps its KV cache sound."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.pipelines.base import WIDER_PRECISION, InferenceError, inferring
from xpuc.pipelines.decoding.cache import Path
from xpuc.runtime.model import CompiledModel, is_torn
from xpuc.support.errors import XpucError


@dataclass(eq=False)
class Query:
    """A text whose next token's logits are wanted."""

    tokens: list[int]
    path: Path = field(default_factory=Path)
    """What is cached of it, or at first of another text with the same prompt."""
    source: Any = None
    """What the encoder reads, in a model that has one."""
    prompt_length: int = 0
    """Its other tokens were generated."""
    answer: Array | XpucError | None = None

    @property
    def missing(self) -> int:
        return len(self.tokens) - len(self.path.tokens)


class Stepper(ABC):
    """It knows which tokens the model's KV cache holds. One thread may use it at a time."""

    batches = False
    """Whether a step can take texts of several searches."""

    def __init__(self, model: CompiledModel) -> None:
        self._model = model

    def advance(self, queries: Sequence[Query]) -> None:
        """Do a bounded amount of work, which sooner or later answers the first of them."""
        with inferring():
            if is_torn(self._model):
                self._forget()
        self._step(queries)

    @abstractmethod
    def _step(self, queries: Sequence[Query]) -> None: ...

    @abstractmethod
    def _clear(self) -> None:
        """Take the KV cache to be empty."""

    def _forget(self) -> None:
        """After a failure. A NaN left in the KV cache would spoil later texts: a mask weighs it by zero."""
        self._clear()
        with inferring():
            self._model.reset()

    def _call(self, entry: str, *arguments: Array) -> Any:
        with inferring():
            return self._model.entry(entry)(*arguments)


def finite(logits: Array) -> Array:
    if not np.isfinite(logits.max(1)).all():
        raise InferenceError("the model's logits are not finite", WIDER_PRECISION)
    return logits
