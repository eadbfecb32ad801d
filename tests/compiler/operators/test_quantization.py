"""The option `quantize`. A quantized artifact must compute what the model does with its `state_dict()`."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import xpuc
from tests.helpers.eager import TARGETS, assert_same, assert_valid, compile_checked, load
from xpuc.tools.summary import format_summary, summarize


class Language(nn.Module):
    """A tied table, and a weight that is used in slices. No group or panel divides the sizes."""

    def __init__(self):
        super().__init__()
        self.table, self.up = nn.Embedding(45, 75), nn.Linear(75, 70)
        self.down = nn.Parameter(torch.randn(70, 91) / 8)
        with torch.no_grad():
            self.up.weight[3], self.up.weight[5, 7] = 0, 30

    def forward(self, ids):
        return self.up(self.table(ids)).tanh() @ self.down[:, 16:] @ self.table.weight.T

    def decode(self, ids):
        return self(ids)


def compile_language(model, targets=TARGETS, **options):
    ids = torch.randint(45, (9,))
    entries = {"decode": xpuc.Entry((ids[:1],))}
    artifact = xpuc.compile(model, (ids,), entries=entries, targets=targets, **options)
    assert_valid(artifact)
    return artifact, ids


def with_state(model, run):
    twin = copy.deepcopy(model).float().requires_grad_(False)
    twin.load_state_dict({name: torch.tensor(each.astype("f4")) for name, each in run.state_dict().items()})
    return twin


def bits_of(artifact):
    return {
        weight.name: weight.quantization.bits for weight in artifact.manifest.weights if weight.quantization
    }


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("bits", "precision", "targets", "tolerance"),
    [(4, None, TARGETS, None), (8, "fp16", ("vulkan", "bmg"), 6e-3)],
)
def test_kernels_multiply_by_the_quantized_weights(bits, precision, targets, tolerance):
    model = Language()
    artifact, ids = compile_language(model, targets, quantize=f"int{bits}", precision=precision)
    assert bits_of(artifact) == {"table.weight": 8, "up.weight": bits, "down": bits}
    for target in targets:
        with load(artifact, target) as run:
            twin = with_state(model, run)
            assert_same(run(ids), twin(ids), target, tolerance)
            assert_same(run.entry("decode")(ids[:1]), twin(ids[:1]), target, tolerance)


def test_convolutions_left_operands_and_half_models():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.conv = nn.Conv2d(3, 35, 1), nn.Conv2d(35, 18, 3, padding=1)
            self.mix, self.gate = nn.Parameter(torch.randn(7, 18) / 4), nn.Linear(18, 7)

        def forward(self, image):
            maps = self.conv(self.stem(image))[0].flatten(1)
            return self.mix @ maps + self.gate(maps[:, 0])[:, None]

    model, image = Mixed().bfloat16(), torch.randn(1, 3, 5, 4).bfloat16()
    artifact = compile_checked(model, image, quantize="int4", targets=["cpu", "vulkan"])
    assert bits_of(artifact) == {"conv.weight": 4, "mix": 4, "gate.weight": 4}
    for target in ("cpu", "vulkan"):
        with load(artifact, target) as run:
            assert_same(run(image).float(), with_state(model, run)(image.float()), target, 3e-2)


def test_a_weight_with_any_other_use_and_a_constant_stay_as_they_are():
    class Others(nn.Module):
        def __init__(self):
            super().__init__()
            self.summed, self.a, self.b, self.indexed = (nn.Parameter(torch.randn(16, 16)) for _ in range(4))
            self.register_buffer("basis", torch.randn(16, 16), persistent=False)

        def forward(self, x, ids):
            return x @ self.summed @ (self.a @ self.b) @ self.basis + self.summed.sum() + self.indexed[ids]

    artifact = compile_checked(
        Others(), torch.randn(5, 16), torch.arange(5), quantize="int8", targets=["cpu"]
    )
    assert bits_of(artifact) == {}
    assert "none quantized" in format_summary(summarize(artifact))


@pytest.mark.parametrize(("quantize", "share"), [(None, 1.01), ("int8", 0.27), ("int4", 0.15)])
def test_entry_points_share_one_copy_of_each_weight_on_the_device(quantize, share, tmp_path):
    model = nn.Linear(1024, 512)
    entries = {"decode": xpuc.Entry((torch.randn(1, 1024),), method="forward")}
    artifact = xpuc.compile(
        model, (torch.randn(8, 1024),), entries=entries, targets=["cpu"], quantize=quantize
    )
    artifact.save(tmp_path / "model.xpu")
    (variant,) = summarize(artifact)["variants"]
    assert variant["memory"]["weight_bytes"] < share * model.weight.nbytes
    assert (tmp_path / "model.xpu").stat().st_size < share * model.weight.nbytes + 10_000


def test_other_weights_are_quantized_at_load(tmp_path):
    model, other, x = nn.Linear(70, 20), nn.Linear(70, 20).requires_grad_(False), torch.randn(1, 70)
    path = tmp_path / "model.xpu"
    compile_checked(model, x, quantize="int4", targets=["cpu"]).save(path, external_weights=True)
    assert "2 tensors, 900 B, 1 as int4" in format_summary(summarize(xpuc.Artifact.load(path)))
    with xpuc.load_compiled(path, "cpu") as run:
        assert_same(run(x), with_state(model, run)(x))
    with xpuc.load_compiled(path, "cpu", weights=other.state_dict()) as run:
        state = run.state_dict()
        assert_same(run(x), with_state(model, run)(x))
    assert state.keys() == {"weight", "bias"} and state["weight"].dtype == np.float32
    assert np.linalg.norm(state["weight"] - other.weight.numpy()) < 0.08 * other.weight.norm()

    for weights, problem in [
        (state | {"weight": np.zeros((20, 35), "f4")}, r"shape \[20, 35\] instead of \[20, 70\]"),
        (state | {"weight": np.full((20, 70), np.nan, "f4")}, "'weight' holds an infinity or a NaN"),
        ({"bias": state["bias"]}, "1 weight missing: weight"),
    ]:
        with pytest.raises(xpuc.XpucError, match=problem):
            xpuc.load_compiled(path, "cpu", weights=weights)
