"""Matrix products, convolutions and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xpuc.compiler.frontend.decompositions.detection import deform_conv2d
from xpuc.compiler.frontend.decompositions.rules import widen
from xpuc.compiler.loading.onnx.operators.rules import Operand, choose, computable, rule, unsupported
from xpuc.compiler.loading.onnx.values import Size, along, bounded, is_same, sizes

Ints = Sequence[int] | None


@rule("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return (computable(a) @ computable(b)).to(a.dtype)


@rule("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left, right = computable(a.mT if transA and a.ndim > 1 else a), computable(b.T if transB else b)
    if c is not None and beta and a.is_floating_point() and a.ndim == 2:
        return torch.addmm(c, left, right, alpha=alpha, beta=beta)
    y = left @ right if alpha == 1 else left @ right * alpha
    return (y if c is None or not beta else y + (computable(c) if beta == 1 else c * beta)).to(a.dtype)


@rule("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *map(computable, operands)).to(operands[0].dtype)


@rule("Det")
def det(x: Tensor) -> Tensor:
    determinant: Tensor = torch.linalg.det(widen(x))
    return determinant.to(x.dtype)


@dataclass(frozen=True)
class _Window:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[Size]
    after: list[Size]

    @staticmethod
    def over(
        extents: Sequence[Size],
        kernel: Sequence[int],
        strides: Ints,
        dilations: Ints,
        pads: Ints,
        auto_pad: str = "",
    ) -> "_Window":
        rank = len(kernel)
        listed = [0] * 2 * rank if not pads or auto_pad == "VALID" else list(pads)
        window = _Window(
            list(kernel),
            list(strides or [1] * rank),
            list(dilations or [1] * rank),
            listed[:rank],
            listed[rank:],
        )
        bounded([n + a + b for n, a, b in zip(extents, window.before, window.after, strict=True)])
        if auto_pad in ("", "NOTSET", "VALID"):
            return window
        triples = zip(extents, window.spans, window.strides, strict=True)
        return window.sharing(
            [torch.sym_max(span - 1 - (0 if s == 1 else (n - 1) % s), 0) for n, span, s in triples], auto_pad
        )

    def sharing(self, totals: Sequence[Size], auto_pad: str) -> "_Window":
        is_upper = choose({"SAME_UPPER": True, "SAME_LOWER": False, "NOTSET": False}, auto_pad, "auto_pad")
        less, more = [each // 2 for each in totals], [each - each // 2 for each in totals]
        return _Window(
            self.kernel, self.strides, self.dilations, *((less, more) if is_upper else (more, less))
        )

    @property
    def spans(self) -> list[int]:
        return [(taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilations, strict=True)]

    @property
    def is_even(self) -> bool:
        return all(
            isinstance(a, int) and is_same(a, b) and a >= 0
            for a, b in zip(self.before, self.after, strict=True)
        )

    @property
    def suits_pooling(self) -> bool:
        """Whether PyTorch's pooling takes this padding."""
        return self.is_even and all(
            2 * each <= taps for each, taps in zip(self.before, self.kernel, strict=True)
        )

    def counts(self, extents: Sequence[Size], ceil_mode: int = 0) -> list[Size]:
        """No window starts in the padding at the end for the sake of rounding up."""
        rows = zip(extents, self.spans, self.strides, self.before, self.after, strict=True)
        if not ceil_mode:
            return [(n + a + b - span) // s + 1 for n, span, s, a, b in rows]
        return [torch.sym_min(n + a + b - span + s - 1, n + a - 1) // s + 1 for n, span, s, a, b in rows]

    def padded(self, x: Tensor, ceil_mode: int, value: float = 0) -> Tensor:
        """To the end of its last window."""
        rows = zip(
            x.shape[2:],
            self.counts(x.shape[2:], ceil_mode),
            self.spans,
            self.strides,
            self.before,
            strict=True,
        )
        return _pad(x, self.before, [(count - 1) * s + span - n - a for n, count, span, s, a in rows], value)

    def sums(self, padded: Tensor) -> Tensor:
        for axis, (span, stride, gap) in enumerate(
            zip(self.spans, self.strides, self.dilations, strict=True), 2
        ):
            padded = padded.unfold(axis, span, stride)[..., ::gap]
        return padded.sum(list(range(-len(self.kernel), 0)))


def _pad(x: Tensor, before: Sequence[Size], after: Sequence[Size], value: float = 0) -> Tensor:
    return F.pad(x, [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair], value=value)


def _rounds_up(auto_pad: str, ceil_mode: int) -> int:
    """With automatic padding, rounding up changes nothing."""
    return ceil_mode if auto_pad in ("", "NOTSET", "VALID") else 0


@rule("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _Window.over(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    none = [0] * len(window.kernel)
    x, padding = (x, window.before) if window.is_even else (_pad(x, window.before, window.after), none)
    return torch.convolution(x, weight, bias, window.strides, padding, window.dilations, False, none, group)


@rule("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    rank = x.ndim - 2
    window = _Window.over(
        x.shape[2:], weight.shape[2:], strides, dilations, None if auto_pad == "VALID" else pads
    )
    extra, none = list(output_padding or [0] * rank), [0] * rank
    rows = list(zip(x.shape[2:], window.strides, window.spans, extra, strict=True))
    wholes = bounded([(n - 1) * stride + span + more for n, stride, span, more in rows])
    if output_shape:
        totals = [whole - wanted for whole, wanted in zip(wholes, bounded(output_shape[-rank:]), strict=True)]
        window = window.sharing(
            [torch.sym_max(each, 0) for each in totals], auto_pad.replace("VALID", "NOTSET")
        )
        extra = [more + torch.sym_max(-each, 0) for more, each in zip(extra, totals, strict=True)]
    elif auto_pad.startswith("SAME"):
        window = window.sharing([max(span + more - stride, 0) for _, stride, span, more in rows], auto_pad)
    strides, gaps = window.strides, window.dilations
    if window.is_even and all(isinstance(a, int) and a < b for a, b in zip(extra, strides, strict=True)):
        return torch.convolution(x, weight, bias, strides, window.before, gaps, True, extra, group)
    y = torch.convolution(x, weight, None, strides, none, gaps, True, none, group)
    y = _pad(y, [-each for each in window.before], [a - b for a, b in zip(extra, window.after, strict=True)])
    return y if bias is None else y + along(bias, 1, x.ndim)


@rule("DeformConv")
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    if x.ndim != 4:
        raise unsupported("DeformConv of anything but images")
    window = _Window.over(x.shape[2:], weight.shape[2:], strides, dilations, pads)
    options = *window.strides, *window.before, *window.dilations, group, offset_group, mask is not None
    bias = x.new_zeros(weight.shape[0]) if bias is None else bias
    return deform_conv2d(x, weight, offsets, x if mask is None else mask, bias, *options)


@rule("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    outputs: int,
) -> Any:
    extents, rank = x.shape[2:], x.ndim - 2
    window = _Window.over(extents, kernel_shape, strides, dilations, pads, auto_pad)
    y, ceil_mode = x if x.is_floating_point() else x.float(), _rounds_up(auto_pad, ceil_mode)
    padding, shifts = window.before, [0] * rank
    if not window.suits_pooling:
        y, padding, shifts, ceil_mode = window.padded(y, ceil_mode, -math.inf), shifts, padding, 0
    padded = y.shape[2:]
    # PyTorch's pooling of one axis would fix a dynamic length.
    one = [1] * (rank == 1)
    pool = choose({1: F.max_pool2d, 2: F.max_pool2d, 3: F.max_pool3d}, rank, "number of pooled axes")
    settings = one + window.kernel, one + window.strides, [0] * len(one) + padding, one + window.dilations
    found = pool(y[:, :, None] if one else y, *settings, bool(ceil_mode), outputs > 1)
    y, *places = (each[:, :, 0] if one else each for each in (found if outputs > 1 else [found]))
    if not places:
        return y.to(x.dtype)
    planes = along(torch.arange(x.shape[0] * x.shape[1]).view(x.shape[:2]), 1, x.ndim)
    total = planes * math.prod(extents)
    for axis in range(rank):
        place = places[0] // math.prod(padded[axis + 1 :]) % padded[axis] - shifts[axis]
        total = total + place.clamp(min=0) * math.prod(
            extents[:axis] if storage_order else extents[axis + 1 :]
        )
    return y.to(x.dtype), total


@rule("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    ceil_mode = _rounds_up(auto_pad, ceil_mode)
    if x.ndim == 4 and window.suits_pooling and window.spans == window.kernel:
        return F.avg_pool2d(
            x, window.kernel, window.strides, window.before, bool(ceil_mode), bool(count_include_pad)
        )
    if ceil_mode and count_include_pad and window.spans != window.kernel:
        # ONNX's reference counts what a last window overhangs, and ONNX Runtime does not. Without dilations,
        # PyTorch and the others that export such a node are with ONNX Runtime.
        raise unsupported(
            "a dilated AveragePool with both ceil_mode and count_include_pad, which is ambiguous,"
        )
    padded = window.padded(widen(x), ceil_mode)
    counted = padded.new_ones(())
    for axis, (n, a, b) in enumerate(zip(x.shape[2:], window.before, window.after, strict=True), 2):
        places = along(torch.arange(padded.shape[axis]), axis, x.ndim)
        counted = counted * (places < a + n + b if count_include_pad else (places >= a) & (places < a + n))
    return (window.sums(padded) / window.sums(counted[None, None])).to(x.dtype)


@rule("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return (
        window.sums(window.padded(widen(x).abs().pow(p), _rounds_up(auto_pad, ceil_mode)))
        .pow(1 / p)
        .to(x.dtype)
    )


@rule("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x


@rule("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x


@rule("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return (
        widen(x)
        .abs()[..., None]
        .pow(p)
        .sum(list(range(2, x.ndim + 1)), keepdim=True)[..., 0]
        .pow(1 / p)
        .to(x.dtype)
    )


@rule("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Operand = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _Window.over(x.shape[2:], kernel_shape, strides, None, pads)
    rows = zip(x.shape[2:], window.strides, window.kernel, window.before, window.after, strict=True)
    shape = [*x.shape[:2], *((n - 1) * stride + taps - a - b for n, stride, taps, a, b in rows)]
    shape = list(bounded(shape if output_shape is None else sizes(output_shape)))
    return x.new_zeros(math.prod(shape)).scatter(0, indices.reshape(-1), x.reshape(-1)).view(shape)


@rule("Col2Im")
def col2im(
    x: Tensor,
    image_shape: Operand,
    block_shape: Operand,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    extents = sizes(image_shape)
    window = _Window.over(extents, sizes(block_shape), strides, dilations, pads)
    taps, counts, area = math.prod(window.kernel), window.counts(extents), math.prod(extents)
    rows, blocks = torch.arange(x.shape[1])[:, None], torch.arange(x.shape[2])
    places, is_inside = rows // taps, torch.ones((), dtype=torch.bool)
    for axis, extent in enumerate(extents):
        tap = rows // math.prod(window.kernel[axis + 1 :]) % window.kernel[axis]
        block = blocks // math.prod(counts[axis + 1 :]) % counts[axis]
        place = block * window.strides[axis] + tap * window.dilations[axis] - window.before[axis]
        places, is_inside = places * extent + place, is_inside & (place >= 0) & (place < extent)
    shape = bounded([x.shape[0], x.shape[1] // taps, *extents])
    targets, terms = torch.where(is_inside, places, 0).reshape(-1), torch.where(is_inside, x, 0).flatten(1)
    return x.new_zeros(shape[0], shape[1] * area).index_add(1, targets, terms).view(shape)
