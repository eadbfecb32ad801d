"""An operand may be empty in one call, as `x[1:]` is for one row, while the kernel still runs."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

from tests.helpers.eager import assert_matches_eager
from tests.helpers.tiles import force_tile
from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.gpu.gemm_tiles import GpuTile
from xpuc.ir.expr import ONE, is_nonnegative
from xpuc.ir.ops import is_tensor, producer


class Rest(nn.Linear):
    def forward(self, x):
        return super().forward(x[1:])


def attend_to_the_rest(blocks):
    keys = blocks.flatten(0, 1)[64:]
    return attend(blocks[0], keys, keys)


def square_the_rest(blocks):
    rows = blocks.flatten(0, 1)[64:]
    return rows.T @ rows


def square_what_is_stored(blocks):
    rows = blocks[1:].flatten(0, 1).softmax(-1)
    return rows.T @ rows


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (Rest(64, 40), [64]),
        *((each, [64, 32]) for each in (attend_to_the_rest, square_the_rest, square_what_is_stored)),
    ],
)
def test_loads_stay_in_their_buffers(model, shape, monkeypatch):
    """No driver shows a stray read whose value is not used, so the offsets are held to their bounds."""
    loads, element = [], Evaluator.element

    def noting(self, tensor, index):
        multiplies, is_unconditional = (
            self.dispatch.roles or self.dispatch.attention,
            not self.k._scope.maps[1:],
        )
        if multiplies and is_unconditional and is_tensor(tensor) and producer(tensor) is None:
            ones = {each: ONE for symbol in self.shapes.symbols.values() for each in symbol.variables}
            count = self.dispatch.layout(tensor).count(self.shapes.of(tensor))
            loads.append((self.dispatch.offset(tensor, index).substitute(ones), count.substitute(ones)))
        return element(self, tensor, index)

    monkeypatch.setattr(Evaluator, "element", noting)
    force_tile(monkeypatch, GpuTile(32, 32, 32, 4, 4, 4))
    options = {"dynamic_shapes": ({0: Dim.DYNAMIC(max=5)},), "further_inputs": [(torch.randn(1, *shape),)]}
    assert_matches_eager(model, torch.randn(4, *shape), targets=["vulkan"], **options)
    assert loads
    for offset, count in loads:
        assert is_nonnegative(offset) and is_nonnegative(count - 1 - offset)


def test_a_product_over_no_depth_is_zero():
    """The depth is a multiple of every tile's, so that no tile is known to be cut short."""

    def square(blocks):
        rows = blocks[1:].flatten(0, 1)
        return rows.T @ rows

    options = {"dynamic_shapes": ({0: Dim.DYNAMIC(max=5)},), "further_inputs": [(torch.randn(1, 256, 32),)]}
    assert_matches_eager(square, torch.randn(4, 256, 32), **options)
