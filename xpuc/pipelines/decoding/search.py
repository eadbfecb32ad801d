"""Choosing a text's tokens one after another, with or without a draft."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.pipelines.decoding.engine import Search
from xpuc.pipelines.decoding.logits import Sampler

Drafter: TypeAlias = Callable[[list[int], int], list[int]]
"""Guesses up to so many of the tokens that follow a text."""

_NGRAMS = (4, 3, 2)
"""The lengths of the endings that prompt lookup searches for."""


@dataclass(frozen=True)
class Choice:
    token: int
    logprobs: tuple[tuple[int, float], ...] = ()
    """If they were asked for: of this token, and then of the likeliest ones."""
    is_last: bool = False
    """True for an end token, and for one after which a grammar allows no other."""


class Constraint(Protocol):
    def allowed(self, count: int) -> Array | None:
        """For each of so many tokens whether it may come next, or None if all may."""

    def consume(self, token: int) -> bool:
        """Gives True if nothing may follow."""


@dataclass(frozen=True)
class Chooser:
    """From the model's logits to the next token of one text."""

    process: Callable[[Sequence[int], Array], Array]
    sampler: Sampler
    end_tokens: Collection[int]
    constraint: Constraint | None = None
    logprobs: int | None = None

    def __call__(self, text: list[int], logits: Array) -> Choice:
        keeps_logits = self.constraint or self.logprobs is not None
        scores = self.process(text, logits.copy() if keeps_logits else logits)
        if self.constraint and (allowed := self.constraint.allowed(len(logits))) is not None:
            # The grammar outranks a checkpoint's bans.
            scores = np.where(allowed, scores if (scores[allowed] > -np.inf).any() else logits, -np.inf)
        return self.record(self.sampler.choose(scores), logits)

    def record(self, token: int, logits: Array) -> Choice:
        is_last = token in self.end_tokens or bool(self.constraint and self.constraint.consume(token))
        return Choice(
            token, () if self.logprobs is None else _logprobs(logits, token, self.logprobs), is_last
        )


def _logprobs(logits: Array, token: int, count: int) -> tuple[tuple[int, float], ...]:
    shifted = logits - logits.max()
    values = shifted - np.log(np.exp(shifted).sum(dtype=np.float64))
    likeliest = np.argpartition(-values, min(count, len(values) - 1))[:count].tolist()
    ranked = sorted(likeliest, key=lambda each: (-values[each], each))
    return tuple((each, float(values[each])) for each in (token, *ranked))


def continuation(
    prompt: list[int],
    limit: int,
    choose: Callable[[list[int], Array], Choice],
    found: Callable[[Choice], None],
    draft: Drafter | None = None,
    most_drafted: int = 0,
) -> Search[None]:
    """Up to `limit` tokens. A draft's guesses run in the same step, and count while they are what is chosen.

    So a draft changes no token, not even when sampling.
    """
    text, end = list(prompt), len(prompt) + limit
    while len(text) < end:
        guesses = draft(text, min(most_drafted, end - len(text) - 1)) if draft and text != prompt else []
        answers = yield [text + guesses[:count] for count in range(len(guesses) + 1)]
        for logits, guess in zip(answers, [*guesses, None], strict=True):
            found(choice := choose(text, logits))
            if choice.is_last:
                return
            text.append(choice.token)
            if choice.token != guess:
                break


def look_up(text: list[int], count: int) -> list[int]:
    """Prompt lookup: what followed when the text last ended as it does now."""
    tokens = np.array(text)
    for size in (each for each in _NGRAMS if each < len(text)):
        windows = np.lib.stride_tricks.sliding_window_view(tokens[:-1], size)
        if (starts := np.flatnonzero((windows == tokens[-size:]).all(1))).size:
            return text[starts[-1] + size :][:count]
    return []
