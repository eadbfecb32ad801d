"""Models that ask for float64, from the source to a result."""

import pytest
import torch
from torch import nn

import xpuc
from tests.helpers.eager import assert_matches_eager, compile_checked, load
from tests.helpers.tools import require_program
from xpuc.compiler.native.ocloc import Ocloc
from xpuc.tools.summary import format_summary, summarize


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(len(shape)))


def features(artifact):
    return {variant.target: "float64" in variant.features for variant in artifact.manifest.variants}


class Rotary(nn.Module):
    def forward(self, x, position):
        rate = 10000.0 ** (-torch.arange(8, dtype=torch.float64) / 8)
        angle = position.double()[:, None] * rate
        return x * angle.cos().float() + x.flip(1) * angle.sin().float()


ROTARY_INPUTS = (doubles(4, 8).float(), torch.tensor([3, 70_001, 2_500_009, 8_000_017]))


class Clock(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("time", torch.tensor(1e9, dtype=torch.float64))
        self.register_buffer("rates", doubles(5))

    def forward(self, step):
        self.time += step
        return self.time * self.rates


def test_angles_of_millions_of_radians():
    artifact = assert_matches_eager(Rotary(), *ROTARY_INPUTS)
    assert features(artifact) == {"cpu": True, "intel-gpu": False, "vulkan": False}


def test_inputs_results_weights_and_state():
    assert_matches_eager(Clock(), torch.tensor(1e-5, dtype=torch.float64), tolerance=0)


def test_reductions_and_products_with_a_dynamic_batch():
    def model(x, w):
        return x @ w, (x + 1e3).var(1), x.softmax(1), x.argmax(1), x.amin(0), x.cumsum(0)

    assert_matches_eager(
        model,
        doubles(5, 70),
        doubles(70, 3),
        further_inputs=[(doubles(33, 70), doubles(70, 3))],
        dynamic_shapes=[{0: torch.export.Dim("batch", max=64)}, None],
    )


def test_emulate_leaves_the_hardware_alone():
    x = doubles(37)
    artifact = assert_matches_eager(lambda x: (x / 3).exp(), x, targets=["cpu"], fp64="emulate")
    assert features(artifact) == {"cpu": False}


def test_demote_computes_in_float32_behind_the_same_signature():
    x = doubles(3, 5)
    dynamic = [{0: torch.export.Dim("batch", max=64)}]
    artifact = compile_checked(lambda x: x + 1, x, fp64="demote", dynamic_shapes=dynamic)
    for variant in artifact.manifest.variants:
        assert {site.treatment for site in variant.fp64_sites} == {"demoted"}
        with load(artifact, variant.target) as run:
            torch.testing.assert_close(run(x), (x.float() + 1).double(), rtol=0, atol=0)
    assert not any(features(artifact).values())


@pytest.mark.parametrize(("mode", "cause"), [("native", "intel-gpu lacks"), ("error", "'error' forbids")])
def test_a_refusal_lists_the_sites(mode, cause):
    with pytest.raises(xpuc.XpucError, match=rf"(?s){cause}.*aten.cos +1 use +test_models.py:\d+ in Rotary"):
        xpuc.compile(Rotary(), ROTARY_INPUTS, targets=["cpu", "intel-gpu"], fp64=mode)


def test_the_summary_names_each_site(tmp_path):
    compile_checked(Rotary(), *ROTARY_INPUTS, targets=["intel-gpu", "vulkan-nvidia", "cpu"]).save(
        tmp_path / "m"
    )
    text = format_summary(summarize(xpuc.Artifact.load(tmp_path / "m")))
    line = Rotary.forward.__code__.co_firstlineno + 2
    (row,) = (row for row in text.splitlines() if row.startswith(f"test_models.py:{line} in Rotary.forward"))
    assert "emulated on intel-gpu; native on vulkan-nvidia, cpu" in row and "aten.mul" in row
    assert any("emulated on vulkan-nvidia" in row and "aten.sin" in row for row in text.splitlines())
    assert "warning" not in text


def test_emulation_counts_as_work_and_is_warned_of_where_it_dominates():
    artifact = compile_checked(torch.matmul, doubles(256, 256), doubles(256, 256), targets=["vulkan", "cpu"])
    emulated, native = (variant.programs["main"].launches[-1].work for variant in artifact.manifest.variants)
    assert emulated - native >= 100 * 256**3
    (warning,) = (row for row in format_summary(summarize(artifact)).splitlines() if "warning" in row)
    assert "vulkan" in warning and "cpu" not in warning


def test_intels_compiler_builds_emulation_for_dg2():
    def model(x, y):
        return x.sin() + x.pow(y) + x.erf() * (x / y).sqrt(), x.fmod(y).round().long(), (x * y).sum().half()

    ocloc = Ocloc(require_program("ocloc"))
    artifact = compile_checked(model, doubles(64), doubles(64), targets=["intel-gpu"])
    for kernel in artifact.manifest.variants[0].kernels:
        assert ocloc.build([bytes(artifact.modules[kernel.module])], "dg2")
