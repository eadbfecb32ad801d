"""Running a model whose decoder attends to a source, which its encoder reads once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.manifest import DECODE
from xpuc.format.pipelines import EncoderDecoder
from xpuc.pipelines.decoding.stepper import Query, Stepper, finite
from xpuc.runtime.model import CompiledModel
from xpuc.support.errors import XpucError

ENCODE = "encode"
"""The entry point that reads a source, and fills the KV cache of cross-attention."""
DECODE_BEAMS = "decode_beams"
"""`DECODE` for two sequences or more."""

_WINDOW_STEP = 32
"""Attention reads the KV cache up to a multiple of this, so one recording serves that many tokens."""
_SOURCE_STEP = 8
"""The same for a source, whose padding costs more: it goes through the encoder."""


@dataclass(frozen=True, eq=False)
class EncoderInput:
    """The arguments of `ENCODE`. The decoder takes the mask too."""

    values: Array
    mask: Array | None = None

    @staticmethod
    def of_tokens(tokens: Sequence[int], most: int) -> "EncoderInput":
        padding = min(-len(tokens) % _SOURCE_STEP, most - len(tokens))
        values, mask = np.pad(np.array([tokens, [1] * len(tokens)], np.int64), ((0, 0), (0, padding)))
        return EncoderInput(values[None], mask[None])

    @property
    def masks(self) -> tuple[Array, ...]:
        return () if self.mask is None else (self.mask,)


class SourceDecoder(Stepper):
    """Gives the logits that follow sequences. Its caches hold one source at a time.

    Each token has a place in the KV cache, and a sequence is a list of places. So beams share the tokens
    that they have in common, and reordering them copies nothing.
    """

    def __init__(self, model: CompiledModel, settings: EncoderDecoder) -> None:
        super().__init__(model)
        self._settings = settings
        self._source: EncoderInput | None = None
        self._places: dict[tuple[int, ...], Array] = {}
        """Of the texts that ran last."""

    def _step(self, queries: Sequence[Query]) -> None:
        """They are one search's, so they have one source and one length."""
        answers: Iterable[Array | XpucError]
        try:
            answers = self._logits(queries[0].source, [tuple(query.tokens) for query in queries])
        except XpucError as error:
            self._forget()
            answers = repeat(error)
        for query, answer in zip(queries, answers, strict=False):
            query.answer = answer

    def _clear(self) -> None:
        self._source = None

    def _logits(self, source: EncoderInput, texts: list[tuple[int, ...]]) -> Array:
        if source is not self._source:
            self._source, self._places = None, {}
            self._call(ENCODE, source.values, *source.masks)
            self._source = source
        cached = len(next(iter(self._places), ()))
        if not 0 < cached < len(texts[0]) or any(text[:cached] not in self._places for text in texts):
            cached, self._places = 0, {(): np.empty(0, np.int64)}
        for end in range(cached + 1, len(texts[0])):
            self._extend(source, list(dict.fromkeys(text[:end] for text in texts)))
        return finite(self._extend(source, texts))

    def _extend(self, source: EncoderInput, texts: list[tuple[int, ...]]) -> Array:
        """Run the last token of each, in a place that none of them needs."""
        position = len(texts[0]) - 1
        window = min(position + _WINDOW_STEP - position % _WINDOW_STEP, self._settings.context_length)
        places = np.zeros((len(texts), window), np.int64)
        places[:, :position] = [self._places[text[:-1]] for text in texts]
        is_free = np.ones(self._settings.slots, bool)
        is_free[places[:, :position]] = False
        free = np.flatnonzero(is_free)[: len(texts)]
        if len(free) < len(texts):
            raise XpucError(
                f"{len(texts)} beams of {position + 1} tokens do not fit in a KV cache of {len(is_free)}",
                "use fewer beams, or fewer new tokens",
            )
        places[:, position:] = free[:, None]
        tokens = np.array([text[-1:] for text in texts], np.int64)
        entry = DECODE if len(texts) == 1 else DECODE_BEAMS
        logits: Array = self._call(entry, tokens, np.array(position, np.int64), places, *source.masks)
        self._places = dict(zip(texts, places[:, : position + 1], strict=True))
        return logits
