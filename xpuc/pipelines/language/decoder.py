"""From a sequence of tokens to the next one's logits, through the KV cache on the device."""

import threading
from collections.abc import Sequence

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.manifest import DECODE, PREFILL
from xpuc.runtime.execution.faults import Fp16OverflowError
from xpuc.runtime.model import CompiledModel, with_executor
from xpuc.support.errors import XpucError

_CHUNK = 256
"""The most tokens in one prefill, which bounds the memory that a long prompt takes."""

_WINDOW_STEP = 64
"""Attention reads the KV cache up to a multiple of this, so one recording serves that many tokens."""

_WIDER = "compile it with the precision bf16 or fp32"


class Decoder:
    """It knows which tokens the KV cache holds, so callers may take turns with unrelated sequences."""

    def __init__(self, model: CompiledModel, context_length: int) -> None:
        self._model = model
        self._context_length = context_length
        self._cached: list[int] = []
        self._lock = threading.Lock()

    def logits_after(self, tokens: Sequence[int]) -> Array:
        with self._lock:
            if with_executor(self._model, lambda executor: executor.state.torn_by):
                self._forget()
            # The last token runs even if it is cached, since its logits are not kept.
            del self._cached[_shared_length(self._cached, tokens[:-1]) :]
            try:
                for start in range(len(self._cached), len(tokens), _CHUNK):
                    logits = self._extend(tokens[start : start + _CHUNK])
            except Fp16OverflowError as error:
                self._forget()
                raise XpucError(error.message, _WIDER) from None
            if not np.isfinite(logits.max()):
                self._forget()
                raise XpucError("the model's logits are not finite", _WIDER)
            return logits

    def _forget(self) -> None:
        """A NaN left in the KV cache would spoil later sequences too: a mask only weighs it by zero."""
        self._cached.clear()
        self._model.reset()

    def _extend(self, tokens: Sequence[int]) -> Array:
        end = len(self._cached) + len(tokens)
        window = min(end + -end % _WINDOW_STEP, self._context_length)
        mask = (np.arange(window) < end).astype(np.int64)
        step = self._model.entry(DECODE if len(tokens) == 1 else PREFILL)
        logits: Array = step(np.array([tokens], np.int64), mask[None])[0]
        self._cached += tokens
        return logits


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
