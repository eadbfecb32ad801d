"""The passes that rewrite ops within a function."""

import pytest

from tests.helpers.filecheck import check_pass, run_pass
from tests.passes.snippets import dense_layer, dynamic, row_sums
from xpuc import XpucError
from xpuc.passes.expand_scans import ExpandScans
from xpuc.passes.guard_indices import GuardIndices
from xpuc.passes.lower_precision import LowerPrecision
from xpuc.passes.normalize import Normalize
from xpuc.passes.resolve_shapes import ResolveShapes
from xpuc.passes.split_reductions import SplitReductions
from xpuc.passes.widen_halves import WidenHalves


def test_normalize_makes_named_ops_generic():
    checks = """
    // CHECK-COUNT-4: linalg.generic
    // CHECK-NOT: linalg.{{transpose|fill|matmul|map}}
    """
    check_pass(Normalize(), dense_layer() + checks)


def test_normalize_nests_a_long_concatenation():
    text = f"""
    // CHECK: [[A:%\\w+]] = tensor.concat dim(0) {{{{.*}}}} -> tensor<16xf32>
    // CHECK: [[B:%\\w+]] = tensor.concat dim(0) {{{{.*}}}} -> tensor<4xf32>
    // CHECK: tensor.concat dim(0) [[A]], [[B]] :
    func.func @f(%x: tensor<2xf32>) -> tensor<20xf32> {{
      %y = tensor.concat dim(0) {", ".join(["%x"] * 10)}
          : ({", ".join(["tensor<2xf32>"] * 10)}) -> tensor<20xf32>
      return %y : tensor<20xf32>
    }}
    """
    check_pass(Normalize(), text)


def _asserting(predicate, bound):
    return dynamic(f"""
    func.func @f(%x: tensor<?xf32> {{xpuc.shape = ["n"]}}) -> tensor<?xf32> {{
      %zero = arith.constant 0 : index
      %bound = arith.constant {bound} : index
      %n = tensor.dim %x, %zero : tensor<?xf32>
      %holds = arith.cmpi {predicate}, %n, %bound : index
      cf.assert %holds, "the size is wrong"
      %twice = arith.addi %n, %n : index
      %y = tensor.empty(%twice) : tensor<?xf32>
      return %y : tensor<?xf32>
    }}""")


def test_resolve_shapes_writes_sizes_in_symbols_and_moves_asserts_to_the_host():
    checks = """
    // CHECK: xpuc.checks = {{.*}}"n"{{.*}}"the size is wrong"
    // CHECK-NOT: {{tensor.dim|cf.assert}}
    // CHECK: [[SIZE:%\\w+]] = "xpuc.size"() {value = ["*", 2, "n"]}
    // CHECK: tensor.empty([[SIZE]])
    """
    check_pass(ResolveShapes(), _asserting("sle", 512) + checks)


def test_resolve_shapes_drops_an_assert_that_the_bounds_prove():
    check_pass(ResolveShapes(), _asserting("sgt", 0) + "// CHECK-NOT: the size is wrong")


def test_resolve_shapes_refuses_an_assert_that_cannot_hold():
    with pytest.raises(XpucError, match="the size is wrong"):
        run_pass(ResolveShapes(), _asserting("sgt", 4096))


def test_guard_indices_tests_those_from_data_only():
    text = """
    // CHECK-COUNT-1: cf.assert
    // CHECK: [[ROW:%\\w+]] = arith.index_cast
    // CHECK: [[INSIDE:%\\w+]] = arith.cmpi ult, [[ROW]], %c10
    // CHECK-NEXT: cf.assert [[INSIDE]], "an index is out of range for dimension 0, of size 10"
    // CHECK-NEXT: tensor.extract
    func.func @f(%table: tensor<10x4xf32>, %rows: tensor<4xi64>) -> tensor<4xf32> {
      %empty = tensor.empty() : tensor<4xf32>
      %y = linalg.map ins(%rows : tensor<4xi64>) outs(%empty : tensor<4xf32>) (%wanted: i64, %out: f32) {
        %row = arith.index_cast %wanted : i64 to index
        %column = linalg.index 0 : index
        %found = tensor.extract %table[%row, %column] : tensor<10x4xf32>
        linalg.yield %found : f32
      }
      return %y : tensor<4xf32>
    }
    """
    check_pass(GuardIndices(), text)


