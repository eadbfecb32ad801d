"""Attention with both products on XMX, as Intel's machine code on the emulator."""

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

from tests.helpers.tiles import force_attention_tile
from tests.helpers.xmx import assert_on_xmx, listings

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
on_both = pytest.mark.parametrize("target", ["dg2", "bmg"])


def operands(rows, keys, depth, columns=None, heads=2, shared=None, dtype=torch.float16):
    shapes = (heads, rows, depth), (shared or heads, keys, depth), (shared or heads, keys, columns or depth)
    return [torch.randn(1, *shape).to(dtype) for shape in shapes]


def check(function, inputs, target, **options):
    return assert_on_xmx(function, inputs, target, tolerance=TOLERANCES[inputs[0].dtype], **options)


@pytest.mark.sweep(every=7)
@on_both
@pytest.mark.parametrize(
    ("depth", "columns"), [(64, 64), (20, 7), (32, 32), (80, 80), (128, 128), (512, 512)]
)
def test_plain_and_causal_grouped_heads(target, depth, columns):
    def function(*inputs):
        return attend(*inputs, enable_gqa=True), attend(*inputs, is_causal=True, enable_gqa=True)

    artifact = check(function, operands(45, 75, depth, columns, shared=1), target)
    assert ["dpas" in text for text in listings(artifact, "attention")] == [True, True]


@pytest.mark.sweep(every=4)
@on_both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_masks_that_hide_whole_rows_and_blocks(target, dtype):
    def function(query, key, value, mask, bias):
        return attend(query, key, value, mask), attend(query, key, value, bias)

    mask = torch.rand(37, 150) < 0.7
    mask[0], mask[1, :140], mask[2, 3:] = False, False, False
    bias = torch.randn(37, 150).to(dtype).masked_fill(~mask, torch.finfo(dtype).min)
    bias[0, 77], bias[3], bias[4, 135], bias[5, 3] = 0, -torch.inf, 6e4, torch.nan
    check(function, [*operands(37, 150, 64, dtype=dtype), mask, bias], target)


@pytest.mark.slow
@on_both
def test_scales_and_scores_of_any_size(target):
    """In the second head each block of keys has a new peak, and in the first none has."""

    def function(*inputs):
        return tuple(
            attend(*inputs, scale=scale, is_causal=scale == -0.3) for scale in (-0.3, -0.1, 0.0, 4.0)
        )

    query, key, value = operands(70, 200, 32)
    query[..., 0], key[0, 0, :, 0], key[0, 1, :, 0] = 4, -torch.arange(200), torch.arange(200)
    check(function, [query, key, value], target)


@pytest.mark.slow
@on_both
@pytest.mark.parametrize(("teams", "high", "keys"), [(1, 1, 16), (2, 2, 16), (4, 1, 64), (16, 1, 64)])
def test_tiles(target, teams, high, keys, monkeypatch):
    def function(*inputs):
        return attend(*inputs), attend(*inputs, is_causal=True)

    force_attention_tile(
        monkeypatch, teams=teams, patch_rows=high * (8 if target == "dg2" else 16), keys=keys
    )
    texts = listings(check(function, operands(150, 141, 32, heads=1), target), "attention")
    assert sum("dpasw" in text for text in texts) == (target == "dg2" and teams > 1)


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("is_causal", [False, True])
def test_dynamic_lengths(target, is_causal):
    rows, keys = Dim("rows"), Dim("keys")
    check(
        lambda *inputs: attend(*inputs, is_causal=is_causal),
        operands(25, 27, 64),
        target,
        dynamic_shapes=({2: rows}, {2: keys}, {2: keys}),
        further_inputs=[operands(*sizes, 64) for sizes in ((1, 1), (33, 129), (130, 2), (64, 64))],
    )
