"""Binary searches, each a reduction whose steps settle one bit of the answer, from the highest down."""

from collections.abc import Callable, Sequence

import sympy
import torch
from torch import fx
from torch.utils._sympy.functions import Max, Min
from torch_mlir import ir
from torch_mlir.dialects import arith, linalg, tensor

from xpuc.compiler.frontend.decompositions.rules import largest_value
from xpuc.compiler.frontend.lowering.direct.builder import Builder, example_of, lowers, shape_of
from xpuc.compiler.frontend.primitives import count_below, merge_runs

_Int = arith.CmpIPredicate


@lowers(count_below)
def _count_below(b: Builder, node: fx.Node, keys: fx.Node, probes: fx.Node, inclusive: bool) -> ir.Value:
    bits = largest_value(example_of(keys).shape[-1]).bit_length()
    if not bits:
        return b.filled(shape_of(node), b.element(torch.int32), 0)
    row = _Row(b, keys)

    def reaches(count: ir.Value, probe: ir.Value) -> ir.Value:
        key = row.at(arith.subi(count, _int32(1)))
        below = arith.cmpi(_Int.sle if inclusive else _Int.slt, key, probe)
        return arith.andi(arith.cmpi(_Int.ule, count, row.length), below)

    return _largest(b, node, Min(bits, shape_of(keys)[-1]), reaches, [b.tensor(probes)])


@lowers(merge_runs)
def _merge_runs(b: Builder, node: fx.Node, keys: fx.Node, width: int) -> ir.Value:
    """Each place finds how the places before it are shared between the two runs, and takes what is next."""
    row, shape = _Row(b, keys), shape_of(node)

    def reaches(extra: ir.Value) -> ir.Value:
        pair = _Pair(row, width)
        first, second = pair.heads(extra)
        in_order = arith.cmpi(_Int.sle, row.at(arith.subi(first, _int32(1))), row.at(second))
        return arith.andi(arith.cmpi(_Int.sle, extra, pair.room), in_order)

    def source(extra: ir.Value, _: ir.Value) -> ir.Value:
        pair = _Pair(row, width)
        first, second = pair.heads(extra)
        in_order = arith.cmpi(_Int.sle, row.at(first), row.at(second))
        leads = arith.ori(arith.cmpi(_Int.sge, second, pair.end), in_order)
        return arith.select(arith.andi(arith.cmpi(_Int.slt, first, pair.middle), leads), first, second)

    # A dynamic row that has no second run takes one step.
    extras = _largest(b, node, Min(width.bit_length(), Max(shape[-1] - width, 1)), reaches)
    loops = range(len(shape))
    return b.generic([(extras, loops), (b.empty(shape, b.element(torch.int32)), loops)], len(shape), source)


def _largest(
    b: Builder,
    node: fx.Node,
    bits: sympy.Expr,
    holds: Callable[..., ir.Value],
    given: Sequence[ir.Value] = (),
) -> ir.Value:
    """For each element, the largest number of `bits` bits that `holds`, given the elements of `given`."""
    shape, int32 = shape_of(node), b.element(torch.int32)
    loops, top = range(len(shape)), arith.trunci(int32, b.integer(bits - 1))

    def settle(*elements: ir.Value) -> ir.Value:
        *others, _, found = elements
        tried = arith.ori(found, arith.shli(_int32(1), arith.subi(top, _loop(len(shape)))))
        return arith.select(holds(tried, *others), tried, found)

    steps, start = (b.empty([bits], int32), [len(shape)]), (b.filled(shape, int32, 0), loops)
    return b.generic([*((each, loops) for each in given), steps, start], len(shape) + 1, settle)


class _Row:
    """The keys along the last axis, in a generic whose first loops run along the other axes."""

    def __init__(self, b: Builder, keys: fx.Node) -> None:
        self._keys, self.axis = b.tensor(keys), len(shape_of(keys)) - 1
        self.length = arith.trunci(b.element(torch.int32), b.integer(shape_of(keys)[-1]))

    def at(self, place: ir.Value) -> ir.Value:
        """A place outside the row gives some key in it."""
        inside = arith.minui(place, arith.subi(self.length, _int32(1)))
        leading = [linalg.IndexOp(loop).result for loop in range(self.axis)]
        return tensor.extract(self._keys, [*leading, arith.index_cast(ir.IndexType.get(), inside)])


class _Pair:
    """The two runs that the current place is merged from. The row's end may cut them short."""

    def __init__(self, row: _Row, width: int) -> None:
        def run_after(start: ir.Value) -> ir.Value:
            return arith.addi(start, arith.minsi(arith.subi(row.length, start), _int32(width)))

        self._place = _loop(row.axis)
        start = arith.muli(arith.divui(arith.shrui(self._place, _int32(1)), _int32(width)), _int32(width))
        start = arith.addi(start, start)
        self.middle = run_after(start)
        self.end = run_after(self.middle)
        self._earliest = arith.maxsi(start, arith.subi(self._place, arith.subi(self.end, self.middle)))
        self.room = arith.subi(arith.minsi(self.middle, self._place), self._earliest)

    def heads(self, extra: ir.Value) -> tuple[ir.Value, ir.Value]:
        """What is next in each run, if the first has given `extra` more than it must, up to `room`."""
        first = arith.addi(self._earliest, extra)
        return first, arith.addi(self.middle, arith.subi(self._place, first))


def _loop(loop: int) -> ir.Value:
    return arith.index_cast(ir.IntegerType.get_signless(32), linalg.IndexOp(loop).result)


def _int32(number: int) -> ir.Value:
    return arith.constant(ir.IntegerType.get_signless(32), number)
