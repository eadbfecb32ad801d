"""Beam search, which finds the tokens that transformers finds."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.support.errors import XpucError

MOST_BEAMS = 32


class _Beam(NamedTuple):
    tokens: list[int]
    score: np.float32


@dataclass(frozen=True)
class Beams:
    """Each field has the meaning that it has in transformers."""

    num_beams: int
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.num_beams, int | np.integer) and 0 < self.num_beams <= MOST_BEAMS):
            raise XpucError(
                f"the number of beams cannot be {self.num_beams!r}", f"give a whole number from 1 to {MOST_BEAMS}"
            )


def beam_search(
    prompt: Sequence[int],
    beams: Beams,
    limit: int,
    process: Callable[[Sequence[int], Array], Array],
    end_tokens: Sequence[int],
    stops: Callable[[Sequence[int]], bool] = lambda tokens: False,
) -> Generator[list[list[int]], Array, list[int]]:
    """Yields sequences, is sent the logits of their next tokens, and returns the best continuation.

    Args:
        prompt: What all the sequences start with.
        beams: How to search.
        limit: The most new tokens.
        process: Applies penalties and bans to the log-probabilities that follow a sequence.
        end_tokens: Those that finish a sequence.
        stops: Whether a sequence is finished for another reason.
    """
    width = beams.num_beams
    running, finished = [_Beam(list(prompt), np.float32(0))], list[_Beam]()
    for length in range(1, limit + 1):
        logits = yield [beam.tokens for beam in running]
        candidates = []
        # So many that `width` are left, even if each beam's best tokens all end it.
        wanted = max(2, 1 + len(end_tokens)) * width
        for beam, row in zip(running, logits, strict=True):
            scores = process(beam.tokens, log_softmax(row))
            scores = log_softmax(scores) if beams.renormalize_logits else scores
            candidates += [(beam.score + scores[token], beam, token) for token in _largest(scores, wanted)]
        if not candidates:
            break
        running = []
        for rank, (score, beam, token) in enumerate(sorted(candidates, key=lambda each: -each[0])[:wanted]):
            tokens = [*beam.tokens, token]
            if not (length == limit or token in end_tokens or stops(tokens)):
                running.append(_Beam(tokens, score))
            elif rank < width:
                finished.append(_Beam(tokens, _normalized(score, length, beams)))
            if len(running) == width:
                break
        finished = sorted(finished, key=lambda beam: -beam.score)[:width]
        if not running or (len(finished) == width and _is_settled(running[0], finished[-1], length, limit, beams)):
            break
    return (finished or running)[0].tokens[len(prompt) :]


def log_softmax(logits: Array) -> Array:
    peak = logits.max()
    if not np.isfinite(peak):
        return logits
    shifted: Array = logits - peak
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _largest(scores: Array, count: int) -> list[int]:
    """The tokens with the highest scores, less those that are banned."""
    tokens = np.argpartition(scores, -count)[-count:] if count < len(scores) else np.arange(len(scores))
    return sorted(int(token) for token in tokens if scores[token] > -np.inf)


def _normalized(score: np.float32, length: int, beams: Beams) -> np.float32:
    return score / np.float32(length**beams.length_penalty)


def _is_settled(best: _Beam, worst_finished: _Beam, length: int, limit: int, beams: Beams) -> bool:
    """Whether no running beam is expected to displace a finished one."""
    if beams.early_stopping is True:
        return True
    hoped = limit if beams.early_stopping == "never" and beams.length_penalty > 0 else length
    return bool(_normalized(best.score, hoped, beams) <= worst_finished.score)
