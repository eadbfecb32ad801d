"""Attention as one kernel, in each of its schedules."""

import math
from functools import partial

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

from tests.helpers import vulkan
from tests.helpers.eager import TARGETS, assert_matches_eager, assert_same, compile_checked
from tests.helpers.tiles import force_attention_tile, launched
from xpuc.format.sizes import evaluate


def operands(rows, keys, depth, columns, heads=(2,), shared=None, dtype=torch.float32):
    shapes = ((*heads, rows, depth), (*(shared or heads), keys, depth), (*(shared or heads), keys, columns))
    return [torch.randn(shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("rows", "keys", "depth", "columns", "launches"), [(37, 150, 70, 67, 1), (3, 601, 21, 130, 2)]
)
def test_odd_sizes_under_a_mask_that_hides_whole_rows_and_blocks(rows, keys, depth, columns, launches):
    mask = torch.rand(rows, keys) < 0.7
    mask[0], mask[1, :140] = False, False
    assert_matches_eager(attend, *operands(rows, keys, depth, columns), mask, launches=launches)


@pytest.mark.parametrize(("rows", "keys"), [(70, 50), (2, 9)])
def test_causal_with_grouped_queries(rows, keys):
    function = partial(attend, is_causal=True, enable_gqa=True, scale=0.3)
    assert_matches_eager(function, *operands(rows, keys, 64, 64, (2, 6), (2, 2)), launches=1)


@pytest.mark.parametrize("rows", [1, 20])
def test_extreme_scores(rows):
    query, key, value = operands(rows, 140, 8, 8, (4,))
    bias = torch.zeros(4, 1, 140)
    bias[0], bias[1, :, 135], bias[2, :, 3], bias[3] = torch.finfo().min, 1e30, math.nan, torch.arange(140.0)
    assert_matches_eager(attend, query, key, value, bias, launches=1, tolerance=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_with_an_epilogue(dtype):
    def function(query, key, value):
        return attend(query, key, value).transpose(0, 1).flatten(1) * 2

    assert_matches_eager(function, *operands(40, 70, 64, 64, dtype=dtype), launches=1)


@pytest.mark.sweep(every=5)
@pytest.mark.parametrize("items", [64, 128, 256])
@pytest.mark.parametrize(("patch_rows", "keys"), [(4, 32), (4, 64), (8, 32)])
def test_every_tile_without_a_matrix_unit(items, patch_rows, keys, monkeypatch):
    force_attention_tile(monkeypatch, group_size=items, patch_rows=patch_rows, keys=keys)
    inputs = operands(45, 150, 24, 40, dtype=torch.float16)
    [variant] = assert_matches_eager(attend, *inputs, targets=["intel-gpu"]).manifest.variants
    assert variant.kernels[0].schedule.endswith(f" rows by {keys} keys in {items} patches")


def test_dynamic_lengths():
    rows, keys = Dim("rows"), Dim("keys")
    assert_matches_eager(
        attend,
        *operands(5, 7, 32, 32),
        dynamic_shapes=({1: rows}, {1: keys}, {1: keys}),
        further_inputs=[operands(*sizes, 32, 32) for sizes in ((1, 1), (33, 129), (64, 2))],
        launches=1,
    )


def test_memory_is_linear_in_the_length():
    def padded_and_causal(x, padding):
        places = torch.arange(x.shape[2])
        return attend(x, x, x, (places <= places[:, None]) & padding[:, None, None])

    length = Dim("length")
    artifact = compile_checked(
        padded_and_causal,
        torch.randn(2, 3, 9, 16),
        torch.ones(2, 9, dtype=torch.bool),
        dynamic_shapes=({2: length}, {1: length}),
        targets=TARGETS[:1],
    )
    (variant,) = artifact.manifest.variants
    short, long = (
        sum(evaluate(each.nbytes, {"length": n}) for each in variant.buffers) for n in (1000, 10_000)
    )
    assert long <= 10 * short


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(("depth", "columns"), [(32, 32), (70, 20)])
def test_cooperative_matrices(depth, columns, tmp_path):
    inputs = *operands(21, 150, depth, columns), torch.rand(21, 150) < 0.7
    artifact = compile_checked(attend, *inputs, targets=["vulkan-lavapipe"], precision="fp16")
    assert launched(artifact.manifest.variants[0])[-1].schedule.endswith("matrix unit")
    assert_same(vulkan.run_with_matrices(artifact, inputs, tmp_path), (attend(*inputs),), tolerance=4e-3)


def test_a_static_mask_over_a_window_whose_size_is_dynamic_only_in_name():
    def windowed(x, bias):
        window = x[:, :, : min(x.shape[2], 4) ** 2]
        return torch.nn.functional.scaled_dot_product_attention(window, window, window, bias * 2)

    first, other = ((torch.randn(2, 3, length, 8), torch.randn(2, 3, 16, 16)) for length in (20, 24))
    sizes = [{2: torch.export.Dim.AUTO}, None]
    assert_matches_eager(windowed, *first, dynamic_shapes=sizes, further_inputs=[other], targets=["cpu"])
