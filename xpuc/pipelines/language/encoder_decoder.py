"""Running a model whose decoder attends to a source, which its encoder reads once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.manifest import DECODE
from xpuc.format.pipelines import EncoderDecoder
from xpuc.pipelines.language.decoder import Query
from xpuc.runtime.execution.memory import Fp16OverflowError
from xpuc.runtime.model import CompiledModel, with_executor
from xpuc.support.errors import XpucError

ENCODE = "encode"
"""The entry point that reads a source, and fills the KV cache of cross-attention."""
DECODE_BEAMS = "decode_beams"
"""`DECODE` for two sequences or more."""

_WINDOW_STEP = 32
"""Attention reads the KV cache up to a multiple of this, so one recording serves that many tokens."""
_SOURCE_STEP = 8
"""The same for a source, whose padding costs more: it goes through the encoder."""
_WIDER = "compile it with the precision bf16 or fp32"


@dataclass(frozen=True, eq=False)
class Source:
    """The arguments of `ENCODE`. The decoder takes the mask too."""

    values: Array
    mask: Array | None = None

    @staticmethod
    def of_tokens(tokens: Sequence[int], most: int) -> "Source":
        padding = min(-len(tokens) % _SOURCE_STEP, most - len(tokens))
        values, mask = np.pad(np.array([tokens, [1] * len(tokens)], np.int64), ((0, 0), (0, padding)))
        return Source(values[None], mask[None])

    @property
    def masks(self) -> tuple[Array, ...]:
        return () if self.mask is None else (self.mask,)


class SourceDecoder:
    """Gives the logits that follow sequences. Its caches hold one source at a time.

    Each token has a slot in the KV cache, and a sequence is a list of slots. So beams share the tokens that
    they have in common, and reordering them copies nothing.
    """

    batches = False

    def __init__(self, model: CompiledModel, settings: EncoderDecoder) -> None:
        self._model, self._settings = model, settings
        self._source: Source | None = None
        self._slots: dict[tuple[int, ...], Array] = {}
        """Of the texts that ran last."""

    def advance(self, queries: Sequence[Query]) -> None:
        """They are one search's, so they have one source and one length."""
        if with_executor(self._model, lambda executor: executor.state.torn_by):
            self._forget()
        answers: Iterable[Array | XpucError]
        try:
            answers = self._logits(queries[0].source, [tuple(query.tokens) for query in queries])
        except XpucError as error:
            self._forget()
            answers = repeat(
                XpucError(error.message, _WIDER) if isinstance(error, Fp16OverflowError) else error
            )
        for query, answer in zip(queries, answers, strict=False):
            query.answer = answer

    def _forget(self) -> None:
        """A NaN left in a KV cache would spoil later sources too: a mask only weighs it by zero."""
        self._source = None
        self._model.reset()

    def _logits(self, source: Source, texts: list[tuple[int, ...]]) -> Array:
        if source is not self._source:
            self._source, self._slots = None, {}
            self._model.entry(ENCODE)(source.values, *source.masks)
            self._source = source
        cached = len(next(iter(self._slots), ()))
        if not 0 < cached < len(texts[0]) or any(text[:cached] not in self._slots for text in texts):
            cached, self._slots = 0, {(): np.empty(0, np.int64)}
        for end in range(cached + 1, len(texts[0])):
            self._extend(source, list(dict.fromkeys(text[:end] for text in texts)))
        logits = self._extend(source, texts)
        if not np.isfinite(logits.max(1)).all():
            raise XpucError("the model's logits are not finite", _WIDER)
        return logits

    def _extend(self, source: Source, texts: list[tuple[int, ...]]) -> Array:
        """Run the last token of each, in a slot that none of them needs."""
        position = len(texts[0]) - 1
        window = min(position + _WINDOW_STEP - position % _WINDOW_STEP, self._settings.context_length)
        slots = np.zeros((len(texts), window), np.int64)
        slots[:, :position] = [self._slots[text[:-1]] for text in texts]
        is_free = np.ones(self._settings.slots, bool)
        is_free[slots[:, :position]] = False
        free = np.flatnonzero(is_free)[: len(texts)]
        if len(free) < len(texts):
            raise XpucError(
                f"{len(texts)} beams of {position + 1} tokens do not fit in a KV cache of {len(is_free)}",
                "use fewer beams, or fewer new tokens",
            )
        slots[:, position:] = free[:, None]
        tokens = np.array([text[-1:] for text in texts], np.int64)
        step = self._model.entry(DECODE if len(texts) == 1 else DECODE_BEAMS)
        logits: Array = step(tokens, np.array(position, np.int64), slots, *source.masks)
        self._slots = dict(zip(texts, slots[:, : position + 1], strict=True))
        return logits
