"""The option `precision`."""

import copy

import pytest
import torch
from torch import nn

import xpuc
from tests.helpers.eager import TARGETS, assert_matches_eager, assert_same, compile_checked, load
from xpuc import XpucError


def _network():
    layers = [nn.Conv1d(4, 8, 3, padding=1), nn.BatchNorm1d(8), nn.LeakyReLU(0.1), nn.Linear(20, 40)]
    return nn.Sequential(*layers, nn.GELU(), nn.LayerNorm(40)).eval()


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_fp32_rounds_only_the_result_of_a_half_model(dtype):
    half = getattr(torch, dtype)
    model, x = _network().to(half), torch.randn(2, 4, 20).to(half)
    with torch.no_grad():
        expected = copy.deepcopy(model).float()(x.float()).to(half)
        assert (model(x) != expected).float().mean() > 0.2
    artifact = compile_checked(model, x, precision="fp32")
    assert {weight.dtype for weight in artifact.manifest.weights} <= {dtype, "int64"}
    for target in TARGETS:
        with load(artifact, target) as run:
            actual = run(x)
        assert_same(actual, expected)
        # A last bit of a float32 can still tip a rounding.
        assert (actual != expected).float().mean() < 0.01


def test_fp32_holds_what_overflows_in_a_half_model():
    x = torch.tensor([300.0, -40_000.0]).half()
    with load(compile_checked(lambda x: (x * x).sqrt(), x, precision="fp32"), "cpu") as run:
        assert_same(run(x), x.abs())


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_a_half_precision_stores_the_factors_narrow(precision, dtype):
    artifact = assert_matches_eager(_network(), torch.randn(2, 4, 20), precision=precision)
    narrow = {weight.name for weight in artifact.manifest.weights if weight.dtype == dtype}
    assert narrow == {"0.weight", "3.weight"}


def test_an_outer_product_is_not_narrowed():
    def rotary_angles(rates, positions):
        return (rates[:, None] @ positions[None]).cos()

    inputs = torch.rand(8), torch.arange(3000.0, 3009.0)
    assert_matches_eager(rotary_angles, *inputs, precision="bf16", tolerance=1e-5)


def _narrow_weights(artifact):
    return {weight.name for weight in artifact.manifest.weights if weight.dtype == "float16"}


class Extremes(nn.Module):
    """Only the weights whose names begin with `plain` meet values that suit fp16."""

    def __init__(self):
        super().__init__()
        for name in ("large", "tiny", "heavy", "ungraded", "plain", "plain_part", "plain_bias"):
            setattr(self, name, nn.Linear(8, 8))
        self.filter, self.table = nn.Conv1d(3, 4, 3), nn.Embedding(5, 8)
        self.chain = nn.Parameter(torch.randn(8, 8) * 300)
        self.heavy.weight.data *= 1e6
        self.table.weight.data *= 1e6
        self.plain_bias.bias.data[0] = -1e9

    def forward(self, x, ids):
        large = x * 1e6
        with torch.no_grad():
            ungraded = self.ungraded(large)
        return {
            "plain": self.plain(x),
            "large": self.large(large),
            "tiny": (x * 1e-9) @ self.tiny.weight * 1e9,
            "heavy": self.heavy(x),
            "ungraded": ungraded,
            "part": self.plain_part((x.repeat(1, 1, 2) * 1e6 ** (torch.arange(16) // 8))[..., :8]),
            "bias": self.plain_bias(x)[..., 1:],
            "filter": self.filter(large),
            "table": self.table(ids),
            "chain": torch.linalg.multi_dot([x[0] * 300, self.chain, self.chain]),
            "complex": (torch.complex(large, x) @ torch.complex(x, x).mT).real,
            "attention": nn.functional.scaled_dot_product_attention(x, x, large),
        }


def test_what_fp16_cannot_hold_stays_in_fp32():
    artifact = assert_matches_eager(Extremes(), torch.randn(2, 3, 8), torch.arange(5), precision="fp16")
    assert _narrow_weights(artifact) == {"plain.weight", "plain_part.weight", "plain_bias.weight"}


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.second(self.first(x) * 100).tanh()

    def again(self, x):
        return self.forward(x)


def test_the_example_in_a_file_counts_and_leaves_headroom(tmp_path):
    model, x = Gain(), torch.randn(4, 8) * 100
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    artifact = xpuc.compile(tmp_path / "model.pt2", precision="fp16", targets=["cpu"])
    assert _narrow_weights(artifact) == {"first.weight"}
    with load(artifact, "cpu") as run:
        assert_same(run(x * 30), model(x * 30).detach())


def test_what_one_entry_point_shows_holds_for_the_others():
    model, x = Gain(), torch.randn(4, 8) * 3000
    entries = {"again": xpuc.Entry((torch.zeros(4, 8),))}
    artifact = xpuc.compile(model, (x,), entries=entries, precision="fp16", targets=["cpu"])
    with load(artifact, "cpu") as run:
        assert_same(run.entry("again")(x), model(x).detach())


def test_token_ids_other_than_the_examples_count():
    model = nn.Sequential(nn.Embedding(1000, 8), Gain())
    model[0].weight.data[5] *= 100
    artifact = compile_checked(model, torch.ones(4, 8).long(), precision="fp16", targets=["cpu"])
    assert _narrow_weights(artifact) == {"0.weight", "1.first.weight"}


def test_measuring_changes_neither_state_nor_inputs():
    class Counter(nn.Linear):
        def forward(self, x):
            self.steps.add_(1)
            return super().forward(x.add_(self.steps))

    model, x = Counter(4, 4), torch.zeros(2, 4)
    model.register_buffer("steps", torch.zeros(()))
    xpuc.compile(model, (x,), precision="fp16", targets=["cpu"])
    assert not model.steps and not x.any()


def test_an_overflow_that_the_example_did_not_show_fails_the_call():
    model, x = Gain(), torch.randn(4, 8)
    artifact = compile_checked(model, x, precision="fp16")
    assert _narrow_weights(artifact) == {"first.weight", "second.weight"}
    for target in TARGETS:
        with load(artifact, target) as run:
            # The tanh would have hidden it.
            with pytest.raises(XpucError, match=r"(?s)aten.linear: .* 65504.*test_precision.py:.*bf16"):
                run(x * 1e4)
            assert run(x * torch.nan).isnan().all()
            assert_same(run(x * 1e-3), model(x * 1e-3).detach(), tolerance=5e-2)


def test_another_weight_that_fp16_cannot_hold_is_refused_by_name():
    model = nn.Linear(4, 4)
    artifact = compile_checked(model, torch.randn(2, 4), precision="fp16", targets=["cpu"])
    nn.init.constant_(model.weight, 1e5)
    with pytest.raises(XpucError, match="weight' has values too large for float16"):
        xpuc.load_compiled(artifact, "cpu", weights=model.state_dict())


def test_a_range_that_cannot_be_measured_is_reported(caplog):
    def model(x, rows):
        return x[rows] @ x

    compile_checked(model, torch.randn(4, 4), torch.tensor([7]), targets=["cpu"], precision="fp16")
    assert "cannot measure which values fit fp16" in caplog.text and "aten.index" in caplog.text
