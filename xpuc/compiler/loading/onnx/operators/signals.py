"""Fourier transforms, and the windows and filters that go with them."""

import math

import numpy as np
import torch
from torch import Tensor

from xpuc.compiler.frontend.decompositions.rules import widen
from xpuc.compiler.loading.onnx.operators.rules import Operand, rule
from xpuc.compiler.loading.onnx.values import (
    Known,
    axis_of,
    bounded,
    is_same,
    require,
    sizes,
    tensor,
    torch_dtype,
)

_LONGEST_PRODUCT = 64
"""Frames up to this length are transformed by one GEMM, where an FFT takes a kernel for each stage.

Its sums also do not cancel exactly, as an FFT's do for a steady signal. Vocoders count on that: ONNX has no
`atan2`, so they take a phase from a quotient, which would be 0 / 0.
"""


def _complex(x: Tensor) -> Tensor:
    """The last axis has a real part, and perhaps an imaginary one."""
    x = widen(x)
    return x[..., 0] if is_same(x.shape[-1], 1) else torch.complex(x[..., 0], x[..., 1])


@rule("DFT")
def dft(
    x: Tensor,
    length: Operand = None,
    axis: Operand = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    version: int,
) -> Tensor:
    axis = axis_of((1 if version < 20 else -2) if axis is None else axis, x.ndim, but_last=True)
    (count,) = [None] if length is None else bounded(sizes(length))
    if inverse and onesided:
        real: Tensor = torch.fft.irfft(_complex(x), count, axis)
        return real[..., None].to(x.dtype)
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(_complex(x), count, axis).resolve_conj()).to(x.dtype)


@rule("STFT")
def stft(
    x: Tensor, step: Operand, window: Tensor | None = None, length: Operand = None, *, onesided: int = 1
) -> Tensor:
    (hop,) = sizes(step)
    width = (
        x.shape[1]
        if length is None and window is None
        else sizes(length)[0]
        if window is None
        else window.shape[0]
    )
    require((hop > 0) & (width > 0) & (width <= x.shape[1]), "the frames of an STFT do not fit its signal")
    places = torch.arange((x.shape[1] - width) // hop + 1)[:, None] * hop + torch.arange(width)
    frames = (x[..., None] if x.ndim == 2 else x)[:, places]
    frames = frames if window is None else frames * window[:, None]
    if not (isinstance(width, int) and width <= _LONGEST_PRODUCT and is_same(frames.shape[3], 1)):
        return dft(frames, axis=2, onesided=onesided, version=20)
    angles = np.outer(np.arange(width), np.arange(width // 2 + 1 if onesided else width)) * (
        -2 * math.pi / width
    )
    waves = np.stack([np.cos(angles), np.sin(angles)], 2).reshape(width, -1)
    wide = widen(frames[..., 0])
    spectra: Tensor = (
        (wide @ tensor(Known.of(waves.flat, waves.shape, wide.dtype))).unflatten(2, (-1, 2)).to(x.dtype)
    )
    return spectra


@rule("MelWeightMatrix")
def mel_weight_matrix(
    bands: Operand,
    length: Operand,
    rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    count, bins = bounded([*sizes(bands), *sizes(length)])
    low, high = (2595 * (1 + each.double() / 700).log10() for each in (lowest, highest))
    mels = torch.arange(count + 2) * (high - low) / (count + 2) + low
    edges = ((bins + 1) * 700 * ((mels * (math.log(10) / 2595)).exp() - 1) / rate).floor()
    before, centre, after = (edges[torch.arange(count) + shift] for shift in range(3))
    places = torch.arange(bins // 2 + 1)[:, None]
    slopes = torch.where(
        places < centre, (places - before) / (centre - before), (after - places) / (after - centre)
    )
    return torch.where(places == centre, 1, slopes.clamp(min=0)).to(torch_dtype(output_datatype))
