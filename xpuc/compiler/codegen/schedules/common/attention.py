"""What the attention schedules share: the operands by head, and the softmax that runs over blocks of keys.

Each row keeps the largest score so far, the sum of its weights, and the weighted sum of the values. A block
with a larger score shrinks both sums before it adds to them. So memory does not depend on the number of
keys.
"""

import math

import numpy as np
from torch_mlir import ir

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.math import functions
from xpuc.compiler.codegen.math.floats import divide_roughly
from xpuc.compiler.codegen.schedules.common.space import Space, loops_at
from xpuc.compiler.codegen.spirv.builder import Value
from xpuc.ir.expr import Expr, Index, minimum
from xpuc.ir.ops import element_of
from xpuc.ir.views import Read, confine

LOWEST = float(np.finfo(np.float32).min)
"""Where the largest score starts. From -inf, a block that is all masked would give NaN."""


class Heads:
    """A head is one step of the batch axes."""

    def __init__(self, evaluator: Evaluator, *, backwards: bool = False) -> None:
        """`backwards`, key 0 is the last."""
        self._backwards = backwards
        self.evaluator, self.k, dispatch = evaluator, evaluator.k, evaluator.dispatch
        assert dispatch.attention is not None
        self.op = dispatch.attention
        self.batch = Space(dispatch, dispatch.parallel[:-2])
        self.rows, columns = dispatch.extents[-2:]
        self.keys, depth = dispatch.shapes.of(self.op.key)[-2:]
        self.depth, self.columns = depth.offset, columns.offset
        """Of a key and of a value. Both are static."""
        self.elements = [element_of(factor) for factor in self.op.factors]

    def query(self, head: Expr, row: Expr, step: Expr) -> Value:
        return self.evaluator.element(self.op.query, self._index(head, row, step))

    def key(self, head: Expr, key: Expr, step: Expr) -> Value:
        return self.evaluator.element(self.op.key, self._index(head, self.place(key), step))

    def value(self, head: Expr, key: Expr, column: Expr) -> Value:
        return self.evaluator.element(self.op.value, self._index(head, self.place(key), column))

    def place(self, key: Expr) -> Expr:
        """Its index in the tensors."""
        return self.keys - 1 - key if self._backwards else key

    def read(self, tensor: ir.Value, head: Expr, *within: Expr) -> Read:
        return Read(tensor, self._index(head, *within))

    def keys_seen(self, end: Expr) -> Expr:
        """How many keys the rows before `end` need."""
        return minimum(self.keys, end) if self.op.is_causal else self.keys

    def score(self, product: Value, head: Expr, row: Expr, key: Expr) -> Value:
        """From the product of a query and a key. Either may lie past the end; such a key scores -inf."""
        score = product if self.op.scale == 1 else product * self.op.scale
        for read in self.bias_reads(head, row, key):
            score += self.evaluator.element(read.source, read.index)
        seen = self.k.holds([*confine(key, self.keys)[1], *[row - key] * self.op.is_causal])
        return seen.select(score, -math.inf) if seen else score

    def bias_reads(self, head: Expr, row: Expr, key: Expr) -> list[Read]:
        """One, or none without a bias."""
        index = self._index(head, confine(row, self.rows)[0], self.place(confine(key, self.keys)[0]))
        return [] if self.op.bias is None else [Read(self.op.bias, index)]

    def write(self, head: Expr, row: Expr, column: Expr, total: Value, weights: Value) -> None:
        """The epilogue, from a weighted sum of values and the sum of the weights."""
        self.evaluator.totals[self.op.op.result] = weights.equals(0).select(
            0, total * divide_roughly(weights.like(1), weights)
        )
        self.evaluator.store(self.evaluator.dispatch.results, self._index(head, row, column))

    def _index(self, head: Expr, *within: Expr) -> Index:
        return (*loops_at(self.evaluator.dispatch, self.batch.at(head))[:-2], *within)


def larger(peak: Value, score: Value) -> Value:
    """A NaN is passed over here. It reaches the result through its weight."""
    return (score > peak).select(score, peak)


def weight(score: Value, peak: Value) -> Value:
    """A shader's `exp2` needs no range reduction here: it loses accuracy only as the weight dwindles."""
    if score.k.target.flavour == "shader":
        return functions.exp2((score - peak) * (1 / functions.LN2))
    if score.k.target.family == "cpu":
        return functions.exp_of_nonpositive(score - peak)
    return functions.call("exp", score - peak)
