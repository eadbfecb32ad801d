"""Philox 4x32-10, from "Parallel random numbers: as easy as 1, 2, 3" (Salmon et al., 2011).

The key is the seed. The counter is the element's place, the number of the draw within the call, and the two
halves of the number of the call. So no element depends on another, or on how the work is scheduled.
"""

import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.dialects import arith, tensor

from xpuc.compiler.frontend.lowering.direct.builder import Builder, lowers, shape_of
from xpuc.compiler.frontend.primitives import random_bits

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9 - 2**32, 0xBB67AE85 - 2**32)


@lowers(random_bits)
def _random_bits(
    b: Builder, node: fx.Node, places: fx.Node, state: fx.Node | None = None, draw: int = 0
) -> ir.Value | None:
    if state is None:
        return None
    i32, i64, stored = b.element(torch.int32), b.element(torch.int64), b.tensor(state)

    def halves(wide: ir.Value) -> tuple[ir.Value, ir.Value]:
        return arith.trunci(i32, wide), arith.trunci(i32, arith.shrui(wide, arith.constant(i64, 32)))

    def multiply(word: ir.Value, factor: int) -> tuple[ir.Value, ir.Value]:
        return halves(arith.muli(arith.extui(i64, word), arith.constant(i64, factor)))

    def first_two_words(place: ir.Value, _: ir.Value) -> ir.Value:
        seed, call = (tensor.extract(stored, [arith.constant(ir.IndexType.get(), at)]) for at in (0, 1))
        key = list(halves(seed))
        words = [arith.trunci(i32, place), arith.constant(i32, draw), *halves(call)]
        for _round in range(_ROUNDS):
            (low0, high0), (low1, high1) = map(multiply, words[::2], _MULTIPLIERS)
            words = [
                arith.xori(arith.xori(high1, words[1]), key[0]),
                low1,
                arith.xori(arith.xori(high0, words[3]), key[1]),
                low0,
            ]
            key = [arith.addi(key[half], arith.constant(i32, _KEY_STEPS[half])) for half in (0, 1)]
        low, high = (arith.extui(i64, word) for word in words[:2])
        return arith.ori(low, arith.shli(high, arith.constant(i64, 32)))

    return b.generic([(b.tensor(places), [0]), (b.empty(shape_of(node), i64), [0])], 1, first_two_words)
