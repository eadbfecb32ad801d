"""Typed views of `linalg.generic`, and a way to make one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias

from torch_mlir import ir

from xpuc.format.sizes import Size, symbols_in
from xpuc.ir.dialect import EXPERTS
from xpuc.ir.expr import ZERO, Expr, Index, from_size
from xpuc.ir.ops import (
    body_of,
    create,
    element_of,
    element_type,
    is_tensor,
    is_used,
    operations,
    producer,
    to_attribute,
)

_AFFINE_OPERATORS = {
    ir.AffineAddExpr: "+",
    ir.AffineMulExpr: "*",
    ir.AffineFloorDivExpr: "//",
    ir.AffineModExpr: "%",
}


Maps: TypeAlias = tuple[tuple[Size, ...], ...]
"""For each operand of a generic, its index in terms of the loops."""

COMBINERS = {
    f"arith.{name}"
    for names in ("addf mulf maximumf minimumf", "addi muli maxsi minsi maxui minui andi ori xori")
    for name in names.split()
}


def affine_size(expression: ir.AffineExpr) -> Size:
    """An affine expression as data, over the names `d0`, `d1` ... and `s0`, `s1` ..."""
    if isinstance(expression, ir.AffineConstantExpr):
        return int(expression.value)
    if isinstance(expression, ir.AffineDimExpr | ir.AffineSymbolExpr):
        return str(expression)
    left, right = affine_size(expression.lhs), affine_size(expression.rhs)
    if isinstance(expression, ir.AffineCeilDivExpr):
        return ("//", ("+", left, right, -1), right)
    return (_AFFINE_OPERATORS[type(expression)], left, right)


def read_maps(indexing_maps: ir.Attribute) -> Maps:
    return tuple(tuple(map(affine_size, each.value.results)) for each in indexing_maps)


@lru_cache(maxsize=1024)
def _loops_in(entries: tuple[Size, ...]) -> frozenset[int]:
    return frozenset(int(name[1:]) for entry in entries for name in symbols_in(entry))


def by_name(loops: Sequence[Expr]) -> Mapping[str, Expr]:
    return {f"d{dim}": loop for dim, loop in enumerate(loops)}


@dataclass(frozen=True)
class Fold:
    """A reduction whose terms may be combined in any order: `total = combiner(total, term)`."""

    combiner: str
    term: ir.Value


def neutral_of(combiner: str, bits: int) -> float:
    """The term that changes no total. An unsigned integer is given as the signed one with its bits."""
    lowest = -(1 << bits - 1)
    return {
        "mulf": 1,
        "muli": 1,
        "maximumf": -math.inf,
        "minimumf": math.inf,
        "maxsi": lowest,
        "minsi": -lowest - 1,
        "minui": -1,
        "andi": -1,
    }.get(combiner.removeprefix("arith."), 0)


def make_neutral(combiner: str, type: ir.Type) -> ir.Value:
    attribute = ir.FloatAttr if isinstance(type, ir.FloatType) else ir.IntegerAttr
    return create("arith.constant", type, value=attribute.get(type, neutral_of(combiner, type.width))).result


class Generic:
    """Operands are numbered as in the op: the inputs, then the outputs. A loop is named by its number."""

    def __init__(self, op: ir.Operation, maps: Maps) -> None:
        self.op, self.body, self.maps = op, body_of(op), maps
        self.operands: list[ir.Value] = list(op.operands)
        self.inputs = len(self.operands) - len(op.results)
        self.rank = len(op.attributes["iterator_types"])
        self.parallel = sorted(self.loops_of(self.inputs))
        self.reduced = [loop for loop in range(self.rank) if loop not in self.parallel]
        self.yielded: list[ir.Value] = list(self.body.operations[-1].operands)

    def loops_of(self, operand: int) -> frozenset[int]:
        return _loops_in(self.maps[operand])

    def plain_loops(self, operand: int) -> list[int | None]:
        """For each dimension of an operand, the loop that is its index, if one loop alone is."""
        return [int(entry[1:]) if isinstance(entry, str) else None for entry in self.maps[operand]]

    def is_windowed(self, operand: int) -> bool:
        return any(isinstance(entry, tuple) for entry in self.maps[operand])

    def reads(self, operand: int) -> bool:
        return is_used(self.body.arguments[operand])

    def index(self, operand: int, loops: Sequence[Expr]) -> Index:
        names = by_name(loops)
        return tuple(from_size(entry, names) for entry in self.maps[operand])

    def loops_at(self, operand: int, index: Index) -> Index:
        """The loops that reach `index` of an operand that is not windowed. The others are zero."""
        found = dict(zip(self.plain_loops(operand), index, strict=True))
        return tuple(found.get(loop, ZERO) for loop in range(self.rank))

    @cached_property
    def is_copy(self) -> bool:
        """Whether it only transposes or broadcasts its input."""
        arguments = list(self.body.arguments)
        is_unary = self.inputs == 1 and len(arguments) == 2 and is_tensor(self.operands[0])
        return is_unary and not self.reduced and self.yielded == arguments[:1]

    @cached_property
    def fold(self) -> Fold | None:
        combiner = producer(self.yielded[0])
        total = self.body.arguments[self.inputs]
        if len(self.yielded) > 1 or combiner is None or combiner.name not in COMBINERS:
            return None
        terms = [operand for operand in combiner.operands if operand != total]
        return Fold(combiner.name, terms[0]) if len(terms) == len(list(total.uses)) == 1 else None

    @cached_property
    def expert(self) -> int | None:
        """The loop over the experts, if it is a GEMM that has them."""
        return self.plain_loops(1)[0] if EXPERTS.is_on(self.op) else None

    @property
    def has_sorted_rows(self) -> bool:
        return EXPERTS.get(self.op, "") == "sorted"

    @cached_property
    def is_product(self) -> bool:
        """Whether it sums products of its two inputs in f32, as matmuls and convolutions do."""
        if self.expert is not None:
            return True
        if self.inputs != 2 or self.fold is None or self.fold.combiner != "arith.addf" or not self.reduced:
            return False
        multiply = producer(self.fold.term)
        if multiply is None or multiply.name != "arith.mulf" or element_of(self.fold.term) != "f32":
            return False
        factors = {_before_widening(operand) for operand in multiply.operands}
        return factors == set(list(self.body.arguments)[:2])

    @property
    def steps(self) -> list[ir.Operation]:
        """The ops of its body, without the yield."""
        return operations(self.body)[:-1]


def _before_widening(value: ir.Value) -> ir.Value:
    op = producer(value)
    return op.operands[0] if op is not None and op.name == "arith.extf" else value


@dataclass(frozen=True)
class Roles:
    """The loops of a matmul or a convolution, as a GEMM's batch, M, N and K, less those of one step."""

    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    depth: tuple[int, ...]
    """A convolution's window comes first and its channels last, which is how its image is laid out."""
    experts: tuple[int, ...]

    @staticmethod
    def of(gemm: Generic, extents: Index) -> Roles:
        left, right = gemm.loops_of(0), gemm.loops_of(1)
        if gemm.expert is not None:
            right |= gemm.loops_of(2)
        parallel = [loop for loop in gemm.parallel if extents[loop] != 1]
        depth = [loop for loop in gemm.reduced if extents[loop] != 1 and loop != gemm.expert]
        return Roles(
            batch=tuple(loop for loop in parallel if (loop in left) == (loop in right)),
            rows=tuple(loop for loop in parallel if loop in left - right),
            columns=tuple(loop for loop in parallel if loop in right - left),
            depth=tuple(sorted(depth, key=lambda loop: loop in gemm.plain_loops(0))),
            experts=() if gemm.expert is None else (gemm.expert,),
        )

    @property
    def is_contraction(self) -> bool:
        """Whether both operands are reused, so that tiles pay. Otherwise it is a reduction like any other.

        One with experts never is, since that would pass over all of them.
        """
        return bool(self.experts or (self.rows and self.columns))


