"""Adding up windows where they overlap, which ends `istft`. PyTorch's own rule is a scatter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xpuc.compiler.frontend.decompositions.rules import aten, composite_rule, rule
from xpuc.compiler.frontend.primitives import checked

_LEAST_COVER = 1e-11
"""Of the sum of the squared windows at a sample, below which eager raises an error."""


@rule(aten.unfold_backward.default)
def overlap_add(windows: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Any:
    if not shape:
        return windows.sum()
    if windows.numel() == 0:
        return windows.new_zeros(shape)
    dim %= len(shape)
    windows, last = windows.movedim(dim, -2), windows.shape[dim] - 1
    # Each place lies in the last window that starts at or before it, and in a few before that one.
    places, back = torch.arange(shape[dim])[:, None], torch.arange((size + step - 1) // step)
    which, within = places // step - back, places % step + back * step
    terms = windows[..., which.clamp(0, last), within.clamp(max=size - 1)]
    is_inside = (which >= 0) & (which <= last) & (within < size)
    return terms.masked_fill(~is_inside, 0).sum(-1, dtype=windows.dtype).movedim(-1, dim)


@composite_rule(aten.istft.default)
def inverse_stft(
    spectrum: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    *options: Any,
) -> Tensor:
    """PyTorch's decomposition does not check that the windows cover every sample, and divides by zero."""
    signal: Tensor = aten.istft.default(spectrum, n_fft, hop_length, win_length, window, center, *options)
    window = torch.ones(win_length or n_fft) if window is None else window
    spare, frames, hop = n_fft - len(window), spectrum.shape[-1], hop_length or n_fft // 4
    squares = aten.constant_pad_nd(window * window, [spare // 2, spare - spare // 2]).expand(frames, n_fft)
    start, end = n_fft // 2 * center, n_fft + hop * (frames - 1)
    places = torch.arange(end)
    is_unused = (places < start) | (places >= start + signal.shape[-1])
    is_covered = aten.unfold_backward(squares, [end], 0, n_fft, hop).abs() >= _LEAST_COVER
    fault = "the windows leave a sample uncovered; use a shorter hop_length or a wider window"
    return signal * checked(torch.ones(()), (is_covered | is_unused).all(), fault)
