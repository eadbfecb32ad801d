"""Beam search, which finds the tokens that transformers finds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.pipelines.decoding.engine import Search
from xpuc.pipelines.decoding.search import Choice, Chooser
from xpuc.pipelines.decoding.settings import Settings


class _Beam(NamedTuple):
    score: np.float32
    text: list[int]
    choices: list[Choice]


def beam_search(
    prompt: list[int],
    limit: int,
    choose: Chooser,
    found: Callable[[Choice], None],
    settings: Settings,
    stops: Callable[[list[int]], bool] = lambda text: False,
) -> Search[None]:
    """Up to `limit` tokens, found only at the end. `stops` may finish a text without an end token."""
    width = settings.num_beams
    # So many that `width` are left, even if each beam's best tokens all end it.
    wanted = max(2, 1 + len(choose.end_tokens)) * width
    running, finished = [_Beam(np.float32(0), prompt, [])], list[_Beam]()
    for length in range(1, limit + 1):
        answers = yield [beam.text for beam in running]
        candidates = []
        for beam, logits in zip(running, answers, strict=True):
            scores = choose.process(beam.text, _log_softmax(logits))
            scores = _log_softmax(scores) if settings.renormalize_logits else scores
            candidates += [
                (beam.score + scores[token], token, beam, logits) for token in _best(scores, wanted)
            ]
        if not candidates:
            break
        running = []
        for rank, (score, token, beam, logits) in enumerate(sorted(candidates, key=lambda c: -c[0])[:wanted]):
            text, choices = [*beam.text, token], [*beam.choices, choose.record(token, logits)]
            if not (length == limit or choices[-1].is_last or stops(text)):
                running.append(_Beam(score, text, choices))
            elif rank < width:
                finished.append(_Beam(_per_token(score, length, settings), text, choices))
            if len(running) == width:
                break
        finished = sorted(finished, key=lambda beam: -beam.score)[:width]
        if not running:
            break
        if len(finished) == width and _best_hope(running[0], length, limit, settings) <= finished[-1].score:
            break
    for best in (finished or running)[:1]:
        for choice in best.choices:
            found(choice)


def _log_softmax(logits: Array) -> Array:
    peak = logits.max()
    if not np.isfinite(peak):
        return logits
    shifted: Array = logits - peak
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _best(scores: Array, count: int) -> list[int]:
    """The tokens with the highest scores, less those that are banned."""
    tokens = np.argpartition(scores, -count)[-count:] if count < len(scores) else np.arange(len(scores))
    return sorted(int(token) for token in tokens if scores[token] > -np.inf)


def _per_token(score: np.float32, length: int, settings: Settings) -> np.float32:
    return score / np.float32(length**settings.length_penalty)


def _best_hope(beam: _Beam, length: int, limit: int, settings: Settings) -> np.float32:
    """The score with which a running beam is taken to be able to finish."""
    if settings.early_stopping == "true":
        return np.float32(-np.inf)
    is_patient = settings.early_stopping == "never" and settings.length_penalty > 0
    return _per_token(beam.score, limit if is_patient else length, settings)
