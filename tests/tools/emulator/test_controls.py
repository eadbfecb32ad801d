"""Binaries that were spoiled on purpose must fail, and the error must say where."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import xpuc
from tests.helpers.eager import assert_matches_eager, assert_same, load
from tests.helpers.emulator import EMULATED, require_emulator, with_assembly

pytestmark = pytest.mark.parametrize("family", EMULATED)

X = torch.randn(24, 256, generator=torch.Generator().manual_seed(0))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(256, 512).requires_grad_(False)

    def forward(self, x):
        logits = self.linear(x)
        return logits.softmax(-1)


MODEL = Head().eval()
LINES = {
    operator: f"test_controls.py:{Head.forward.__code__.co_firstlineno + line}"
    for operator, line in (("linear", 1), ("softmax", 2))
}


@pytest.fixture(scope="module")
def artifact():
    require_emulator()
    return xpuc.compile(MODEL, (X,), targets=list(EMULATED), precision="fp16")


def spoiled(artifact, family, operator, pattern, replacement="nop", count=1):
    """Loads the model with the first `count` matches replaced in the operator's kernel; 0 stands for all."""
    variant = next(each for each in artifact.manifest.variants if each.target == family)
    launch = next(each for each in variant.programs["main"].launches if f"aten.{operator}" in each.operators)

    def edit(lines):
        text, found = re.subn(pattern, replacement, "\n".join(lines), count=count)
        assert found
        return text.splitlines()

    return load(with_assembly(artifact, variant.kernels[launch.kernel], edit), family)


def error_of(run, family, operator):
    with run, pytest.raises(xpuc.XpucError) as caught:
        run(X)
    message = caught.value.message
    assert f"the kernel {family}/main_" in message and f"aten.{operator}" in message
    assert LINES[operator] in message
    return message


@pytest.mark.parametrize("operator", LINES)
def test_assembling_the_disassembly_spoils_nothing(artifact, family, operator):
    with spoiled(artifact, family, operator, "L0:", "L0:") as run:
        assert_same(run(X), MODEL(X), tolerance=4e-3)


@pytest.mark.parametrize("operator", LINES)
def test_without_a_barrier_there_is_a_race(artifact, family, operator):
    run = spoiled(artifact, family, operator, r".*sync\.bar.*", count=0)
    message = error_of(run, family, operator)
    assert re.search(r"race: .* bytes [\d,]+ to [\d,]+ of local memory|depends on unwritten", message)


def test_without_a_dpas_the_result_is_wrong(artifact, family):
    summing = r".*dpas\S* \S+ (r\d+):f \1:f.*"
    with (
        spoiled(artifact, family, "linear", summing) as run,
        pytest.raises(AssertionError, match="not close"),
    ):
        assert_same(run(X), MODEL(X), tolerance=4e-3)


def test_without_its_stores_to_local_memory_a_result_depends_on_unwritten_memory(artifact, family):
    run = spoiled(artifact, family, "softmax", r".*store\.slm.*", count=0)
    assert "depends on unwritten memory" in error_of(run, family, "softmax")


def test_a_kernel_that_reads_what_an_earlier_one_left_unwritten_is_named(artifact, family):
    run = spoiled(artifact, family, "linear", r".*store\.ugm.*", count=0)
    assert "depends on unwritten memory" in error_of(run, family, "softmax")


def test_a_result_that_nothing_wrote_is_refused(artifact, family):
    run = spoiled(artifact, family, "softmax", r".*store\.ugm.*", count=0)
    assert "a result is unwritten memory: 49,152 of its 49,152 bytes" in error_of(run, family, "softmax")


def test_an_unknown_instruction_is_named(artifact, family):
    run = spoiled(artifact, family, "softmax", r"math\.exp", "math.sin")
    assert "an instruction that the emulator does not know, math.sin" in error_of(run, family, "softmax")


def test_a_store_past_the_result_is_out_of_bounds(artifact, family):
    """The manifest is spoiled, and says that the result is a row shorter."""
    variant = next(each for each in artifact.manifest.variants if each.target == family)
    *others, last = variant.programs["main"].launches
    ((buffer, nbytes),) = last.writes
    program = replace(
        variant.programs["main"], instructions=(*others, replace(last, writes=((buffer, nbytes - 2048),)))
    )
    manifest = replace(artifact.manifest, variants=(replace(variant, programs={"main": program}),))
    message = error_of(load(replace(artifact, manifest=manifest), family), family, "softmax")
    assert re.search(rf"stores out of bounds, to bytes .* may write {nbytes - 2048:,}", message)


def test_a_block_load_that_the_compiler_has_rounded_up_stays_in_its_allocation(family):
    assert_matches_eager(lambda x: x.diagonal(1) * 1, torch.randn(5, 5), targets=[family])
