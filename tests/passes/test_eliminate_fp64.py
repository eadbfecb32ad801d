import pytest

from tests.helpers.filecheck import check_pass, filecheck, run_pass
from xpuc.compiler.opt import parse_pass
from xpuc.passes.eliminate_fp64 import EliminateFp64
from xpuc.support.errors import XpucError
from xpuc.targets.profiles import TARGETS

CPU, GPU = TARGETS["cpu"], TARGETS["intel-gpu"]

WIDENED = """
func.func @main(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %c = arith.constant 0.1 : f64
  %e64 = tensor.empty() : tensor<4xf64>
  %e32 = tensor.empty() : tensor<4xf32>
  %wide = linalg.map ins(%x : tensor<4xf32>) outs(%e64 : tensor<4xf64>) (%a: f32, %out: f64) {
    %w = arith.extf %a : f32 to f64
    %p = arith.mulf %w, %c : f64
    linalg.yield %p : f64
  } LOCATION
  %back = linalg.map ins(%wide : tensor<4xf64>) outs(%e32 : tensor<4xf32>) (%a: f64, %out: f32) {
    %n = arith.truncf %a : f64 to f32
    linalg.yield %n : f32
  }
  %scaled = linalg.map ins(%x : tensor<4xf32>) outs(%e32 : tensor<4xf32>) (%a: f32, %out: f32) {
    %n = arith.truncf %c : f64 to f32
    %s = arith.addf %a, %n : f32
    linalg.yield %s : f32
  }
  return %back, %scaled : tensor<4xf32>, tensor<4xf32>
}
"""
TOOLCHAINS = WIDENED.replace("LOCATION", "")
USERS = WIDENED.replace("LOCATION", 'loc("user-f64"("aten.mul#2"("Rope.forward"("/src/rope.py":12:0))))')

IN_SIGNATURE = """
func.func @main(%t: tensor<f64> {xpuc.input = "step"}) -> tensor<f64> {
  return %t : tensor<f64>
}
"""


@pytest.mark.parametrize("mode", ["auto", "emulate", "native", "demote", "error"])
@pytest.mark.parametrize("target", [CPU, GPU])
def test_what_the_toolchain_added_becomes_f32(target, mode):
    output = run_pass(EliminateFp64(target, mode), TOOLCHAINS)
    filecheck(output, "// CHECK-NOT: {{f64|extf|truncf}}")
    filecheck(output, "// CHECK: arith.constant 1.000000e-01 : f32")


def test_sizes_and_dense_constants():
    check_pass(
        EliminateFp64(GPU),
        """
        // CHECK: dense<[5.000000e-01, 0x7F800000]> : tensor<2xf32>
        // CHECK: dense<2.000000e+00> : tensor<2xf32>
        // CHECK: arith.sitofp %{{.*}} : i64 to f32
        // CHECK: arith.truncf %{{.*}} : f32 to f16
        func.func @main(%n: i64, %i: index) -> f16 {
          %table = arith.constant dense<[0.5, 1.0e300]> : tensor<2xf64>
          %splat = arith.constant dense<2.0> : tensor<2xf64>
          %a = tensor.extract %table[%i] : tensor<2xf64>
          %b = tensor.extract %splat[%i] : tensor<2xf64>
          %size = arith.sitofp %n : i64 to f64
          %sum = math.fma %a, %b, %size : f64
          %half = arith.truncf %sum : f64 to f16
          return %half : f16
        }
        """,
        counts={"f64": 0},
    )


@pytest.mark.parametrize(("target", "mode"), [(GPU, "auto"), (GPU, "emulate"), (CPU, "native")])
def test_the_users_f64_stays_and_a_constant_that_it_shares_is_split(target, mode):
    output = run_pass(EliminateFp64(target, mode), USERS)
    assert output.count("arith.truncf") == 1
    filecheck(
        output,
        """
        // CHECK: [[NARROW:%\\w+]] = arith.constant 1.000000e-01 : f32
        // CHECK: [[WIDE:%\\w+]] = arith.constant 1.000000e-01 : f64
        // CHECK: arith.mulf %{{.*}}, [[WIDE]] : f64
        // CHECK: arith.addf %{{.*}}, [[NARROW]] : f32
        """,
    )


@pytest.mark.parametrize(
    ("target", "mode", "cause"),
    [(GPU, "native", "intel-gpu lacks"), (CPU, "error", "'error' forbids")],
)
def test_the_users_f64_is_refused_with_its_line(target, mode, cause):
    with pytest.raises(XpucError, match=cause) as caught:
        run_pass(EliminateFp64(target, mode), USERS)
    assert caught.value.message.splitlines()[1:] == ["  aten.mul  1 use  rope.py:12 in Rope.forward"]
    assert "--fp64 demote" in caught.value.hint


def test_demote_takes_the_users_f64_too():
    assert "f64" not in run_pass(EliminateFp64(GPU, "demote"), USERS)


def test_the_signature_keeps_its_dtypes():
    for mode in ("auto", "emulate", "demote"):
        assert "-> tensor<f64>" in run_pass(EliminateFp64(GPU, mode), IN_SIGNATURE)
    for refusing in (EliminateFp64(GPU, "native"), EliminateFp64(CPU, "error")):
        with pytest.raises(XpucError, match="the input 'step'"):
            run_pass(refusing, IN_SIGNATURE)


def test_demote_converts_at_the_boundary():
    check_pass(
        EliminateFp64(GPU, "demote"),
        """
        // CHECK: arith.truncf %{{.*}} : f64 to f32
        // CHECK: { math.sin } ins(%{{.*}} : tensor<4xf32>)
        // CHECK: arith.extf %{{.*}} : f32 to f64
        func.func @main(%x: tensor<4xf64>) -> tensor<4xf64> {
          %empty = tensor.empty() : tensor<4xf64>
          %sines = linalg.map ins(%x : tensor<4xf64>) outs(%empty : tensor<4xf64>) (%a: f64, %out: f64) {
            %sine = math.sin %a : f64
            linalg.yield %sine : f64
          }
          return %sines : tensor<4xf64>
        }
        """,
    )


def test_a_bitcast_keeps_its_width():
    check_pass(
        EliminateFp64(CPU),
        """
        // CHECK: arith.bitcast %{{.*}} : f64 to i64
        func.func @main(%x: f32) -> i64 {
          %wide = arith.extf %x : f32 to f64
          %bits = arith.bitcast %wide : f64 to i64
          return %bits : i64
        }
        """,
    )


def test_an_unknown_mode_is_refused():
    with pytest.raises(XpucError, match="choose from auto, emulate, native, demote, error"):
        parse_pass("eliminate-fp64{mode=fast}", CPU)
