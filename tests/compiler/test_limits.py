"""Tensors beyond one allocation or 32-bit indices. Most tests lower the limit in place of being large."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import xpuc
from tests.helpers.adapters import save_adapter
from tests.helpers.archives import set_in_manifest
from tests.helpers.c_twins import compared, twinning
from tests.helpers.coded import Layers
from tests.helpers.eager import TARGETS, assert_matches_eager, load
from tests.helpers.training import assert_same_state, eager_step
from tests.pipelines.language import families
from xpuc.format import weight_store
from xpuc.format.manifest import Buffer, Part, Program
from xpuc.format.sizes import evaluate, symbols_in
from xpuc.support import open_files
from xpuc.tools.verify import VerifyOptions, verify

LIMIT = 2**16


def parts_of(artifact, name):
    return [each.part for each in artifact.manifest.variants[0].buffers if each.name == name and each.part]


def assert_fits(artifact, limit=LIMIT, **symbols):
    """Of the buffers whose sizes `symbols` decide, and that a call with those uses."""
    for variant in artifact.manifest.variants:
        unused = set()
        for program in variant.programs.values():
            if program.splits[1:]:
                (branch,), (own, _) = program.instructions, program.splits
                unused |= Program(branch.then, splits=(own,)).named_buffers()
        used = (each for n, each in enumerate(variant.buffers) if n not in unused or each.kind != "arena")
        assert all(
            evaluate(each.nbytes, symbols) <= limit
            for each in used
            if symbols_in(each.nbytes) <= set(symbols)
        )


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
    artifact = assert_splits(model, IDS)
    assert len(parts_of(artifact, "table.weight")) == 8
    assert {each.name: each.shape for each in artifact.manifest.weights}["table.weight"] == (1000, 64)
    # By this an earlier reader skips the variant.
    assert "weight-parts" in artifact.manifest.variants[0].features

    artifact.save(tmp_path / "model.xpu", external_weights=True)
    other = Tied()
    with xpuc.load_compiled(tmp_path / "model.xpu", "cpu") as run:
        np.testing.assert_array_equal(run.state_dict()["head.weight"], model.head.weight.detach())
        with pytest.raises(xpuc.XpucError, match="out of range"):
            run(IDS + 1)
    with xpuc.load_compiled(tmp_path / "model.xpu", "cpu", weights=other.state_dict()) as run:
        torch.testing.assert_close(run(IDS), other(IDS), atol=1e-4, rtol=1e-5)

    place = next(n for n, each in enumerate(artifact.manifest.variants[0].buffers) if each.part)
    for field, value in ("stop", 1001), ("axis", 2), ("start", -1):
        artifact.save(tmp_path / "damaged.xpu")
        set_in_manifest(tmp_path / "damaged.xpu", f"variants.0.buffers.{place}.part.{field}", value)
        with pytest.raises(xpuc.XpucError, match=r"a part of 'table\.weight' lies outside it"):
            xpuc.Artifact.load(tmp_path / "damaged.xpu")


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


@pytest.mark.slow
@pytest.mark.parametrize("uses", USES)
def test_a_split_weight_can_be_read_in_any_way(uses):
    assert_splits(Uses(USES[uses]), torch.randn(5, 600), torch.tensor([0, 128, 599]), targets=TARGETS)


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


def test_a_model_that_just_fits_is_left_as_it_is(tmp_path):
    model = Tied()
    for name, limit in ("a", None), ("b", 1008 * 64 * 4):
        xpuc.compile(model, (IDS,), targets=["cpu"], max_allocation=limit).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.slow
def test_a_weight_that_fits_only_without_the_padding_of_its_panels_is_split():
    limit = 1000 * 64 * 4
    assert_fits(assert_matches_eager(Tied(), IDS, targets=["cpu"], max_allocation=limit), limit)


@pytest.mark.slow
def test_weights_that_arrive_as_codes_are_split():
    kinds = ["4 bits in blocks", "6 bits in blocks", "4 bits with zeros", "float8_e4m3fn"]
    # The first is cut between its rows. The second has too few, and is cut along its groups.
    assert_splits(Layers(kinds, 512, 300), torch.randn(1, 512), torch.randn(9, 512), tolerance=1e-4)
    assert_splits(Layers(kinds[1:3], 2**14, 10), torch.randn(1, 2**14), tolerance=1e-4)


@pytest.mark.slow
def test_a_split_weight_serves_in_branches_and_loops():
    def uses(w, x, ids):
        def step(count, y):
            return count + 1, functional.linear((y @ w).tanh(), w) / 50

        chosen = torch.cond(x.sum() > 0, lambda x: x @ w, lambda x: x[:, :48] + w[ids[:1]], (x,))
        return chosen, torch.while_loop(lambda count, y: count < 2, step, (ids[0] * 0, x))[1]

    x, ids = torch.rand(2, 600) / 20, torch.tensor([599])
    assert_splits(Uses(uses), x, ids, further_inputs=[(-x, ids)], tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_split_parameters_are_trained(target):
    model, labels, loss = Tied(300), IDS.flip(0) % 300, functional.cross_entropy
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), (IDS % 300, labels)
    artifact = xpuc.compile_training(
        model, loss, optimizer, batch[:1], labels, targets=[target], max_allocation=LIMIT
    )
    assert_fits(artifact)
    with load(artifact, target) as step:
        for _ in range(2):
            torch.testing.assert_close(step(*batch), eager_step(model, loss, optimizer, *batch))
        assert_same_state(step, model)


def generate(source, device, **options):
    with xpuc.load_language_model(source, device, **options) as model:
        generations = [model.generate("Hello there", max_new_tokens=12, num_beams=n) for n in (1, 2)]
        assert all("".join(each) for each in generations)
    return [each.tokens for each in generations]


def expected_tokens(model, tokenizer):
    ids = tokenizer("Hello there", return_tensors="pt").input_ids
    found = (model.generate(ids, max_new_tokens=12, num_beams=n, do_sample=False) for n in (1, 2))
    return [each[0, ids.shape[1] :].tolist() for each in found]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "target"),
    [
        ("llama", {"tie_word_embeddings": True}, "cpu"),
        ("llama", {"num_key_value_heads": 1, "head_dim": 16}, "intel-gpu"),
        ("gpt2", {"hidden_size": 80}, "vulkan"),
        ("mixtral", {"intermediate_size": 72}, "cpu"),
    ],
)
def test_a_language_model_in_parts_gives_the_same_tokens(family, changes, target):
    model = families.build(family, **{"hidden_size": 64, "num_hidden_layers": 1} | changes)
    tokenizer = families.byte_tokenizer()
    artifact = xpuc.compile(
        model, tokenizer=tokenizer, targets=[target], cache_length=1100, max_allocation=LIMIT
    )
    assert_fits(artifact)
    split = {each.name for each in artifact.manifest.variants[0].buffers if each.part}
    assert {"kv_cache.0.key_cache", "kv_cache.0.value_cache"} < split
    with load(artifact, target) as placed:
        device = placed.device
    assert generate(artifact, device, target=target) == expected_tokens(model, tokenizer)


@pytest.mark.slow
def test_layers_in_parts_go_over_devices_of_two_variants():
    model = families.build("llama", hidden_size=64, intermediate_size=512, tie_word_embeddings=True)
    tokenizer = families.byte_tokenizer()
    artifact = xpuc.compile(
        model, tokenizer=tokenizer, targets=["cpu", "vulkan"], cache_length=1100, max_allocation=LIMIT
    )
    with load(artifact, "vulkan") as placed:
        devices = f"{placed.device},cpu"
    assert generate(artifact, devices) == expected_tokens(model, tokenizer)


@pytest.mark.slow
def test_an_adapter_is_added_to_a_split_weight(tmp_path):
    model = families.build("llama", hidden_size=64, num_hidden_layers=1, intermediate_size=300)
    tokenizer = families.byte_tokenizer()
    adapted = save_adapter(model, tmp_path / "adapter", target_modules=["up_proj", "down_proj"])
    artifact = xpuc.compile(model, tokenizer=tokenizer, targets=["cpu"], max_allocation=LIMIT)
    assert parts_of(artifact, "model.layers.0.mlp.up_proj.weight")
    found = generate(artifact, "cpu", adapter=tmp_path / "adapter")
    assert found == expected_tokens(adapted, tokenizer) != expected_tokens(model, tokenizer)


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.tied, self.attend = Tied(), Cache(4, 400, 16)

    def forward(self, ids):
        return self.tied(ids), self.attend(self.tied.table(ids).view(4, 8, 16), ids // 3)


@pytest.mark.slow
def test_the_c_export_and_verify_take_parts(tmp_path):
    model, ids, before = Both(), torch.arange(8) * 140, compared.total()
    with twinning():
        artifact = assert_splits(model, ids, targets=["cpu", "intel-gpu"])
    assert compared.total() > before
    torch.export.save(torch.export.export(model, (ids,)), tmp_path / "model.pt2")
    np.save(tmp_path / "ids.npy", ids)
    options = VerifyOptions([str(tmp_path / "ids.npy")], device="cpu")
    report = verify(artifact, tmp_path / "model.pt2", options)
    assert report["ok"]
    assert "attend.cache" in str(report["calls"])


def test_a_part_is_read_from_a_file_along_any_axis(tmp_path, monkeypatch):
    for module in open_files, weight_store:
        monkeypatch.setattr(module, "PIECE_BYTES", 256)
    array = np.arange(6 * 7 * 20, dtype=np.int32).reshape(6, 7, 20)
    (tmp_path / "file").write_bytes(b"head" + array.tobytes())
    with (tmp_path / "file").open("rb") as file:
        span = range(4, 4 + array.nbytes)
        tensor = weight_store.FileTensor(open_files.WatchedFile(file, "file"), span, array.dtype, array.shape)
    store = weight_store.WeightStore({"w": tensor})
    for axis, (start, stop) in itertools.product(range(3), [(0, 1), (2, 6)]):
        found = store.held_by(Buffer("weight", 0, "w", Part(axis, start, stop)))
        np.testing.assert_array_equal(found, array.take(range(start, stop), axis))


# What cannot be split.


@pytest.mark.parametrize(
    ("uses", "message"),
    [
        (
            lambda w, x, ids: x[0, :1].expand([4] * 9) * 2,
            r"(?s)result 0, of shape \[4, 4, .* cannot be cut along one static axis.*several tensors",
        ),
        (
            lambda w, x, ids: torch.linalg.inv(x[0, :200, None] * x[:, :200]).sum(),
            r"(?s)aten\.linalg_inv .*test_limits\.py.*cannot be split .* of 65,536.*torch\.split",
        ),
        (
            lambda w, x, ids: x[0, :1].expand(2**16, 2**16).flatten()[::2].amax(),
            r"(?s)aten\.\w+ .*test_limits\.py.*cannot be cut along an axis of 2\*\*31.*more axes",
        ),
        (
            lambda w, x, ids: x[0, :1].expand(2**16, 2**16).flatten().histc(4, 0, 1),
            r"(?s)aten\.histc .*test_limits\.py.*counts in 32 bits along an axis of 2\*\*31",
        ),
        (
            lambda w, x, ids: x[0, :1].expand(2**20, 2**20).exp().amax(),
            r"(?s)aten\.exp .*test_limits\.py.*a tensor may have at most 2\*\*31 - 1.*torch\.split",
        ),
    ],
    ids=["result", "routine", "axis", "count", "too many parts"],
)
def test_what_cannot_be_split_is_refused_by_name(uses, message):
    # Exported here, since compiling a module would first run it.
    program = torch.export.export(Uses(uses), (torch.randn(1, 600), IDS))
    with pytest.raises(xpuc.XpucError, match=message):
        xpuc.compile(program, targets=["cpu"], max_allocation=LIMIT)


def test_a_weight_of_too_many_parts_is_refused_by_name():
    with pytest.raises(xpuc.XpucError, match=r"(?s)the weight 'weight', of shape \[20000, 64\].*quantize"):
        xpuc.compile(nn.Embedding(20000, 64), (IDS,), targets=["cpu"], max_allocation=LIMIT)


@pytest.mark.parametrize("limit", [0, 1000, "4GiB", 2.0**20])
def test_a_limit_must_be_a_number_of_bytes(limit):
    with pytest.raises(xpuc.XpucError, match="max_allocation cannot be"):
        xpuc.compile(Tied(), (IDS,), max_allocation=limit)


# At full size.


class Outer(nn.Module):
    def forward(self, column, row):
        return (column @ row).amax(dim=0)


@pytest.mark.slow
def test_an_intermediate_beyond_the_limit_of_arc_is_split():
    # Exported here, since compiling a module would first run it, in 4 GB.
    program = torch.export.export(Outer(), (torch.ones(33000, 2), torch.ones(2, 33000)))
    assert_fits(xpuc.compile(program, targets=["dg2"]), 2**32 - 2**13)


@pytest.mark.slow
def test_a_step_of_more_elements_than_32_bits_count():
    class Distances(nn.Module):
        def forward(self, x):
            distances = (x[:, None] - x).abs()
            return distances.amax(1), distances.argmax(0)

    x = torch.randperm(47_000).float()
    with load(xpuc.compile(torch.export.export(Distances(), (x,)), targets=["cpu"]), "cpu") as run:
        farthest, places = run(x)
    assert torch.equal(farthest, torch.maximum(x, x.max() - x))
    assert torch.equal(places, torch.where(x > x.max() / 2, x.argmin(), x.argmax()))


class Table(nn.Module):
    """Zeros but for a few rows, so that the host needs little memory for it."""

    def __init__(self, rows, width, dtype, ids):
        super().__init__()
        table = torch.from_numpy(np.zeros((rows, width), dtype))
        table[ids] = torch.randint(-2, 3, (len(ids), width)).to(table.dtype)
        self.weight = nn.Parameter(table, requires_grad=False)

    def forward(self, ids):
        rows = functional.embedding(ids, self.weight)
        return rows, functional.linear(rows, self.weight)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "dtype", "parts"),
    [(2**21 + 1000, "float16", 3), (2**19 + 1000, "float32", 0)],
    ids=["over 2**31 elements and 4 GiB", "whole, over 2**31 bytes"],
)
def test_a_tied_table_at_full_size(rows, dtype, parts, tmp_path):
    ids = torch.tensor([1, rows // 2, rows - 1001, rows - 1])
    model = Table(rows, 1024, dtype, ids)
    xpuc.compile(model, (ids,), targets=["cpu"]).save(tmp_path / "model.xpu")
    assert len(parts_of(xpuc.Artifact.load(tmp_path / "model.xpu"), "weight")) == parts
    with xpuc.load_compiled(tmp_path / "model.xpu", "cpu") as run:
        found, logits = run(ids)
    (tmp_path / "model.xpu").unlink()
    assert torch.equal(found, model.weight[ids])
    expected = torch.zeros_like(logits).index_copy_(1, ids, (found.float() @ found.float().T).to(found.dtype))
    assert torch.equal(logits, expected)
