"""From logits to the next token: what a checkpoint's settings do to them, and sampling."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.weights import checked_seed
from xpuc.pipelines.language.settings import Settings
from xpuc.support.errors import XpucError

_NUMBER = (int, float, np.integer, np.floating)


class LogitsProcessor:
    """Applies a checkpoint's penalties, bans and biases while one prompt is continued."""

    def __init__(
        self, settings: Settings, end_tokens: Sequence[int], prompt: Sequence[int], max_new_tokens: int
    ) -> None:
        self._settings, self._end_tokens, self._prompt = settings, end_tokens, tuple(prompt)
        self._max_length = len(prompt) + max_new_tokens
        least_new = settings.min_new_tokens
        self._min_length = settings.min_length if least_new is None else len(prompt) + least_new
        self._first_free = 2 if len(prompt) == 1 and settings.forced_bos_token_id else len(prompt)
        # An end token cannot be a bad word by itself.
        self._bad_words = [word for word in settings.bad_words_ids if word[1:] or word[0] not in end_tokens]

    def __call__(self, tokens: Sequence[int], logits: Array) -> Array:
        """`tokens` are the prompt and its continuation so far."""
        settings, text, logits = self._settings, tuple(tokens), logits.copy()
        for each in settings.sequence_bias:
            if _ends_with(text, each.tokens[:-1]):
                logits[_known(each.tokens[-1:], logits)] += each.bias
        # For a model without an encoder, transformers takes the prompt as the encoder's input.
        _penalize(logits, self._prompt, 1 / settings.encoder_repetition_penalty)
        _penalize(logits, text, settings.repetition_penalty)

        _ban(logits, _ngram_endings(text, text, settings.no_repeat_ngram_size))
        _ban(logits, _ngram_endings(self._prompt, text, settings.encoder_no_repeat_ngram_size))
        _ban(logits, [word[-1] for word in self._bad_words if _ends_with(text, word[:-1])])
        if len(text) < self._min_length:
            _ban(logits, self._end_tokens)

        if len(text) == 1:
            _force(logits, settings.forced_bos_token_id)
        if len(text) == self._max_length - 1:
            _force(logits, settings.forced_eos_token_id)
        if settings.remove_invalid_values:
            np.nan_to_num(logits, copy=False)
        if settings.exponential_decay_length_penalty:
            start, factor = settings.exponential_decay_length_penalty
            _favor(logits, self._end_tokens, factor, len(text) - len(self._prompt) - start)

        _ban(logits, settings.suppress_tokens)
        if len(text) == self._first_free:
            _ban(logits, settings.begin_suppress_tokens)
        return logits


def _known(tokens: Iterable[int], logits: Array) -> list[int]:
    """A checkpoint may name tokens that have no logit, as it does with an end token of -1."""
    return [token for token in set(tokens) if 0 <= token < len(logits)]


def _ends_with(text: tuple[int, ...], ending: tuple[int, ...]) -> bool:
    return not ending or text[-len(ending) :] == ending


def _ngram_endings(source: tuple[int, ...], text: tuple[int, ...], size: int) -> list[int]:
    """The tokens with which `text` would end in `size` tokens that follow each other in `source`."""
    if size < 1:
        return []
    return [
        source[end] for end in range(size - 1, len(source)) if _ends_with(text, source[end - size + 1 : end])
    ]


def _penalize(logits: Array, tokens: Iterable[int], penalty: float) -> None:
    if penalty != 1:
        places = _known(tokens, logits)
        logits[places] = np.where(logits[places] < 0, logits[places] * penalty, logits[places] / penalty)


def _ban(logits: Array, tokens: Iterable[int]) -> None:
    logits[_known(tokens, logits)] = -np.inf


def _force(logits: Array, tokens: Sequence[int]) -> None:
    if tokens:
        logits.fill(-np.inf)
        logits[_known(tokens, logits)] = 0


def _favor(logits: Array, tokens: Iterable[int], factor: float, steps: int) -> None:
    """Raise the logits of those tokens that are not banned, exponentially in `steps`."""
    if steps > 0:
        places = [token for token in _known(tokens, logits) if np.isfinite(logits[token])]
        with np.errstate(over="ignore"):
            logits[places] += np.abs(logits[places]) * np.float32(np.float64(factor) ** steps - 1)


class Sampler:
    """Chooses the next token: the likeliest at temperature 0, and otherwise by nucleus sampling."""

    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        if not (isinstance(temperature, _NUMBER) and 0 <= temperature < math.inf):
            raise XpucError(f"the temperature cannot be {temperature!r}", "give 0 for greedy, or more")
        if not (isinstance(top_p, _NUMBER) and 0 < top_p <= 1):
            raise XpucError(f"top-p cannot be {top_p!r}", "give a probability above 0, up to 1")
        if top_p < 1 and not temperature:
            raise XpucError("top-p has no effect on greedy decoding", "give a temperature too, such as 0.7")
        self._temperature, self._top_p = float(temperature), float(top_p)
        self._random = np.random.default_rng(None if seed is None else checked_seed(seed))

    def choose(self, logits: Array) -> int:
        # The checkpoint's settings can ban every token, or make one certain.
        if not self._temperature or np.isinf(logits.max()):
            return int(logits.argmax())
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits.max()) / self._temperature)
        order = np.argsort(-weights) if self._top_p < 1 else np.arange(weights.size)
        totals = weights[order].cumsum()
        kept = totals[np.searchsorted(totals, self._top_p * totals[-1])]
        return int(order[np.searchsorted(totals, self._random.random() * kept, side="right")])
