"""Connectionist temporal classification: the loss and its gradient. Tensors are `[sample, frame, state]`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from xpuc.compiler.frontend.decompositions.rules import aten, rule
from xpuc.compiler.frontend.primitives import checked, routine


class _Trellis:
    """The states are a target's labels, with a blank before and after each."""

    def __init__(self, log_probs: Tensor, targets: Tensor, frames: Any, labels: Any, blank: int) -> None:
        frames, labels = _lengths(frames, log_probs.shape[0]), _lengths(labels, targets.shape[-1])
        places = torch.arange(targets.shape[-1])
        is_label = places < labels[:, None]
        if targets.ndim == 1:
            starts = labels.cumsum(0) - labels
            targets = targets[torch.where(is_label, starts[:, None] + places, 0)]
        targets = torch.where(is_label, targets.long(), blank)
        self.classes = pad(pad(targets[..., None], (1, 0), value=blank).flatten(1), (0, 1), value=blank)
        self.frames, self.states = frames, 2 * labels + 1
        self.index = self.classes[:, None].expand(-1, log_probs.shape[0], -1)
        self.emissions = log_probs.transpose(0, 1).gather(2, self.index)

    def forward(self) -> Tensor:
        return _paths(self.emissions, self.classes)

    def backward(self) -> Tensor:
        """Those of the mirrored problem. What lies past a sample's end means nothing."""
        frames, states = (
            (length[:, None] - 1 - torch.arange(extent)).clamp(min=0)
            for length, extent in zip((self.frames, self.states), self.emissions.shape[1:], strict=True)
        )
        mirror = torch.arange(frames.shape[0])[:, None, None], frames[:, :, None], states[:, None]
        return _paths(self.emissions[mirror], self.classes.gather(1, states))[mirror]


def _lengths(given: Tensor | Sequence[int], most: int) -> Tensor:
    lengths = (
        given.flatten() if isinstance(given, Tensor) else torch.stack([torch.full((), n) for n in given])
    )
    return checked(lengths.long(), (lengths >= 0) & (lengths <= most), "a length is out of range")


def _paths(emissions: Tensor, classes: Tensor) -> Tensor:
    return routine("align", [emissions, classes.int()], [emissions])[0]


@rule(aten._ctc_loss.default, aten._ctc_loss.Tensor)
def ctc_loss(
    log_probs: Tensor, targets: Tensor, frames: Any, labels: Any, blank: int = 0, zero_infinity: bool = False
) -> tuple[Tensor, Tensor]:
    trellis = _Trellis(log_probs, targets, frames, labels, blank)
    paths = trellis.forward()
    last = paths[torch.arange(paths.shape[0]), (trellis.frames - 1).clamp(min=0)]
    left = trellis.states[:, None] - torch.arange(paths.shape[2])
    total = torch.where((left == 1) | (left == 2), last, -math.inf).logsumexp(1)
    return -torch.where(trellis.frames > 0, total, (trellis.states == 1).to(total.dtype).log()), paths


@rule(aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor)
def ctc_loss_backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    frames: Any,
    labels: Any,
    loss: Tensor,
    paths: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    """As in PyTorch, it is the gradient of the scores before a `log_softmax`, which that leaves as it is."""
    trellis = _Trellis(log_probs, targets, frames, labels, blank)
    visits = (paths + trellis.backward() - trellis.emissions + loss[:, None, None]).exp()
    visits = torch.where(torch.arange(paths.shape[2]) < trellis.states[:, None, None], visits, 0)
    slopes = log_probs.transpose(0, 1).exp().scatter_add(2, trellis.index, -visits)
    is_impossible = (loss == math.inf)[:, None, None]
    slopes = torch.where(is_impossible, math.nan, slopes) * grad[:, None, None]
    counts = (torch.arange(paths.shape[1]) < trellis.frames[:, None])[..., None]
    return (
        torch.where(counts & ~is_impossible if zero_infinity else counts, slopes, 0)
        .transpose(0, 1)
        .contiguous()
    )
