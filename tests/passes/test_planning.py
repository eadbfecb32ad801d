"""The passes that turn a function into programs of kernels and buffers."""

import pytest

from tests.helpers.filecheck import check_pass, run_pass
from tests.passes.snippets import dense_layer, dynamic, squarings
from xpuc import XpucError
from xpuc.passes.fusion.fuse import Fuse
from xpuc.passes.hoist import Hoist
from xpuc.passes.layouts import Layouts
from xpuc.passes.normalize import Normalize
from xpuc.passes.plan_memory import PlanMemory
from xpuc.targets.profiles import TARGETS


def test_hoist_moves_the_work_on_a_weight_to_init():
    checks = """
    // CHECK: @layer(%arg0: {{.*}}, %arg1: tensor<64x32xf32> {xpuc.derived = 0 : i64})
    // CHECK: ins(%arg0, %arg1 :
    // CHECK: @init(%arg0: tensor<32x64xf32> {xpuc.weight = "w"}) -> (tensor<64x32xf32> {xpuc.derived = 0
    """
    check_pass([Normalize(), Hoist()], dense_layer() + checks)


def test_hoist_leaves_state_alone():
    checks = """
    // CHECK-NOT: xpuc.derived
    // CHECK: @init()
    """
    check_pass([Normalize(), Hoist()], dense_layer('{xpuc.state = "w"}') + checks)


def test_hoist_keeps_no_result_that_is_far_larger_than_its_weights():
    text = """
    // CHECK: math.exp
    // CHECK: @init()
    func.func @f(%w: tensor<2048xf32> {xpuc.weight = "w"}) -> tensor<2048x2048xf32> {
      %empty = tensor.empty() : tensor<2048x2048xf32>
      %wide = linalg.broadcast ins(%w : tensor<2048xf32>) outs(%empty : tensor<2048x2048xf32>)
          dimensions = [0]
      %y = linalg.map { math.exp } ins(%wide : tensor<2048x2048xf32>) outs(%empty : tensor<2048x2048xf32>)
      return %y : tensor<2048x2048xf32>
    }
    """
    check_pass([Normalize(), Hoist()], text)


def test_fuse_gives_a_matmul_its_view_and_its_epilogue():
    checks = """
    // CHECK: call @layer_0(%arg1, %arg0)
    // CHECK: func.func private @layer_0{{.*}} {xpuc.domain = [8, 32, 64], xpuc.reduced = [2]}
    // CHECK: arith.mulf
    // CHECK: math.exp
    """
    check_pass([Normalize(), Fuse()], dense_layer() + checks, counts={"call @": 1})


def test_fuse_parts_roots_that_read_each_other_out_of_place():
    check_pass([Normalize(), Fuse()], squarings(3), counts={"call @": 3})


def test_fuse_refuses_a_generic_that_writes_only_part_of_its_output():
    text = """
    func.func @f(%x: tensor<4xf32>, %y: tensor<4x4xf32>) -> tensor<4x4xf32> {
      %z = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i, i)>],
          iterator_types = ["parallel"]} ins(%x : tensor<4xf32>) outs(%y : tensor<4x4xf32>) {
      ^bb0(%a: f32, %b: f32):
        linalg.yield %a : f32
      } -> tensor<4x4xf32>
      return %z : tensor<4x4xf32>
    }
    """
    with pytest.raises(XpucError, match="cannot be compiled"):
        run_pass(Fuse(), text)


def test_layouts_packs_a_weight_alike_where_it_is_written_and_where_it_is_read():
    checks = """
    // CHECK: private @layer_0({{.*}} tensor<64x32xf32> {xpuc.layout = [[PACKED:.*panel = 16[^}]*.]]}
    // CHECK: private @init_0({{.*}}) -> (tensor<64x32xf32> {xpuc.layout = [[PACKED]]})
    """
    check_pass(
        [Normalize(), Hoist(), Fuse(), Layouts(TARGETS["cpu"])],
        dense_layer() + checks,
        counts={"xpuc.layout": 2},
    )


def test_plan_memory_lets_a_chain_take_turns_with_two_buffers():
    checks = """
    // CHECK: xpuc.buffer = 0{{.*}} {xpuc.buffers = [256, 256]}
    // CHECK-NEXT: {xpuc.into = [1]}
    // CHECK-NEXT: {xpuc.barrier, xpuc.into = [0]}
    // CHECK-NEXT: {xpuc.barrier, xpuc.into = [1]}
    """
    check_pass([Normalize(), Fuse(), PlanMemory()], squarings(3) + checks)


def test_plan_memory_runs_independent_calls_together_and_sizes_buffers_in_symbols():
    text = """
    // CHECK: xpuc.buffers = {{.."\\*", 4, "n"., ."\\*", 4, "n"., ."\\*", 4, "n"..}}
    // CHECK-NOT: xpuc.barrier
    func.func @f(%x: tensor<?xf32> {xpuc.input = "x", xpuc.shape = ["n"]}) -> (tensor<?xf32>, tensor<?xf32>) {
      %y = linalg.map { math.exp } ins(%x : tensor<?xf32>) outs(%x : tensor<?xf32>)
      %z = linalg.map { math.sin } ins(%x : tensor<?xf32>) outs(%x : tensor<?xf32>)
      return %y, %z : tensor<?xf32>, tensor<?xf32>
    }
    """
    check_pass([Normalize(), Fuse(), PlanMemory()], dynamic(text))
