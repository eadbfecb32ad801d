"""Operators of xpuc's own, for what decompositions cannot say in ATen's. They are traced, and never run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("xpuc", "FRAGMENT")


def _define(schema: str, example: Callable[..., Tensor]) -> Callable[..., Tensor]:
    name = _LIBRARY.define(schema)
    torch.library.register_fake(f"xpuc::{name}", example, lib=_LIBRARY)
    operator: Callable[..., Tensor] = getattr(torch.ops.xpuc, name).default
    return operator


def _like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


random_bits = _define("random_bits(Tensor places, Tensor? state=None, int draw=0) -> Tensor", _like_first)
"""An int64 of random bits for each of `places`. The other two arguments are filled in after tracing."""

ITERATIONS = "iterations"
"""In the metadata of such a draw, the symbols that count the iterations of the loops around it."""

resized = _define("resized(Tensor x) -> Tensor", _like_first)
"""`x`, in a node whose example has other expressions for the same extents."""

checked = _define("checked(Tensor x, Tensor holds, str fault) -> Tensor", _like_first)
"""`x`, in a call that fails with the message `fault` unless all of `holds`, which broadcasts to it, does."""

put = _define("put(Tensor x, int[] dims, Tensor indices, Tensor values) -> Tensor", _like_first)
"""`x` with `values[i]` written at the place `indices[i]` along the rising axes `dims`.

`indices` has a column for each of `dims`. `values[i]` has the other axes of `x`. A write with an index out of
range, such as -1, is dropped without an error. The others must all name different places.
"""

put_in_order = _define(
    "put_in_order(Tensor x, int[] dims, Tensor indices, Tensor values, str? reduce, Tensor unordered)"
    " -> Tensor",
    _like_first,
)
"""As `put`, but `i` may have several axes, and writes along the first of them may name the same place.

The last then wins, unless they `reduce` by "sum", "prod", "amax" or "amin". `unordered` is the same result,
computed in a way that suits a device with many work-items. Each target keeps one of the two.
"""

fold_runs = _define(
    "fold_runs(Tensor unordered, Tensor rows, Tensor starts, Tensor ends, str reduce) -> Tensor", _like_first
)
"""For each int32 start and end, the reduction of those `rows`. The others are as for `put_in_order`."""

running_max = _define("running_max(Tensor x, int dim) -> Tensor", _like_first)
"""The largest element up to each place along an axis."""

routine_result = _define(
    "routine_result(str name, int[] options, Tensor[] inputs, Tensor[] results, int which) -> Tensor",
    lambda name, options, inputs, results, which: _like_first(results[which]),
)


def routine(name: str, inputs: list[Tensor], results: list[Tensor], *options: int) -> list[Tensor]:
    """What a function of `codegen.schedules.routines` gives. `results` lend their shapes and dtypes."""
    numbers = list(map(int, options))
    return [routine_result(name, numbers, inputs, results, which) for which in range(len(results))]


def _attended(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.shape[-1], dtype=torch.float32)


attention = _define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? bias, float scale, bool causal) -> Tensor",
    _attended,
)
"""What `root_ops.Attention` describes. The bias is float32, and the last axis of the others is static."""


expand_codes = _define(
    "expand_codes(Tensor[] tensors, int[] shape, str coding) -> Tensor",
    lambda tensors, shape, coding: tensors[0].new_empty(shape, dtype=torch.float32),
)
"""The weight that a `Coding`, given as JSON, describes. This one does run: `coded_weights` has the code."""


def _multiplied(x: Tensor, weights: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], weights.shape[-1], dtype=torch.float32)


chosen_mm = _define("chosen_mm(Tensor x, Tensor weights, Tensor choices) -> Tensor", _multiplied)
"""`torch.bmm(x, weights[choices])` in float32. The choices are int32, and in range."""

sorted_mm = _define("sorted_mm(Tensor x, Tensor weights, Tensor starts, Tensor ends) -> Tensor", _multiplied)
"""The rows from each int32 start to its end times that matrix of `weights`, in float32. They cover `x`."""


def _example_part(z: Tensor, which: int) -> Tensor:
    return z.new_empty_strided(z.shape, z.stride(), dtype=z.dtype.to_real())


def _example_join(real: Tensor, imag: Tensor) -> Tensor:
    return real.new_empty_strided(real.shape, real.stride(), dtype=real.dtype.to_complex())


# Both keep their operand's strides, which decide whether a later `reshape` is a view or a copy.

part = _define("part(Tensor z, int which) -> Tensor", _example_part)
"""The real (0) or the imaginary (1) part."""

join = _define("join(Tensor real, Tensor imag) -> Tensor", _example_join)
"""A complex tensor from parts of one shape and dtype."""


fourier = _define(
    "fourier(Tensor real, Tensor imag, SymInt count) -> Tensor",
    lambda real, imag, count: real.new_empty(real.shape[0], 2, count),
)
"""For each row, the two parts of the first `count` terms of its forward transform."""


def _int32_like_last(*operands: Any) -> Tensor:
    last = [each for each in operands if isinstance(each, Tensor)][-1]
    return last.new_empty(last.shape, dtype=torch.int32)


place_of = _define("place_of(Tensor index, SymInt extent, bool from_end) -> Tensor", _int32_like_last)
"""Where each index points along an axis, or -1 in a call that fails because it is out of range."""

count_true = _define(
    "count_true(Tensor mask) -> Tensor", lambda mask: mask.new_empty(*mask.shape[:-1], 1, dtype=torch.int32)
)
"""Along the last axis, which it keeps. ATen would count in int64."""

count_below = _define("count_below(Tensor keys, Tensor probes, bool inclusive) -> Tensor", _int32_like_last)
"""How many of the sorted signed integers in its row of `keys` are below each probe, or equal to it too."""

merge_runs = _define("merge_runs(Tensor keys, int width) -> Tensor", _int32_like_last)
"""Where in its row each key comes from when sorted runs of `width` are merged in pairs, stably."""


def _correlated(grad: Tensor, image: Tensor, window: list[int], per_sample: bool, *_: Any) -> Tensor:
    return grad.new_empty(*grad.shape[0 if per_sample else 1 : 3], *window, image.shape[2])


correlate = _define(
    "correlate(Tensor grad, Tensor image, SymInt[] window, bool per_sample, SymInt[] stride,"
    " SymInt[] dilation) -> Tensor",
    _correlated,
)
"""For each place in the window, the sum of the products of `grad` and `image`, which is already padded.

Both are `[batch, group, channel, *places]`. The result is `[group, grad's channel, *window, image's
channel]`, after the batch if the sums are `per_sample`.
"""


def _routed(grad: Tensor, indices: Tensor, extents: list[int], *_: Any) -> Tensor:
    return grad.new_empty(*grad.shape[: -len(extents)], *extents)


route = _define(
    "route(Tensor grad, Tensor indices, SymInt[] extents, SymInt[] taps, SymInt[] stride, SymInt[] padding)"
    " -> Tensor",
    _routed,
)
"""Each place of a plane of these extents sums the elements of `grad` whose index names it.

Along each axis it looks at `taps` of them, from `(place + padding) // stride` on.
"""
