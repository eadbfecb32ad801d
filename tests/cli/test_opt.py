from pathlib import Path

import pytest

from tests.passes.snippets import row_sums
from xpuc.compiler.opt import run_passes
from xpuc.passes.order import PASSES
from xpuc.targets.profiles import TARGETS

MODULE = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %empty = tensor.empty() : tensor<4xf32>
  %y = linalg.map ins(%x : tensor<4xf32>) outs(%empty : tensor<4xf32>) (%a: f32, %out: f32) {
    %wide = arith.extf %a : f32 to f64
    %sum = arith.addf %wide, %wide : f64
    %narrow = arith.truncf %sum : f64 to f32
    linalg.yield %narrow : f32
  }
  return %y : tensor<4xf32>
}
"""


def test_without_a_file_the_passes_are_listed(cli):
    listed = [line.split("  ")[0] for line in cli("opt").stdout.splitlines()]
    assert [spelling.partition("{")[0] for spelling in listed] == list(PASSES)
    assert {"layouts{panel=16}", "quantize{bits=8 activations=False}"} <= set(listed)
    assert run_passes(MODULE, listed, TARGETS["cpu"]) == run_passes(MODULE, list(PASSES), TARGETS["cpu"])


def test_options_reach_the_pass(cli):
    Path("in.mlir").write_text(row_sums(2, 1001))
    line = "opt in.mlir --pass normalize --pass"
    assert "<2x8x125x" not in cli(f"{line} 'split-reductions{{chunk=125}}'").stdout
    assert "<2x8x125x" in cli(f"{line} 'split-reductions{{longest=500 chunk=125}}'").stdout


def test_a_pass_runs_on_a_file_or_on_standard_input(cli):
    Path("in.mlir").write_text(MODULE)
    assert "f64" in cli("opt in.mlir").stdout
    text = cli("opt in.mlir --pass eliminate-fp64").stdout
    assert "arith.addf" in text and "f64" not in text
    assert cli("opt - --pass eliminate-fp64", stdin=MODULE).stdout == text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("in.mlir --pass tidy", "unknown pass 'tidy'"),
        ("in.mlir --pass layouts{panel=8", "cannot read the pass"),
        ("in.mlir --pass layouts{panel}", "cannot read the pass"),
        ("in.mlir --pass quantize{bits=8,activations=True}", "spaces between the options"),
        ("in.mlir --pass quantize{width=8}", "choose from bits, activations"),
        ("in.mlir --pass layouts{panel=wide}", "panel of layouts cannot be 'wide'"),
        ("in.mlir --pass expand-scans{block=1}", "a whole number from 2"),
        ("in.mlir --pass lower-precision{element=fp16}", "choose from f16, bf16"),
        ("in.mlir --pass eliminate-fp64{mode=drop}", "choose from auto, emulate"),
        ("in.mlir --pass eliminate-fp64{target=dg2}", "use --target"),
        ("in.mlir --pass hoist{greedy=1}", "it takes none"),
        ("in.mlir --pass 'layouts{panel=4 panel=8}'", "given twice"),
        ("in.mlir --target tpu", "unknown target 'tpu'"),
        ("--pass eliminate-fp64", "no file"),
        ("in.mlir --pass quantize{bits=5}", "choose from 4, 8"),
        ("in.mlir --pass lower-precision{keeps-weights=yes}", "choose from False, True"),
        ("typo.mlir", "the input has the unknown attribute xpuc.symbol on builtin.module"),
        ("none.mlir", "does not exist"),
        ("binary.mlir", "not MLIR text"),
        ("in.mlir", "nonsense"),
    ],
)
def test_a_mistake_is_one_message(cli, line, message):
    Path("in.mlir").write_text("nonsense")
    Path("typo.mlir").write_text("module attributes {xpuc.symbol = {}} {}")
    Path("binary.mlir").write_bytes(b"\xff\xfe")
    stderr = cli(f"opt {line}", status=1).stderr
    assert message in stderr and "--debug" not in stderr
