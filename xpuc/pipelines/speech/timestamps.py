"""Timestamp tokens: where the model may put them, and how they cut a window's tokens into segments.

A segment is a timestamp, text and another timestamp. Two in a row end one segment and start the next.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.pipelines import Speech


class Span(NamedTuple):
    """A segment's text tokens, and its bounds in frames from the start of its window."""

    start: int
    end: int
    tokens: list[int]


def enforce_timestamps(speech: Speech, tokens: Sequence[int], logits: Array) -> Array:
    """Bans, in place, what may not follow a window's `tokens`."""
    zero = speech.no_timestamps_token + 1
    others, times = logits[:zero], logits[zero:]
    others[speech.no_timestamps_token] = -np.inf
    if not tokens:
        others[:] = -np.inf
        if speech.latest_first_timestamp is not None:
            times[speech.latest_first_timestamp + 1 :] = -np.inf
    elif tokens[-1] < zero:
        last = next((token for token in reversed(tokens) if token >= zero), zero - 1)
        times[: last + 1 - zero] = -np.inf
    elif len(tokens) == 1 or tokens[-2] >= zero:
        times[:] = -np.inf
    else:
        others[: speech.end_token] = times[: tokens[-1] - zero] = -np.inf
    # The probability of a timestamp is spread over its neighbours, so they count together.
    peak = times.max(initial=-np.inf)
    if peak > -np.inf and peak + np.log(np.exp(times - peak).sum()) > others.max():
        others[:] = -np.inf
    return logits


def split_window(speech: Speech, tokens: Sequence[int], frames: int) -> tuple[list[Span], int]:
    """Its segments, and the frames that they account for. The next window takes up an unfinished segment."""
    zero = speech.no_timestamps_token + 1

    def time(token: int) -> int:
        return max(token - zero, 0) * speech.timestamp_frames

    def text(part: Sequence[int]) -> list[int]:
        return [token for token in part if token < speech.end_token]

    cuts = [place for place in range(1, len(tokens)) if min(tokens[place - 1 : place + 1]) >= zero]
    if not cuts:
        return [Span(0, time(max(tokens, default=0)) or frames, text(tokens))], frames
    is_finished = tokens[-2] < zero <= tokens[-1]
    bounds = [0, *cuts, len(tokens)] if is_finished else [0, *cuts]
    spans = [Span(time(tokens[a]), time(tokens[b - 1]), text(tokens[a:b])) for a, b in pairwise(bounds)]
    return spans, frames if is_finished else spans[-1].end or frames
