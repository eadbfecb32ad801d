"""How weights are packed, what Intel's compiler makes of the kernels, and what targets share."""

import os
import re
import subprocess
from collections import Counter
from itertools import product
from pathlib import Path

import pytest
import torch
from torch import nn

import xpuc
from tests.helpers.eager import assert_matches_eager
from tests.helpers.emulator import assembly, require_emulator
from tests.helpers.tools import require, require_program
from xpuc.compiler.codegen import cache
from xpuc.ir.expr import Expr
from xpuc.ir.layout import Layout
from xpuc.passes.base import Pass

MODEL = nn.Sequential(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.Softmax(1)).eval()
IMAGE = torch.randn(1, 32, 14, 14)
INTEL = ["intel-gpu", "dg2", "arl-h", "bmg"]


def exprs(numbers):
    return tuple(map(Expr.of, numbers))


@pytest.mark.parametrize("width", [8, 16])
def test_a_block_read_of_packed_weights_gives_each_work_item_its_column(width):
    """Component c of work-item i is word `c * width + i`, and holds the steps 2c and 2c + 1 of the depth."""
    layout, shape = Layout((0, 2, 1), panel=width, joined=2, per_word=2), (20, 5, 7)
    for column, channel, place in product(*map(range, shape)):
        panel, item = divmod(column, width)
        component, half = divmod(place * 5 + channel, 2)
        wanted = panel * width * 48 + (component * width + item) * 2 + half
        assert layout.offset(exprs((column, channel, place)), exprs(shape)) == wanted
    assert layout.count(exprs(shape)) == -(-20 // width) * width * 48


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("target", "width"), [("dg2", 8), ("bmg", 16)])
@pytest.mark.parametrize(("precision", "element"), [("fp16", "hf"), ("bf16", "bf")])
def test_intels_compiler_makes_dpas_from_block_reads(target, width, precision, element):
    require_emulator()
    artifact = xpuc.compile(MODEL, (IMAGE,), targets=[target], precision=precision)
    kernel = next(kernel for kernel in artifact.manifest.variants[0].kernels if kernel.subgroup_size)
    assert kernel.subgroup_size == width

    command = [require_program("spirv-dis"), "-"]
    text = subprocess.run(command, input=artifact.modules[kernel.module], capture_output=True).stdout.decode()
    assert ("2d_block_read" if target == "bmg" else "OpSubgroupBlockReadINTEL") in text
    assert any(
        re.search(rf"dpasw?\.8x8 \({width}\|M0\).*:{element}", line) for line in assembly(artifact, kernel)
    )


def test_debian_12s_compiler_survives_the_negation_and_comparison_of_bools(monkeypatch):
    """Its binaries, which reach buffers through a binding table, run on the emulator too."""

    def logic(a, b):
        return ~a, a ^ b, a == b

    require(Path("/usr/bin/ocloc").exists(), "Debian's ocloc")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"/usr/bin:{os.environ['PATH']}")
        assert_matches_eager(logic, torch.rand(64) < 0.5, torch.rand(64) < 0.5, targets=["dg2"])


@pytest.fixture
def counts(monkeypatch):
    """How often each pass runs on a model, and the modules that are generated."""
    passes, modules = Counter(), []
    run, generate = Pass.run, cache.generate

    def counting_run(self, module):
        passes[self.name] += 'xpuc.weight = "right"' not in str(module)
        run(self, module)

    def counting_generate(*arguments, **options):
        generated = generate(*arguments, **options)
        # Only dg2 has dpasw, so its GEMM equals arl-h's by chance, if the tile has no pairs.
        if not generated.binary.instruction:
            modules.append(generated.binary.spirv)
        return generated

    monkeypatch.setattr(Pass, "run", counting_run)
    monkeypatch.setattr(cache, "generate", counting_generate)
    return passes, modules


@pytest.mark.parametrize(("precision", "packings"), [(None, 1), ("fp16", 3)])
def test_work_that_targets_have_in_common_is_done_once(counts, precision, packings):
    passes, modules = counts
    xpuc.compile(MODEL, (IMAGE,), targets=INTEL, precision=precision)
    assert passes["fuse"] == 1 and passes["layouts"] == packings
    assert len(modules) == len(set(modules))


@pytest.mark.slow
def test_a_variant_does_not_depend_on_the_other_targets():
    targets = [*INTEL, "pvc", "vulkan", "cpu"]
    together = xpuc.compile(MODEL, (IMAGE,), targets=targets, precision="fp16")
    for variant in together.manifest.variants[1:]:
        alone = xpuc.compile(MODEL, (IMAGE,), targets=[variant.target], precision="fp16")
        assert alone.manifest.variants[0].programs == variant.programs
        assert all(alone.modules[each.module] == together.modules[each.module] for each in variant.kernels)


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.Sigmoid(), nn.Tanh(), nn.GELU("tanh")], ids=str)
def test_an_activation_does_not_pay_for_correctly_rounded_division(activation):
    """With it, each of these takes over a thousand instructions."""
    x = torch.cat([torch.randn(1020) * 4, torch.tensor([-88.5, -200, 200, 1e-30])])
    artifact = assert_matches_eager(activation, x, targets=["dg2", "intel-gpu"])
    (kernel,) = artifact.manifest.variants[0].kernels
    assert len([line for line in assembly(artifact, kernel) if line != "illegal"]) < 350
