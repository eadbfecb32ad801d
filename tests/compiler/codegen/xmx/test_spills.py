"""A kernel that Intel's compiler builds with spills is planned again."""

from torch import nn

import xpuc
from tests.helpers.xmx import assert_on_xmx, integers, with_integers
from xpuc.compiler import pipeline
from xpuc.compiler.codegen.schedules.gpu.gemm_tiles import Planner


def test_a_planner_that_counts_too_few_registers_is_put_right(monkeypatch):
    def hopeful(planner, tile, estimate=Planner._registers):
        return estimate(planner, tile) if planner.target.reserved_registers else estimate(planner, tile) / 2

    monkeypatch.setattr(Planner, "_registers", hopeful)
    model, x = with_integers(nn.Linear(128, 1024, bias=False)), integers(1024, 128)
    with monkeypatch.context() as without_retries:
        without_retries.setattr(pipeline, "_RESERVES", ())
        (first_try,) = xpuc.compile(model, (x,), targets=["bmg"]).manifest.variants
    assert any(kernel.native.spill_bytes for kernel in first_try.kernels)
    assert_on_xmx(model, [x], "bmg")
