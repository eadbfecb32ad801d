"""Any pass may be run on anything: it does its work, or says what is wrong with its input."""

import pytest

from tests.helpers.filecheck import parse
from tests.passes.snippets import dense_layer, row_sums
from xpuc import XpucError
from xpuc.compiler.opt import run_passes
from xpuc.ir.functions import INIT, programs
from xpuc.ir.verifier import WELL_FORMED
from xpuc.passes.order import PASSES
from xpuc.targets.profiles import find_target

TARGET = find_target("intel-gpu")

_DYNAMIC = """
func.func @f(%x: tensor<?xf32>) -> tensor<?xf32> {
  %zero = arith.constant 0 : index
  %n = tensor.dim %x, %zero : tensor<?xf32>
  %y = tensor.empty(%n) : tensor<?xf32>
  return %y : tensor<?xf32>
}
"""
HAND_WRITTEN = {
    "empty": "module {}",
    "named ops": dense_layer(""),
    "two functions": dense_layer() + row_sums(2, 1_000_000),
    "no xpuc.shape": _DYNAMIC,
    "an undeclared symbol": _DYNAMIC.replace("%x: tensor<?xf32>", '%x: tensor<?xf32> {xpuc.shape = ["m"]}'),
    "scalars": "func.func @f(%x: f16) -> f16 { %y = arith.addf %x, %x : f16 \n return %y : f16 }",
    "a call": """
        func.func private @g(tensor<4xf32>) -> tensor<4xf32>
        func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
          %y = call @g(%x) : (tensor<4xf32>) -> tensor<4xf32>
          return %y : tensor<4xf32>
        }""",
    "no results": "func.func @f(%x: tensor<4xf32>) { return }",
}

AFTER_FUSION = ["layouts", "plan-memory"]
NEED_TENSORS = [
    "expand-codes",
    "quantize",
    "defer-norms",
    "split-k",
    "split-tensors",
    "hoist",
    "pack-filters",
    "fuse",
]
NEED_SIZES = ["expand-codes", "quantize", "defer-norms", "split-k", "split-tensors", "pack-filters", "fuse"]
READ_SYMBOLS = [
    "choose-scatters",
    "widen-halves",
    "expand-fourier",
    "split-reductions",
    "resolve-shapes",
    "share-indices",
    "guard-indices",
    "expand-scans",
    "lower-precision",
    "hoist",
]
UNFUSED = dict.fromkeys(AFTER_FUSION, "run the pass fuse first")
UNRESOLVED = dict.fromkeys(NEED_SIZES, "run the pass resolve-shapes first")
REFUSALS = {
    "empty": {},
    "named ops": UNFUSED,
    "two functions": UNFUSED,
    "no xpuc.shape": UNFUSED | UNRESOLVED | {"resolve-shapes": "no attribute xpuc.shape"},
    "an undeclared symbol": UNFUSED | UNRESOLVED | dict.fromkeys(READ_SYMBOLS, "the symbol m has no bounds"),
    "scalars": UNFUSED | dict.fromkeys(NEED_TENSORS, "cannot take f16 in the signature of @f"),
    "a call": UNFUSED | dict.fromkeys(NEED_TENSORS, "cannot take the calls in @f"),
    "no results": {},
}
"""By the kind of input and the pass. The other passes must succeed."""
NOT_TWICE = {"hoist": "run it once only", "fuse": "run it before fuse"}


def result_types(text):
    module = parse(text)
    found = programs(module)
    return {each.name: [str(value.type) for value in each.results] for each in found if each.name != INIT}


@pytest.mark.parametrize("kind", HAND_WRITTEN)
@pytest.mark.parametrize("name", PASSES)
def test_a_pass_keeps_the_results_and_is_then_done_or_it_explains(name, kind):
    text = run_passes(HAND_WRITTEN[kind], ["normalize"], TARGET)
    if name in REFUSALS[kind]:
        with pytest.raises(XpucError, match=REFUSALS[kind][name]):
            run_passes(text, [name], TARGET)
        return
    once = run_passes(text, [name], TARGET)
    assert result_types(once) == result_types(text)
    assert list(WELL_FORMED.violations(parse(once))) == []
    if name == "hoist" or (name == "fuse" and "call @" in once):
        with pytest.raises(XpucError, match=NOT_TWICE[name]):
            run_passes(once, [name], TARGET)
    else:
        assert run_passes(once, [name], TARGET) == once


def test_all_the_passes_run_in_turn_on_input_without_attributes():
    assert "xpuc.into" in run_passes(row_sums(2, 1_000_000), list(PASSES), TARGET)


@pytest.mark.parametrize(
    ("name", "text", "earlier"),
    [
        *((name, dense_layer(), "normalize") for name in ("widen-halves", "split-reductions", "quantize")),
        *((name, dense_layer(), "normalize") for name in ("split-k", "split-tensors", "pack-filters")),
        ("lower-precision", dense_layer(), "normalize"),
        ("hoist", dense_layer(), "normalize"),
        ("fuse", dense_layer(), "normalize"),
        ("fuse", _DYNAMIC, "resolve-shapes"),
        ("layouts", dense_layer(), "fuse"),
        ("plan-memory", dense_layer(), "fuse"),
    ],
)
def test_a_pass_names_the_one_that_must_come_first(name, text, earlier):
    with pytest.raises(XpucError, match=f"run the pass {earlier} first"):
        run_passes(text, [name], TARGET)