def make_scan(source: ir.Value, dim: int, combiner: str, output: ir.Value, last: ir.Value) -> ir.Value:
    """A `tm_tensor.scan`. It also wants an empty tensor for the `last` totals, which nothing may read."""
    element = source.type.element_type
    attributes = {
        "dimension": to_attribute(dim),
        "inclusive": ir.BoolAttr.get(True),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 2]),
    }
    op = ir.Operation.create(
        "tm_tensor.scan", [output.type, last.type], [source, output, last], attributes, regions=1
    )
    body = op.regions[0].blocks.append(element, element)
    with ir.InsertionPoint(body):
        create("tm_tensor.yield", None, create(combiner, element, *body.arguments).result)
    return op.results[0]


def make_generic(
    inputs: Sequence[ir.Value],
    output: ir.Value,
    compute: Callable[..., ir.Value],
    maps: ir.Attribute | Sequence[ir.AffineMap] | None = None,
    iterators: ir.Attribute | Sequence[str] | None = None,
) -> ir.Value:
    """A generic, elementwise by default. `compute` makes its body from one scalar for each operand."""
    operands, rank = [*inputs, output], output.type.rank
    if not isinstance(maps, ir.Attribute):
        maps = maps or [ir.AffineMap.get_identity(rank)] * len(operands)
        maps = ir.ArrayAttr.get([ir.AffineMapAttr.get(each) for each in maps])
    if not isinstance(iterators, ir.Attribute):
        kinds = iterators or ["parallel"] * rank
        iterators = ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds])
    attributes = {
        "indexing_maps": maps,
        "iterator_types": iterators,
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(inputs), 1]),
    }
    op = ir.Operation.create("linalg.generic", [output.type], operands, attributes, regions=1)
    body = op.regions[0].blocks.append(*(element_type(operand.type) for operand in operands))
    with ir.InsertionPoint(body):
        ir.Operation.create("linalg.yield", operands=[compute(*body.arguments)])
    return op.result
