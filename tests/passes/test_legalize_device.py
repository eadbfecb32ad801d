import pytest

from tests.helpers.filecheck import check_pass, run_pass
from xpuc.passes.legalize_device import LegalizeDevice
from xpuc.support.errors import XpucError
from xpuc.targets.profiles import TARGETS

LEGALIZE = LegalizeDevice(TARGETS["intel-gpu"])
halves = pytest.mark.parametrize("half", ["f16", "bf16"])


@halves
def test_arithmetic_is_f32_and_rounds_once(half):
    text = """
    // CHECK: [[TWO:%\\w+]] = arith.constant 2.000000e+00 : f32
    // CHECK: [[X:%\\w+]] = arith.extf %{{.*}} : HALF to f32
    // CHECK-NEXT: [[EXP:%\\w+]] = math.exp [[X]] : f32
    // CHECK-NEXT: [[PRODUCT:%\\w+]] = arith.mulf [[EXP]], [[TWO]] : f32
    // CHECK-NEXT: arith.cmpf ogt, [[PRODUCT]], [[X]] : f32
    // CHECK: linalg.yield %{{.*}} : HALF
    func.func @main(%x: tensor<4xHALF>) -> tensor<4xHALF> {
      %two = arith.constant 2.0 : HALF
      %empty = tensor.empty() : tensor<4xHALF>
      %y = linalg.map ins(%x : tensor<4xHALF>) outs(%empty : tensor<4xHALF>) (%a: HALF, %out: HALF) {
        %exp = math.exp %a : HALF
        %product = arith.mulf %exp, %two : HALF
        %larger = arith.cmpf ogt, %product, %a : HALF
        %chosen = arith.select %larger, %product, %a : HALF
        linalg.yield %chosen : HALF
      }
      return %y : tensor<4xHALF>
    }
    """
    check_pass(LEGALIZE, text.replace("HALF", half), counts={"arith.truncf": 1})


@halves
def test_a_matmul_keeps_half_operands_and_accumulates_in_f32(half):
    text = """
    // CHECK: [[ZEROS:%\\w+]] = linalg.generic {{.*}}]} outs(%{{.*}} : tensor<?x8xf32>)
    // CHECK: [[SUM:%\\w+]] = linalg.generic
    // CHECK-SAME: ins(%arg0, %arg1 : tensor<?x4xHALF>, tensor<4x8xHALF>) outs([[ZEROS]] : tensor<?x8xf32>)
    // CHECK-NOT: arith.truncf
    // CHECK: arith.mulf {{.*}} : f32
    // CHECK-NEXT: [[NEXT:%\\w+]] = arith.addf %out, {{.*}} : f32
    // CHECK-NEXT: linalg.yield [[NEXT]] : f32
    // CHECK: ins([[SUM]] : tensor<?x8xf32>)
    // CHECK: arith.truncf
    func.func @main(%a: tensor<?x4xHALF>, %b: tensor<4x8xHALF>, %rows: index) -> tensor<?x8xHALF> {
      %zero = arith.constant 0.0 : HALF
      %empty = tensor.empty(%rows) : tensor<?x8xHALF>
      %zeros = linalg.fill ins(%zero : HALF) outs(%empty : tensor<?x8xHALF>) -> tensor<?x8xHALF>
      %y = linalg.matmul ins(%a, %b : tensor<?x4xHALF>, tensor<4x8xHALF>)
                         outs(%zeros : tensor<?x8xHALF>) -> tensor<?x8xHALF>
      return %y : tensor<?x8xHALF>
    }
    """
    check_pass(LEGALIZE, text.replace("HALF", half), counts={"linalg.generic": 3})


def test_a_reduction_widens_the_value_that_it_starts_from():
    check_pass(
        LEGALIZE,
        """
        // CHECK: [[START:%\\w+]] = {{.*}} ins(%arg1 : tensor<f16>) outs(%{{.*}} : tensor<f32>)
        // CHECK: ins(%arg0 : tensor<9xf16>) outs([[START]] : tensor<f32>)
        // CHECK: return %{{.*}} : tensor<f16>
        func.func @main(%x: tensor<9xf16>, %s: tensor<f16>) -> tensor<f16> {
          %y = linalg.reduce { arith.addf } ins(%x : tensor<9xf16>) outs(%s : tensor<f16>) dimensions = [0]
          return %y : tensor<f16>
        }
        """,
    )


def test_roundings_in_the_source_stay():
    check_pass(
        LEGALIZE,
        """
        // CHECK: arith.truncf %arg0 : f32 to f16
        // CHECK: [[COUNT:%\\w+]] = arith.sitofp %arg1 : i64 to f32
        // CHECK-NEXT: arith.truncf [[COUNT]] to_nearest_even : f32 to f16
        // CHECK: arith.cmpf oeq, {{.*}} : f32
        func.func @main(%x: f32, %n: i64) -> i1 {
          %a = arith.truncf %x : f32 to f16
          %b = arith.sitofp %n : i64 to f16
          %same = arith.cmpf oeq, %a, %b : f16
          return %same : i1
        }
        """,
        counts={"arith.extf": 2},
    )


LACKING = """
func.func @main(%x: f32) -> (f32, f32, f32) {
  %wide = arith.extf %x : f32 to f64 loc("aten.to#1"("M.forward"("m.py":3:0)))
  %back = arith.truncf %wide : f64 to f32 loc("aten.to#2"("M.forward"("m.py":3:0)))
  %z = complex.create %x, %x : complex<f32> loc("aten.angle#3"("M.forward"("m.py":4:0)))
  %angle = complex.angle %z : complex<f32> loc("aten.angle#3"("M.forward"("m.py":4:0)))
  %byte = arith.truncf %x : f32 to f8E5M2 loc("aten.to#4"("M.forward"("m.py":5:0)))
  %coarse = arith.extf %byte : f8E5M2 to f32 loc("aten.to#4"("M.forward"("m.py":5:0)))
  return %back, %angle, %coarse : f32, f32, f32
}
"""


def test_types_that_the_target_lacks_are_listed_together():
    with pytest.raises(XpucError) as caught:
        run_pass(LEGALIZE, LACKING)
    assert caught.value.message.splitlines() == [
        "2 operators cannot be compiled for intel-gpu",
        "  aten.angle  1 use  m.py:4 in M.forward (it needs complex numbers)",
        "  aten.to     1 use  m.py:5 in M.forward (it needs float8)",
    ]


def test_f64_is_legal_whether_or_not_the_target_has_it():
    text = 'func.func @main(%x: tensor<f64> {xpuc.input = "x"}) -> tensor<f64> { return %x : tensor<f64> }'
    assert "f64" in run_pass(LegalizeDevice(TARGETS["cpu"]), text)
    assert "f64" in run_pass(LEGALIZE, text)
