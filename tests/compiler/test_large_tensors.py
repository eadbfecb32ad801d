"""Tensors beyond one allocation or 32-bit indices. Most tests lower the limit in place of being large."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import xpuc
from tests.helpers.eager import TARGETS, assert_matches_eager, load
from xpuc.format.sizes import evaluate, symbols_in

LIMIT = 2**16


def parts_of(artifact, name):
    return [each.part for each in artifact.manifest.variants[0].buffers if each.name == name and each.part]


def assert_fits(artifact, limit=LIMIT):
    for variant in artifact.manifest.variants:
        sizes = [evaluate(each.nbytes, {}) for each in variant.buffers if not symbols_in(each.nbytes)]
        assert max(sizes) <= limit


def assert_splits(model, *inputs, targets=("cpu",), **options):
    artifact = assert_matches_eager(model, *inputs, targets=targets, max_allocation=LIMIT, **options)
    assert_fits(artifact)
    return artifact


class Tied(nn.Module):
    def __init__(self, words=1000, width=64):
        super().__init__()
        self.table, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


IDS = torch.tensor([0, 127, 128, 255, 256, 511, 512, 999])


def test_a_tied_table_is_split_and_stays_one_weight(tmp_path):
    model = Tied()
    artifact = assert_splits(model, IDS, targets=TARGETS)
    assert len(parts_of(artifact, "table.weight")) == 8
    assert {each.name: each.shape for each in artifact.manifest.weights}["table.weight"] == (1000, 64)

    artifact.save(tmp_path / "model.xpu", external_weights=True)
    other = Tied()
    with xpuc.load_compiled(tmp_path / "model.xpu", "cpu") as run:
        np.testing.assert_array_equal(run.state_dict()["head.weight"], model.head.weight.detach())
        with pytest.raises(xpuc.XpucError, match="out of range"):
            run(IDS + 1)
    with xpuc.load_compiled(tmp_path / "model.xpu", "cpu", weights=other.state_dict()) as run:
        torch.testing.assert_close(run(IDS), other(IDS), atol=1e-4, rtol=1e-5)


class Uses(nn.Module):
    """A weight that is read in every way, along its cut and across it."""

    def __init__(self, uses):
        super().__init__()
        self.w, self.uses = nn.Parameter(torch.randn(600, 48)), uses

    def forward(self, x, ids):
        return self.uses(self.w, x, ids)


USES = {
    "products": lambda w, x, ids: (x @ w, w.T @ x[0], x[:, :200] @ w[150:350], x[:, :300] @ w[::2]),
    "reductions": lambda w, x, ids: (w.sum(), w.var(0), w.argmax(0), w.argmin(), w.max(1), w.logsumexp(0)),
    "lookups": lambda w, x, ids: (w[ids], w[-1 - ids], w[ids, ids % 48], w[:, ids % 48], w[300], w[599, 2]),
    "views": lambda w, x, ids: (
        x[:, :400] @ w.view(400, 72),
        x @ functional.pad(w, (1, 2)),
        x @ functional.pad(w, (0, 0, 3, -3)),
        x @ torch.cat([w, -w], 1),
        x @ w.flip(0),
    ),
    "scans": lambda w, x, ids: (x @ w.cumsum(1), x @ w.softmax(0), x @ w.softmax(1), x @ w.triu(-300)),
}


@pytest.mark.parametrize(
    "uses", [name if name == "products" else pytest.param(name, marks=pytest.mark.slow) for name in USES]
)
def test_a_split_weight_can_be_read_in_any_way(uses):
    targets = ["cpu"] if uses == "products" else TARGETS
    assert_splits(Uses(USES[uses]), torch.randn(5, 600), torch.tensor([0, 128, 599]), targets=targets)


class Cache(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.register_buffer("cache", torch.randn(shape))

    def forward(self, rows, places):
        self.cache.index_copy_(1, places, rows)
        return functional.scaled_dot_product_attention(rows[None], self.cache[None], self.cache[None])


@pytest.mark.parametrize("heads", [4, pytest.param(1, marks=pytest.mark.slow)])
def test_split_state_is_written_in_place_and_can_be_reset(heads):
    model, places = Cache(heads, 1600 // heads, 16), torch.tensor([0, 1600 // heads - 1, 256])
    rows = torch.randn(heads, 3, 16)
    artifact = assert_splits(model, rows, places, further_inputs=[(-rows, places.flip(0))])
    assert {part.axis for part in parts_of(artifact, "cache")} == {0 if heads > 1 else 1}
    assert all(each.state == each.source for each in artifact.manifest.variants[0].programs["main"].updates)
    with load(artifact, "cpu") as run:
        run(rows, places)
        run.reset()
        np.testing.assert_array_equal(run.state_dict()["cache"], model.cache)


class Written(nn.Module):
    def __init__(self):
        super().__init__()
        for name in "abcd":
            self.register_buffer(name, torch.randn(600, 48))

    def forward(self, x, ids):
        self.a[120:140] = x[:1]
        self.b[:, 5] = self.a[:, 7]
        self.c.index_add_(0, ids, x)
        self.d.mul_(0.5).add_(self.c)
        return self.d[ids]


@pytest.mark.slow
def test_split_state_can_be_written_in_any_way():
    assert_splits(Written(), torch.randn(40, 48), torch.arange(40) * 77 % 300 * 2, targets=TARGETS)


@pytest.mark.slow
def test_large_intermediates_are_split():
    def losses(x, w, labels, image, filters):
        hidden = functional.conv2d(image, filters, padding=1).relu()
        return (
            functional.cross_entropy(x @ w, labels),
            ((x @ w).softmax(-1) @ w.T, (x @ w).argmax(0)),
            functional.conv2d(hidden, filters.transpose(0, 1), padding=1),
        )

    inputs = torch.randn(100, 8), torch.randn(8, 200), torch.arange(100)
    assert_splits(
        losses, *inputs, torch.randn(1, 2, 24, 24), torch.randn(32, 2, 3, 3), targets=["cpu", "vulkan"]
    )


@pytest.mark.slow
def test_logits_stay_in_parts_where_a_call_could_make_them_too_large():
    class Loss(Tied):
        def forward(self, ids):
            return functional.cross_entropy(super().forward(ids) / 20, ids.flip(0))

    assert_splits(
        Loss(), IDS, dynamic_shapes=({0: Dim("n", max=100)},), further_inputs=[(torch.arange(100),)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["int8", "int4", "w4a8"])
def test_a_quantized_weight_is_split_as_it_is_stored(quantize):
    model = nn.Sequential(Tied(1000, 256), nn.Linear(1000, 300))
    split, whole = (
        xpuc.compile(model, (IDS[:3],), targets=TARGETS, quantize=quantize, max_allocation=limit)
        for limit in (LIMIT, None)
    )
    assert_fits(split)
    assert split.manifest.weights == whole.manifest.weights
    for target in TARGETS:
        with load(split, target) as ours, load(whole, target) as theirs:
            torch.testing.assert_close(ours(IDS[5:]), theirs(IDS[5:]), atol=1e-3, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_narrowed_weight_is_split_by_its_stored_size(precision):
    targets = [*TARGETS, "dg2"]
    artifact = assert_splits(Tied(), IDS, precision=precision, targets=targets)
    assert len(parts_of(artifact, "table.weight")) == 4


def test_a_model_that_fits_is_left_as_it_is(tmp_path):
    for name, limit in ("a", None), ("b", 1008 * 64 * 4):
        xpuc.compile(
            Tied().requires_grad_(False).apply(_ones), (IDS,), targets=["cpu"], max_allocation=limit
        ).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def _ones(module):
    for each in module.parameters():
        each.fill_(1)
