"""Attention with few rows: heads that share their keys, and keys that are split among work-groups."""

import math
from functools import partial

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

from tests.compiler.operators.test_attention import operands
from tests.helpers.eager import assert_matches_eager
from xpuc.format.sizes import evaluate

grouped = partial(attend, enable_gqa=True)


def schedules(artifact):
    return [[kernel.schedule for kernel in variant.kernels] for variant in artifact.manifest.variants]


def test_a_growing_cache_is_merged_only_once_it_is_long():
    def step(query, key, value, mask):
        return grouped(query, key, value, mask).transpose(1, 2).flatten(2) + 1

    def inputs(keys):
        return *operands(1, keys, 64, 64, (1, 6), (1, 2), torch.float16), torch.rand(1, keys) < 0.8

    keys = Dim("keys")
    artifact = assert_matches_eager(
        step,
        *inputs(700),
        dynamic_shapes=(None, {2: keys}, {2: keys}, {1: keys}),
        further_inputs=[inputs(each) for each in (1, 128, 257, 9001)],
        launches=2,
    )
    for variant in artifact.manifest.variants:
        merge = variant.programs["main"].launches[1]
        assert [evaluate(merge.groups[0], {"keys": each}) > 0 for each in (128, 4096)] == [False, True]


def test_heads_share_keys_only_if_all_that_they_read_is_the_same():
    def function(query, key, value):
        heads = torch.arange(4)[:, None, None]
        key, value = (each.repeat_interleave(2, 0) for each in (key, value))
        tiled = torch.cat([key[:1].expand(1, -1, -1), key[2:3].expand(3, -1, -1)])
        return attend(query, key, value), attend(query, key, value * heads), attend(query, tiled, value)

    artifact = assert_matches_eager(function, *operands(1, 40, 8, 8, (4,), (2,)), targets=["cpu", "vulkan"])
    for each in schedules(artifact):
        assert [name.split()[1] for name in each if name.startswith("attention")] == ["2", "1", "1"]


def test_splits_that_are_masked_or_extreme():
    bias = torch.zeros(6, 1, 1500)
    bias[0], bias[1, :, :1400], bias[2, :, 700] = -math.inf, -math.inf, math.nan
    bias[3], bias[4, :, 1499], bias[5] = torch.finfo().min, 1e30, torch.arange(1500.0) / 10
    assert_matches_eager(grouped, *operands(1, 1500, 8, 8, (6,), (3,)), bias, launches=2, tolerance=1e-4)


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize(
    ("rows", "keys", "depth", "columns", "heads", "shared", "dtype"),
    [
        (3, 801, 21, 130, (2, 7), (2, 1), torch.float32),
        (4, 600, 80, 40, (10,), (2,), torch.bfloat16),
        (1, 533, 512, 512, (8,), (1,), torch.float16),
        (1, 700, 128, 128, (3, 2), (3, 2), torch.float16),
        (2, 550, 1, 3, (2,), (1,), torch.float32),
        (1, 500, 36, 100, (71,), (1,), torch.float16),
    ],
)
def test_any_shape(rows, keys, depth, columns, heads, shared, dtype):
    bias = torch.randn(*heads, rows, keys).to(dtype)
    assert_matches_eager(
        grouped, *operands(rows, keys, depth, columns, heads, shared, dtype), bias, launches=2
    )


@pytest.mark.slow
def test_dynamic_batch_and_rows():
    batch, rows, keys = Dim("batch"), Dim("rows", max=4), Dim("keys")
    sizes = ((1, 1, 900), (40, 4, 300), (2, 3, 5))
    assert_matches_eager(
        grouped,
        *operands(3, 9, 16, 16, (2, 4), (2, 2)),
        dynamic_shapes=({0: batch, 2: rows}, {0: batch, 2: keys}, {0: batch, 2: keys}),
        further_inputs=[operands(m, n, 16, 16, (b, 4), (b, 2)) for b, m, n in sizes],
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", ["dg2", "bmg"])
def test_arcs_machine_code_is_right_and_does_not_spill(target):
    def function(*groups):
        return [grouped(*each) for each in groups]

    groups = [
        operands(1, 300, 128, 128, (8,), (2,), torch.float16),
        operands(1, 300, 128, 128, (8,), (8,), torch.float16),
        operands(1, 300, 64, 64, (2,), (1,), torch.bfloat16),
        operands(3, 70, 80, 80, (3,), (1,)),
    ]
    [variant] = assert_matches_eager(function, *groups, targets=[target]).manifest.variants
    assert {kernel.native.spill_bytes for kernel in variant.kernels} == {0}
