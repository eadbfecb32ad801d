"""Reads and writes through indices and masks, and overlap-add."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._meta_registrations import meta_embedding_bag
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.decompositions.rules import Rule, Unsupported, aten, composite_rule, rule, widen
from xpuc.compiler.frontend.decompositions.scatter import fold_runs, put
from xpuc.compiler.frontend.decompositions.selections import count_nonzeros, is_mask, without_masks
from xpuc.compiler.frontend.primitives import checked
from xpuc.compiler.frontend.tracing.host import read

_SUM, _MAX = 0, 2
"""ATen's codes for two modes of `embedding_bag`."""

_LEAST_COVER = 1e-11
"""Of the sum of the squared windows at a sample, below which eager raises an error."""


@rule(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten()[index.flatten()].reshape(index.shape)


@rule(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    """PyTorch lets a tensor with no axes stand for one with a single element."""
    if x.ndim and index.ndim:
        return NotImplemented
    return x.flatten().index_select(0, index.flatten()).reshape(index.shape)


@rule(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    return NotImplemented if x.ndim else x.reshape(1).index_select(0, index).reshape(())


@composite_rule(aten.one_hot.default)
def one_hot(labels: Tensor, num_classes: int = -1) -> Any:
    if num_classes == -1:
        num_classes = read(labels.clamp(min=0).amax() + 1, 1)
    labels = checked(labels, (labels >= 0) & (labels < num_classes), "class label out of range")
    return (labels.unsqueeze(-1) == torch.arange(num_classes, device=labels.device)).long()


def _refusing_negatives(operator: Any) -> Rule:
    def write(x: Tensor, dim: int, index: Tensor, *args: Any, **options: Any) -> Any:
        return operator(x, dim, checked(index, index >= 0, "index out of range"), *args, **options)

    return write


# PyTorch decomposes these into `index_put`, in which a negative index counts from the end.
for _name in ("index_add", "index_add_", "index_copy", "index_copy_"):
    composite_rule(getattr(aten, _name).default)(_refusing_negatives(getattr(aten, _name).default))


@composite_rule(aten.embedding_bag.default, aten.embedding_bag.padding_idx)
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, None, None, None]:
    """torch-mlir's own ignores the weights and the padding. The other results serve only gradients."""
    rows = widen(aten.embedding(table, indices))
    if per_sample_weights is not None:
        rows = rows * widen(per_sample_weights)[:, None]
    bounds = (
        offsets if include_last_offset else torch.cat([offsets, offsets.new_full((1,), indices.shape[0])])
    )
    if padding_idx is None:
        counts = bounds.diff()[:, None]
    else:
        is_kept = (indices != padding_idx % table.shape[0])[:, None]
        rows = torch.where(is_kept, rows, -math.inf if mode == _MAX else 0)
        counts = fold_runs(is_kept.int(), bounds, "sum")
    bags = fold_runs(rows, bounds, "amax" if mode == _MAX else "sum")
    if mode != _SUM:
        bags = torch.where(counts > 0, bags if mode == _MAX else bags / counts, 0)
    return bags.to(table.dtype), None, None, None


@rule(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag_for_gradients(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    """Of the further results, the gradient's rule reads only the row of each maximum, or -1 for none."""
    arguments = table, indices, offsets, scale_grad_by_freq, mode, sparse, weights, include_last_offset
    bags = embedding_bag(*arguments, padding_idx if padding_idx >= 0 else None)[0]
    others = list(map(torch.zeros_like, meta_embedding_bag(*arguments, padding_idx)[1:]))
    if mode == _MAX:
        bag, counts = _bags_of(indices, offsets, bags.shape[0], padding_idx)
        is_best = (aten.embedding(table, indices) == _padded(bags)[bag]) & counts[:, None]
        places, end = torch.arange(indices.shape[0])[:, None], indices.shape[0]
        firsts = places.new_full((bags.shape[0] + 1, bags.shape[1]), end)
        firsts = firsts.scatter_reduce(
            0, bag[:, None].expand_as(is_best), torch.where(is_best, places, end), "amin"
        )
        others[2] = aten.constant_pad_nd(indices, [0, 1], -1)[firsts[:-1]]
    return bags, *others


def _bags_of(indices: Tensor, offsets: Tensor, bags: int, padding_idx: int) -> tuple[Tensor, Tensor]:
    """The bag of each index, which is one past the last if it has none, and whether the index counts."""
    bag = torch.searchsorted(offsets.long(), torch.arange(indices.shape[0]), right=True) - 1
    return bag, (bag < bags) & (indices != padding_idx)


def _padded(bags: Tensor) -> Tensor:
    return torch.nn.functional.pad(bags, (0, 0, 0, 1))


@rule(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _bags: Tensor,
    _sizes: Tensor,
    best: Tensor,
    rows: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding_idx: int = -1,
) -> Tensor:
    if sparse or scale_grad_by_freq:
        raise Unsupported("its gradient is not supported with sparse=True or scale_grad_by_freq=True")
    table = widen(grad).new_zeros(rows, grad.shape[1])
    if mode == _MAX:
        shares = torch.where(best >= 0, widen(grad), 0)
        return table.scatter_add(0, best.clamp(min=0).long(), shares).to(grad.dtype)
    bag, counts = _bags_of(indices, offsets, grad.shape[0], padding_idx)
    shares = _padded(widen(grad))
    if mode != _SUM:
        shares = shares / bag.new_zeros(shares.shape[0]).scatter_add(0, bag, counts.long())[:, None]
    shares = shares[bag] if weights is None else shares[bag] * weights[:, None]
    return table.index_put((indices,), torch.where(counts[:, None], shares, 0), True).to(grad.dtype)


@rule(aten._embedding_bag_per_sample_weights_backward.default)
def embedding_bag_weights_backward(
    grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, _: Tensor, mode: int, padding_idx: int = -1
) -> Tensor:
    bag, counts = _bags_of(indices, offsets, grad.shape[0], padding_idx)
    products = _padded(widen(grad))[bag] * aten.embedding(table, indices)
    return torch.where(counts, products.sum(1), 0).to(grad.dtype)


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    (first, mask), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if others or not is_mask(mask):
        return put(x, without_masks(x, indices), values, accumulate)
    trailing = x.ndim - first - mask.ndim
    values = values.to(x.dtype).reshape(values.shape[max(values.ndim - first - 1 - trailing, 0) :])
    values = values[(None,) * (first + 1 + trailing - values.ndim)]
    if statically_known_true(values.shape[first] == 1):
        values = values.unflatten(first, [1] * mask.ndim)
    else:
        torch._check(values.shape[first] == count_nonzeros(mask))
        values = _spread(values, first, mask)
    chosen = mask.bool().reshape(*mask.shape, *[1] * trailing)
    return torch.where(chosen, x + values if accumulate else values, x)


def _spread(values: Tensor, dim: int, mask: Tensor) -> Tensor:
    """The mask's axes take the place of `dim`, and its nth true element gets the nth of the values.

    Too few values show as an index out of range. The padding is what the other places read.
    """
    flat = mask.flatten() != 0
    places = torch.where(flat, flat.cumsum(0, dtype=torch.int32), 0)
    padded = aten.constant_pad_nd(values, [0, 0] * (values.ndim - 1 - dim) + [1, 0])
    taken: Tensor = padded.index_select(dim, places)
    return taken.reshape((*values.shape[:dim], *mask.shape, *values.shape[dim + 1 :]))


@rule(aten.slice_scatter.default)
def slice_scatter(x: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:
    """Writing all of a tensor, as `x[:] = y` does, needs nothing of the old one."""
    return values.to(x.dtype).clone() if str(values.shape) == str(x.shape) else NotImplemented


@rule(aten.diagonal_scatter.default)
def diagonal_scatter(x: Tensor, values: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    planes = x.movedim((dim1, dim2), (-2, -1))
    steps = torch.arange(values.shape[-1], device=x.device)
    indices = [*[None] * (x.ndim - 2), steps + max(-offset, 0), steps + max(offset, 0)]
    return index_put(planes, indices, values).movedim((-2, -1), (dim1, dim2))


@rule(aten.put.default)
def put_flat(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).reshape(x.shape)


@rule(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return torch.where(mask, _spread(source.flatten(), 0, mask), x)


@rule(aten.nonzero_static.default)
def first_nonzeros(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if x.ndim == 0 or statically_known_true(x.numel() == 0):
        return x.new_full((size, x.ndim), fill_value, dtype=torch.int64)
    numbers = torch.arange(size, device=x.device)
    places = torch.searchsorted((x != 0).flatten().cumsum(0), numbers, right=True)
    indices = [places // math.prod(x.shape[axis + 1 :]) % extent for axis, extent in enumerate(x.shape)]
    return torch.where(places[:, None] < x.numel(), torch.stack(indices, 1), fill_value)


@rule(aten.embedding_renorm.default)
def limit_used_rows(table: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    used = table.new_zeros(table.shape[0], 1, dtype=torch.bool).index_fill(0, indices.flatten(), True)
    norms = torch.linalg.vector_norm(widen(table), norm_type, 1, keepdim=True)
    return torch.where(
        used & (norms > max_norm), (table * (max_norm / (norms + 1e-7))).to(table.dtype), table
    )


@rule(aten.segment_reduce.default)
def reduce_segments(
    x: Tensor,
    reduce: str,
    *,
    lengths: Any = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: Any = None,
    **_: Any,
) -> Tensor:
    axis %= x.ndim
    bounds = aten.constant_pad_nd(lengths.cumsum(-1), [1, 0]) if offsets is None else offsets.long()
    count, after = bounds.shape[-1] - 1, (..., *[None] * (x.ndim - axis - 1))
    places = torch.arange(x.shape[axis], device=x.device).expand(x.shape[: axis + 1])
    # A segment at each end takes the elements that belong to none.
    segments = torch.searchsorted(bounds, places, right=True)[after].expand(x.shape)
    name, neutral = _SEGMENT_REDUCTIONS[reduce]
    start = widen(x).new_full(
        (*x.shape[:axis], count + 2, *x.shape[axis + 1 :]), neutral if initial is None else initial
    )
    totals = start.scatter_reduce(axis, segments, widen(x), name).narrow(axis, 1, count)
    if reduce == "mean":
        totals = totals / bounds.diff()[after].clamp(min=int(initial is not None))
    return totals.to(x.dtype)


_SEGMENT_REDUCTIONS = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


# Adding up windows where they overlap, which ends `istft`. PyTorch's own rule is a scatter.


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
