"""The passes that rewrite ops within a function."""

import pytest

from tests.helpers.filecheck import check_pass, run_pass
from tests.passes.snippets import dense_layer, dynamic, row_sums
from xpuc import XpucError
from xpuc.passes.expand_scans import ExpandScans
from xpuc.passes.fusion.fuse import Fuse
from xpuc.passes.guard_indices import GuardIndices
from xpuc.passes.layouts import Layouts
from xpuc.passes.lower_precision import LowerPrecision
from xpuc.passes.normalize import Normalize
from xpuc.passes.pack_filters import PackFilters
from xpuc.passes.quantize import Quantize
from xpuc.passes.resolve_shapes import ResolveShapes
from xpuc.passes.split_k import SplitK
from xpuc.passes.split_reductions import SplitReductions
from xpuc.passes.widen_halves import WidenHalves
from xpuc.targets.profiles import TARGETS


def test_normalize_makes_named_ops_generic():
    checks = """
    // CHECK-NOT: linalg.{{transpose|fill|matmul|map}}
    """
    check_pass(Normalize(), dense_layer() + checks, counts={"linalg.generic": 4})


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
    check_pass(GuardIndices(), text, counts={"cf.assert": 1})


@pytest.mark.parametrize(
    ("length", "scans", "reductions"), [(64, 1, 0), (256, 0, 1), (257, 2, 0), (8193, 1, 1)]
)
def test_expand_scans_leaves_a_short_scan_for_each_level_of_blocks(length, scans, reductions):
    type = f"tensor<{length}xf32>"
    text = f"""
    // CHECK: return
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
    check_pass(ExpandScans(), text, counts={"tm_tensor.scan": scans, '"reduction"': reductions})


def test_lower_precision_narrows_the_factors_and_the_weight_but_not_the_accumulator():
    checks = """
    // CHECK: @layer(%arg0: tensor<8x64xf32> {{.*}}, %arg1: tensor<32x64xf16> {{.*}}) -> tensor<8x32xf32>
    // CHECK: tensor<8x64xf16>, tensor<64x32xf16>) outs({{.*}} : tensor<8x32xf32>)
    // CHECK: arith.mulf {{.*}} : f32
    // CHECK: math.exp {{.*}} : f32
    """
    check_pass([Normalize(), LowerPrecision("f16")], dense_layer() + checks, counts={"arith.truncf": 1})


def test_lower_precision_keeps_the_type_of_an_argument_that_is_no_weight():
    checks = """
    // CHECK: %arg1: tensor<32x64xf32>
    // CHECK-COUNT-2: arith.truncf {{.*}} to bf16
    """
    check_pass(
        [Normalize(), LowerPrecision("bf16")],
        dense_layer(weight_attributes="") + checks,
        counts={"arith.truncf": 2},
    )


@pytest.mark.parametrize(("keeps", "stored"), [(False, "f16"), (True, "f32")])
def test_lower_precision_can_leave_constants_as_they_are_stored(keeps, stored):
    text = dense_layer('{xpuc.weight = "w", xpuc.constant}') + f"// CHECK: %arg1: tensor<32x64x{stored}>"
    check_pass([Normalize(), LowerPrecision(keeps_constants=keeps)], text)


def test_quantize_takes_codes_and_scales_and_expands_them_inline():
    checks = """
    // CHECK: %arg1: tensor<32x64xi8> {xpuc.quantization = {axis = 1 : i64, bits = 8 : i64, dtype = "float32",
    // CHECK-SAME: group = 64 : i64, scales = "w.scales", shape = [32, 64]}, xpuc.weight = "w"}
    // CHECK-SAME: %arg2: tensor<32x1xbf16> {xpuc.weight = "w.scales"}
    // CHECK: [[WIDE:%\\w+]] = linalg.generic {{.*}}d1 floordiv 64{{.*}} ins(%arg1, %arg2 {{.*}} xpuc.inline}
    // CHECK: arith.sitofp
    // CHECK: arith.mulf
    // CHECK: ins([[WIDE]] : tensor<32x64xf32>)
    """
    check_pass([Normalize(), Quantize(8)], dense_layer() + checks, counts={"xpuc.inline": 1})


def test_quantize_packs_two_codes_of_four_bits_in_a_byte():
    checks = """
    // CHECK: %arg1: tensor<32x32xi8> {{.*}}bits = 4{{.*}} %arg2: tensor<32x2xbf16>
    // CHECK: dense<[28, 24]>
    // CHECK: d1 floordiv 2){{.*}}d1 floordiv 32){{.*}}d1 mod 2
    // CHECK: arith.shli
    // CHECK-NEXT: arith.constant 28
    // CHECK-NEXT: arith.shrsi
    """
    check_pass([Normalize(), Quantize(4)], dense_layer() + checks)


@pytest.mark.parametrize(
    "text",
    [
        dense_layer('{xpuc.weight = "w", xpuc.exact}'),
        dense_layer('{xpuc.weight = "w", xpuc.constant}'),
        dense_layer('{xpuc.state = "w"}'),
        dense_layer().replace("64", "4"),
        dense_layer()
        .replace("-> tensor<8x32xf32> {", "-> tensor<32x64xf32> {")
        .replace("%z : tensor<8x32", "%w : tensor<32x64"),
    ],
    ids=["exact", "constant", "state", "short K", "returned"],
)
def test_quantize_leaves_what_must_stay_or_would_save_little(text):
    check_pass([Normalize(), Quantize(8)], text, counts={"xi8>": 0, "scales": 0})


def half_gemm(rows, depth, element="f16"):
    left, right, result = (
        f"tensor<{rows}x{depth}x{element}>",
        f"tensor<{depth}x64x{element}>",
        f"tensor<{rows}x64xf32>",
    )
    return f"""
    func.func @f(%a: {left}, %b: {right}, %bias: {result}) -> {result} {{
      %y = linalg.matmul ins(%a, %b : {left}, {right}) outs(%bias : {result}) -> {result}
      return %y : {result}
    }}
    """


def test_split_k_makes_a_batch_of_gemms_from_zero_and_adds_the_bias_once():
    checks = """
    // CHECK: [[A:%\\w+]] = tensor.expand_shape %arg0 {{.*}} into tensor<64x3x768xf16>
    // CHECK: [[B:%\\w+]] = tensor.expand_shape %arg1 {{.*}} into tensor<3x768x64xf16>
    // CHECK: [[ZERO:%\\w+]] = arith.constant 0.0
    // CHECK: linalg.yield [[ZERO]]
    // CHECK: [[PARTS:%\\w+]] = linalg.generic
    // CHECK-SAME: ins([[A]], [[B]] : {{.*}} outs({{.*}} : tensor<3x64x64xf32>)
    // CHECK: ins([[PARTS]], [[PARTS]], [[PARTS]], %arg2 :
    """
    check_pass(
        [Normalize(), SplitK()], half_gemm(64, 2304) + checks, counts={'"reduction"': 1, "arith.addf": 4}
    )


@pytest.mark.parametrize(
    "text",
    [
        half_gemm(64, 1520),
        half_gemm(64, 1540),
        half_gemm(8, 2304),
        half_gemm(8192, 2304),
        half_gemm(64, 2304, "f32"),
    ],
    ids=["short K", "unaligned K", "few rows", "fills the device", "fp32"],
)
def test_split_k_leaves_a_gemm_that_would_not_gain(text):
    assert run_pass([Normalize(), SplitK()], text) == run_pass(Normalize(), text)


def convolution(role, side=32):
    image, result = f"tensor<1x4x{side + 2}x{side + 2}xf32>", f"tensor<1x8x{side}x{side}xf32>"
    return f"""
    func.func @f(%x: {image} {{xpuc.input = "x"}}, %w: tensor<8x4x3x3xf32> {{xpuc.{role} = "w"}})
        -> {result} {{
      %zeros = arith.constant dense<0.0> : {result}
      %y = linalg.conv_2d_nchw_fchw ins(%x, %w : {image}, tensor<8x4x3x3xf32>)
          outs(%zeros : {result}) -> {result}
      return %y : {result}
    }}
    """


@pytest.mark.parametrize("role", ["input", "state"])
def test_pack_filters_copies_those_that_change_so_that_layouts_packs_them(role):
    checks = """
    // CHECK: [[COPY:%\\w+]] = linalg.generic {{.*}} ins(%arg1 : {{.*}} {xpuc.packed}
    // CHECK: ins(%arg0, [[COPY]] :
    """
    check_pass([Normalize(), PackFilters()], convolution(role) + checks)
    checks = (
        "// CHECK: @f_0({{.*}}) -> (tensor<8x4x3x3xf32> {xpuc.layout{{.*}}order = [0, 2, 3, 1], panel = 16"
    )
    check_pass([Normalize(), PackFilters(), Fuse(), Layouts(TARGETS["cpu"])], convolution(role) + checks)


@pytest.mark.parametrize(
    "text",
    [convolution("weight"), convolution("state", side=31), dense_layer('{xpuc.state = "w"}')],
    ids=["fixed", "few pixels", "matmul"],
)
def test_pack_filters_leaves_what_would_not_repay_a_copy(text):
    assert run_pass([Normalize(), PackFilters()], text) == run_pass(Normalize(), text)


def test_widen_halves_rounds_once_and_keeps_the_signature():
    checks = """
    // CHECK: @layer(%arg0: tensor<8x64xf16> {{.*}}, %arg1: tensor<32x64xf16> {{.*}}) -> tensor<8x32xf16>
    // CHECK: arith.mulf {{.*}} : f32
    // CHECK: math.exp {{.*}} : f32
    // CHECK: arith.truncf
    """
    check_pass(
        [Normalize(), WidenHalves()], dense_layer().replace("f32", "f16") + checks, counts={"arith.truncf": 1}
    )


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
    check_pass([Normalize(), SplitReductions()], row_sums(1, 128_256), counts={'"reduction"': 1})
