"""A strided convolution turned around, as its gradient and its transpose are, without multiplying zeros.

With a stride of s, the places r, r + s, r + 2s ... meet only the taps r, r + s, r + 2s ... So each such phase
is a convolution of stride 1 with a part of the window, and the phases are its output channels.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.decompositions.rules import aten


def phase_filters(weight: Tensor, taps: list[int], phases: list[int], groups: int) -> Tensor:
    """`[(group, *phases, input channel), output channel, *taps]`, with the taps mirrored."""
    rank, (outputs, inputs, *window) = len(taps), weight.shape
    whole = pad_axes(weight, [(0, t * p - size) for t, p, size in zip(taps, phases, window, strict=True)])
    pairs = [size for pair in zip(taps, phases, strict=True) for size in pair]
    cut = whole.reshape(groups, outputs // groups, inputs, *pairs)
    ordered = cut.permute(0, *range(4, cut.ndim, 2), 2, 1, *range(3, cut.ndim, 2)).flatten(0, rank + 1)
    mirrored = [axis for axis, count in enumerate(taps, 2) if count > 1]
    return ordered.flip(mirrored) if mirrored else ordered


def phases_behind_places(y: Tensor, phases: list[int], groups: int) -> Tensor:
    """`[batch, (group, *phases, channel), *places]` as `[batch, (group, channel), place, phase, ...]`."""
    rank = len(phases)
    pairs = [axis for place in range(rank) for axis in (rank + 3 + place, 2 + place)]
    split = torch.unflatten(y, 1, (groups, *phases, y.shape[1] // (groups * math.prod(phases))))
    return split.permute(0, 1, rank + 2, *pairs).flatten(1, 2)


def pad_axes(x: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
    """Before and after each of the last axes. A negative margin crops."""
    amounts = [amount for pair in reversed(margins) for amount in pair]
    if all(statically_known_true(amount == 0) for amount in amounts):
        return x
    padded: Tensor = aten.constant_pad_nd(x, amounts)
    return padded
