"""An RMS norm's scale is applied after the GEMV that reads the norm, which then need not wait for it."""

from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import arith, tensor

from xpuc.ir.element_types import FLOAT_CONVERSIONS, convert, convert_scalar, view_again
from xpuc.ir.functions import Function
from xpuc.ir.generics import Generic, make_generic
from xpuc.ir.ops import element_of, is_tensor, producer
from xpuc.ir.shapes import Shapes, make_accumulator, make_empty, tensor_type
from xpuc.ir.verifier import GENERICS, RESOLVED_SHAPES, TENSORS_ONLY, UNFUSED
from xpuc.ir.views import RESHAPES, Read, anywhere, trace
from xpuc.passes.base import ProgramPass


@dataclass(frozen=True)
class DeferNorms(ProgramPass):
    """`(x * s * w) @ m` becomes `((x * w) @ m) * s`, for a row `x` that an earlier GEMV gives.

    That GEMV's epilogue then computes `x * w`, and the sum of squares behind `s` runs beside the next one.
    It saves a barrier. `x * w` has no bound, so it stays in f32.
    """

    name = "defer-norms"
    needs = (GENERICS, RESOLVED_SHAPES, UNFUSED, TENSORS_ONLY)

    def rewrite(self, program: Function, shapes: Shapes) -> None:
        norms = _Norms(shapes)
        for gemv in shapes.generics(program):
            if gemv.is_product and not gemv.is_windowed(0):
                roles = shapes.roles(gemv)
                if (
                    roles.columns
                    and roles.depth
                    and not (roles.batch or roles.experts)
                    and _has_whole_rows(gemv, shapes)
                ):
                    with ir.InsertionPoint(gemv.op), gemv.op.location:
                        if found := norms.split(gemv.op.operands[0]):
                            gemv.op.result.replace_all_uses_with(_scaled_after(gemv, *found, shapes))


def _has_whole_rows(gemv: Generic, shapes: Shapes) -> bool:
    """Whether it has one row, or few whose elements are the last axis of its operand."""
    roles = shapes.roles(gemv)
    is_last = roles.depth == tuple(gemv.plain_loops(0)[-1:])
    return not roles.rows or (len(roles.rows) == 1 and is_last and shapes.has_few_rows(gemv))


class _Norms:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._known: dict[ir.Value, tuple[ir.Value, ir.Value] | None] = {}

    def split(self, row: ir.Value) -> tuple[ir.Value, ir.Value] | None:
        """A row in f32 and a scale, whose product is `row`."""
        if row not in self._known:
            self._known[row] = self._split(row) if is_tensor(row) and element_of(row) != "f64" else None
        return self._known[row]

    def _split(self, row: ir.Value) -> tuple[ir.Value, ir.Value] | None:
        op, shapes = producer(row), self._shapes
        if op is not None and op.name in RESHAPES:
            found = self.split(op.operands[0])
            if not found or (shapes.count(found[1]) != 1 and shapes.of(row)[-1:] != shapes.of(found[0])[-1:]):
                return None
            return view_again(op, found[0], shapes), found[1]
        if op is None or op.name != "linalg.generic" or (generic := shapes.generic(op)).reduced:
            return None
        inputs, factors = list(op.operands)[: generic.inputs], _factors(generic.yielded[0])
        if len(op.results) > 1 or factors not in ([0], [0, 1], [1, 0]) or len(factors) != len(inputs):
            return None
        for place, own in enumerate(inputs):
            # A half that is widened again was rounded on purpose.
            if element_of(own) not in ("f32", element_of(row)) or not self._is_read_in_place(generic, place):
                continue
            if not inputs[1:]:
                return self.split(own)
            other = inputs[1 - place]
            if self._is_scale(other, row) and self._follows_gemm(own):
                return own if element_of(own) == "f32" else convert(own, ir.F32Type.get(), shapes), other
            if found := self.split(own):
                inputs[place] = found[0]
                empty = make_empty(found[0].type, shapes.of(row))
                return make_generic(inputs, empty, _multiply, op.attributes["indexing_maps"]), found[1]
        return None

    def _is_read_in_place(self, generic: Generic, place: int) -> bool:
        shape = self._shapes.of(generic.op.result)
        axes = zip(generic.maps[place], generic.maps[-1], shape, strict=False)
        is_whole = self._shapes.of(generic.op.operands[place]) == shape
        return is_whole and all(read == written or extent == 1 for read, written, extent in axes)

    def _is_scale(self, value: ir.Value, row: ir.Value) -> bool:
        """Of all that `row` holds, or of each line along its last axis."""
        op, shapes = producer(value), self._shapes
        if op is None or op.name != "linalg.generic":
            return False
        if shapes.count(value) != 1 and shapes.of(value) != (*shapes.of(row)[:-1], 1):
            return False
        return element_of(value) == "f32" and any(
            s.name == "math.rsqrt" for s in self._shapes.generic(op).steps
        )

    def _follows_gemm(self, row: ir.Value) -> bool:
        def is_gemm(value: ir.Value) -> bool:
            return (op := producer(value)) is not None and self._shapes.gemm(op) is not None

        leaves = trace([Read(row, anywhere(row, self._shapes))], is_gemm, self._shapes)
        return any(is_gemm(leaf.source) for leaf in leaves)


def _factors(scalar: ir.Value) -> list[int | None]:
    """The arguments of a body whose product it is, rounding aside. None stands for any other factor."""
    op = producer(scalar)
    if op is None:
        return [scalar.arg_number]
    if op.name in (*FLOAT_CONVERSIONS, "arith.mulf"):
        return [factor for operand in op.operands for factor in _factors(operand)]
    return [None]


def _multiply(left: ir.Value, right: ir.Value, _: ir.Value) -> ir.Value:
    f32 = ir.F32Type.get()
    return arith.mulf(*(each if each.type == f32 else convert_scalar(each, f32) for each in (left, right)))


def _scaled_after(gemv: Generic, row: ir.Value, scale: ir.Value, shapes: Shapes) -> ir.Value:
    op, shape, f32 = gemv.op, shapes.of(gemv.op.result), ir.F32Type.get()
    product = make_generic(
        [row, op.operands[1]],
        make_accumulator("arith.addf", shape, f32),
        lambda left, right, total: arith.addf(total, _multiply(left, right, total)),
        op.attributes["indexing_maps"],
        op.attributes["iterator_types"],
    )
    rows = shapes.roles(gemv).rows if shapes.count(scale) != 1 else ()
    axes = [ir.AffineDimExpr.get(gemv.plain_loops(2).index(loop)) for loop in rows]
    if scale.type.rank > len(rows):
        flat = tensor_type((shapes.count(scale),) * len(rows), f32)
        scale = tensor.collapse_shape(flat, scale, [list(range(scale.type.rank))] * len(rows))
    same, by_row = ir.AffineMap.get_identity(len(shape)), ir.AffineMap.get(len(shape), 0, axes)
    return make_generic(
        [product, scale, op.operands[2]],
        make_empty(op.result.type, shape),
        lambda total, factor, start, _: arith.addf(arith.mulf(total, factor), start),
        [same, by_row, same, same],
    )
