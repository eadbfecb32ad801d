"""From logits to the next token: what a checkpoint's settings do to them, and sampling."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.weights import checked_seed
from xpuc.pipelines.checks import check_count, check_number
from xpuc.pipelines.decoding.settings import Settings
from xpuc.support.errors import XpucError


class LogitsProcessor:
    """Applies the checkpoint's and the caller's penalties, bans and biases while one prompt is continued."""

    def __init__(
        self,
        settings: Settings,
        end_tokens: Sequence[int],
        prompt: Sequence[int],
        max_new_tokens: int,
        preferences: "Preferences | None" = None,
        source: Sequence[int] | None = None,
    ) -> None:
        """`source` is the encoder's input. In a model without one, transformers takes the prompt for that."""
        self._preferences = preferences or Preferences()
        self._source = tuple(prompt if source is None else source)
        self._settings, self._end_tokens, self._prompt = settings, end_tokens, tuple(prompt)
        self._max_length = len(prompt) + max_new_tokens
        least_new = settings.min_new_tokens
        self._min_length = settings.min_length if least_new is None else len(prompt) + least_new
        self._first_free = 2 if len(prompt) == 1 and settings.forced_bos_token_id else len(prompt)
        # An end token cannot be a bad word by itself.
        self._bad_words = [word for word in settings.bad_words_ids if word[1:] or word[0] not in end_tokens]

    def __call__(self, tokens: Sequence[int], logits: Array) -> Array:
        """`tokens` are the prompt and its continuation so far. It writes to `logits`."""
        settings, text = self._settings, tuple(tokens)
        for each in settings.sequence_bias:
            if _ends_with(text, each.tokens[:-1]):
                logits[_known(each.tokens[-1:], logits)] += each.bias
        _penalize(logits, self._source, 1 / settings.encoder_repetition_penalty)
        _penalize(logits, text, settings.repetition_penalty)
        self._preferences.apply(text[len(self._prompt) :], logits)

        _ban(logits, _ngram_endings(text, text, settings.no_repeat_ngram_size))
        _ban(logits, _ngram_endings(self._source, text, settings.encoder_no_repeat_ngram_size))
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


def _ban(logits: Array, tokens: Sequence[int]) -> None:
    if tokens:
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


@dataclass(frozen=True)
class Preferences:
    """A caller's penalties and biases, as OpenAI's protocol defines them. Only new tokens are penalized."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        check_number("the presence penalty", self.presence_penalty)
        check_number("the frequency penalty", self.frequency_penalty)
        if not isinstance(self.logit_bias, Mapping | None):
            raise XpucError("logit_bias is not a dict", "map ids of tokens to what is added to their logits")
        for token, bias in (self.logit_bias or {}).items():
            check_count("a token in logit_bias", token, least=0)
            if bias != -math.inf:
                check_number("a bias", bias)

    def apply(self, new_tokens: Sequence[int], logits: Array) -> None:
        for token, bias in (self.logit_bias or {}).items():
            logits[token] += bias
        if new_tokens and (self.presence_penalty or self.frequency_penalty):
            tokens, counts = np.unique(new_tokens, return_counts=True)
            logits[tokens] -= self.presence_penalty + self.frequency_penalty * counts


class Sampler:
    """Chooses the next token: the likeliest at temperature 0, and otherwise by sampling.

    The filters act in transformers' order: top-k, top-p, min-p.
    """

    def __init__(
        self, temperature: float, top_p: float, seed: int | None, top_k: int = 0, min_p: float = 0.0
    ) -> None:
        check_number("the temperature", temperature, lambda t: t >= 0, "0 for greedy, or more")
        check_number("top-p", top_p, lambda p: 0 < p <= 1, "a probability above 0, up to 1")
        check_number("min-p", min_p, lambda p: 0 <= p <= 1, "a number from 0 to 1")
        check_count("top-k", top_k, least=0)
        for name, is_on in ("top-p", top_p < 1), ("top-k", top_k > 1), ("min-p", min_p > 0):
            if is_on and not temperature:
                raise XpucError(
                    f"{name} has no effect on greedy decoding", "give a temperature too, such as 0.7"
                )
        self._temperature, self._top_p, self._top_k, self._min_p = float(temperature), top_p, top_k, min_p
        self._random = np.random.default_rng(None if seed is None else checked_seed(seed))

    def choose(self, logits: Array) -> int:
        best = int(logits.argmax())
        # The checkpoint's settings can ban every token, or make one certain.
        if not self._temperature or np.isinf(logits[best]):
            return best
        tokens = np.arange(logits.size)
        if 0 < self._top_k < logits.size:
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p < 1:
            # Tokens below this bound have less than 1 - p together, so only the others need sorting.
            total = weights.sum()
            likely = np.flatnonzero(weights >= (1 - self._top_p) * total / weights.size)
            order = likely[np.argsort(-weights[likely], kind="stable")]
            order = order[: np.searchsorted(weights[order].cumsum(), self._top_p * total) + 1]
            tokens, weights = tokens[order], weights[order]
        totals = (weights * (weights >= self._min_p) if self._min_p else weights).cumsum()
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])