@pytest.mark.parametrize(("length", "rounds"), [(2, 1), (256, 1), (257, 3), (8193, 5)])
def test_expand_scans_takes_two_reductions_for_each_level_of_blocks(length, rounds):
    type = f"tensor<{length}xf32>"
    text = f"""
    // CHECK-NOT: tm_tensor
    // CHECK-COUNT-{rounds}: "reduction"
    func.func @f(%x: {type}, %start: tensor<f32>) -> {type} {{
      %empty = tensor.empty() : {type}
      %y:2 = tm_tensor.scan dimension(0) inclusive(true) ins(%x : {type})
          outs(%empty, %start : {type}, tensor<f32>) {{
      ^bb0(%a: f32, %b: f32):
        %sum = arith.addf %a, %b : f32
        tm_tensor.yield %sum : f32
      }} -> {type}, tensor<f32>
      return %y#0 : {type}
    }}
    """
    check_pass(ExpandScans(), text)


def test_lower_precision_narrows_the_factors_and_the_weight_but_not_the_sum():
    checks = """
    // CHECK: @layer(%arg0: tensor<8x64xf32> {{.*}}, %arg1: tensor<32x64xf16> {{.*}}) -> tensor<8x32xf32>
    // CHECK-COUNT-1: arith.truncf
    // CHECK: tensor<8x64xf16>, tensor<64x32xf16>) outs({{.*}} : tensor<8x32xf32>)
    // CHECK: arith.mulf {{.*}} : f32
    // CHECK: math.exp {{.*}} : f32
    """
    check_pass([Normalize(), LowerPrecision("f16")], dense_layer() + checks)


def test_lower_precision_keeps_the_type_of_an_argument_that_is_no_weight():
    checks = """
    // CHECK: %arg1: tensor<32x64xf32>
    // CHECK-COUNT-2: arith.truncf {{.*}} to bf16
    """
    check_pass([Normalize(), LowerPrecision("bf16")], dense_layer(weight_notes="") + checks)


def test_widen_halves_rounds_once_and_keeps_the_signature():
    checks = """
    // CHECK: @layer(%arg0: tensor<8x64xf16> {{.*}}, %arg1: tensor<32x64xf16> {{.*}}) -> tensor<8x32xf16>
    // CHECK-COUNT-1: arith.truncf
    // CHECK: arith.mulf {{.*}} : f32
    // CHECK: math.exp {{.*}} : f32
    // CHECK: arith.truncf
    """
    check_pass([Normalize(), WidenHalves()], dense_layer().replace("f32", "f16") + checks)


def test_widen_halves_leaves_the_type_that_was_asked_for():
    check_pass([Normalize(), WidenHalves("f16")], dense_layer().replace("f32", "f16") + "// CHECK-NOT: f32")


def test_split_reductions_reduces_whole_chunks_and_then_their_results_with_the_rest():
    checks = """
    // CHECK: tensor.expand_shape {{.*}} into tensor<2x12x8xf32>
    // CHECK: ["parallel", "parallel", "reduction"]
    // CHECK: tensor.concat {{.*}} (tensor<2x12xf32>, tensor<2x4xf32>)
    // CHECK: ["parallel", "reduction"]{{.*}} outs(%arg1
    """
    check_pass([Normalize(), SplitReductions(longest=64, chunk=8)], row_sums(2, 100) + checks)


def test_split_reductions_leaves_a_row_as_long_as_a_vocabulary():
    check_pass([Normalize(), SplitReductions()], row_sums(1, 128_256) + '// CHECK-COUNT-1: "reduction"')
