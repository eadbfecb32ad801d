"""`quantize=`: weights, and activations if asked, become codes and scales, which kernels expand."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from torch_mlir import ir
from torch_mlir.dialects import arith, math

from xpuc.format.manifest import Quantization
from xpuc.format.quantization import GROUPS, stored_shapes
from xpuc.ir.dialect import ValueAttributes
from xpuc.ir.element_types import convert
from xpuc.ir.expansions import Expansion, make_expansion
from xpuc.ir.expr import ZERO, Expr
from xpuc.ir.functions import Function, programs
from xpuc.ir.generics import Roles, make_generic
from xpuc.ir.ops import dependencies, element_of, erase_unused, producer, walk
from xpuc.ir.origin import origins_of
from xpuc.ir.root_ops import domain_loops
from xpuc.ir.shapes import Shapes, make_accumulator, make_empty, tensor_type
from xpuc.ir.verifier import GENERICS, RESOLVED_SHAPES, TENSORS_ONLY, UNFUSED
from xpuc.ir.views import Read, make_cut, make_joined, make_slice, make_zero_padded, trace
from xpuc.ir.weight_uses import FLOATS, Use, WeightUses, feed_gemm
from xpuc.passes.base import Pass

_SHORTEST_AXIS = 8
"""With fewer elements to a scale, little would be saved."""
_TINY = 2.0**-120
"""The least peak of a group of activations whose inverse scale is finite."""


@dataclass(frozen=True)
class Quantize(Pass):
    """It takes the weights that are only multiplied or embedded, but no exact one, constant or router.

    The argument becomes the codes, with the attribute `xpuc.quantization`, and a new one brings the scales.
    A weight that arrived as codes stays as it is.
    """

    name = "quantize"
    needs = (GENERICS, RESOLVED_SHAPES, UNFUSED, TENSORS_ONLY)
    bits: Annotated[int, (4, 8)] = 8
    activations: bool = False
    """If set, what a quantized weight multiplies becomes int8 in each call, in groups like the weight's."""

    def apply(self, module: ir.Module) -> None:
        shapes, found = Shapes(module), programs(module)
        arguments: dict[str, list[_WeightArgument]] = {}
        routers = {op for program in found for op in _routers(program, shapes)}
        for program in found:
            order = {op: place for place, op in enumerate(walk(program.op))}
            for weight, each in program.takes.items():
                if each.weight and not (each.exact or each.constant) and element_of(weight) in FLOATS:
                    argument = _WeightArgument(program, weight, shapes, order)
                    arguments.setdefault(each.weight, []).append(argument)
        forms = {
            name: self._form(name, each)
            for name, each in arguments.items()
            if not any(use.op in routers for argument in each for use in argument.uses)
        }
        lefts = _Activations(shapes)
        for program in found if self.activations else ():
            for op, run in list(_coded_gemms(program, shapes)):
                lefts.quantize(op, run)
        for name, form in forms.items():
            if form:
                for argument in arguments[name]:
                    argument.quantize(form)
                    for use in argument.uses if self.activations else ():
                        if use.place == 1 and not use.is_lookup:
                            lefts.quantize(use.op, form.group)
        for program in found:
            erase_unused(program.body)
            program.commit()

    def _form(self, name: str, arguments: list["_WeightArgument"]) -> Quantization | None:
        """How to store a weight for all entry points, or None if any of them needs the weight as it is.

        The groups suit the first use. A backward pass, which comes later, sums across them.
        """
        uses = [use for argument in arguments for use in argument.uses]
        axes = [argument.axis(use) for argument in arguments for use in argument.uses]
        shape = tuple(arguments[0].weight.type.shape)
        if not axes or None in axes or 0 in shape or shape[axis := axes[0] or 0] < _SHORTEST_AXIS:
            return None
        # A table's errors are not averaged over a sum, so it keeps 8 bits.
        bits: Literal[4, 8] = 8 if self.bits == 8 or any(use.is_lookup for use in uses) else 4
        is_half = any(str(use.element) == "f16" for use in uses)
        return Quantization(
            bits, axis, GROUPS[bits], shape, f"{name}.scales", "float16" if is_half else "float32"
        )


def _coded_gemms(program: Function, shapes: Shapes) -> Iterator[tuple[ir.Operation, int]]:
    """Those whose weight arrived as integer codes, with the steps of K that a kernel sums together."""
    for gemm in filter(None, map(shapes.gemm, program.operations)):
        loops, depth = domain_loops(shapes.extents(gemm)), shapes.roles(gemm).depth
        right = Expansion.behind(Read(gemm.operands[1], gemm.index(1, loops)), shapes)
        if right and depth and right.is_grouped_along(loops[depth[-1]]) and not right.coding.float_type:
            yield gemm.op, right.coding.run


def _routers(program: Function, shapes: Shapes) -> Iterator[ir.Operation]:
    """The GEMMs that score a mixture's experts. They are small, and an error there picks another expert."""
    for gemm in shapes.generics(program):
        if gemm.expert is None:
            continue
        pending, seen = gemm.operands[2 : gemm.inputs], set()
        while pending:
            if (op := producer(pending.pop())) is None or op in seen:
                continue
            seen.add(op)
            if not shapes.gemm(op):
                pending += dependencies(op)
            elif shapes.of(op.result)[-1:] == shapes.of(gemm.operands[1])[:1]:
                yield op


class _WeightArgument(WeightUses):
    """An entry point's argument for a weight."""

    def __init__(
        self, program: Function, weight: ir.Value, shapes: Shapes, order: Mapping[ir.Operation, int]
    ) -> None:
        super().__init__(weight, shapes)
        self.program = program
        self.uses.sort(key=lambda use: order[use.op])

    def _is_weight(self, tensor: ir.Value) -> bool:
        if (op := producer(tensor)) is None:
            return bool(self.program.argument_attributes[tensor.arg_number].weight)
        return self._passes_on(op) and self._is_weight(op.operands[0])

    def axis(self, use: Use) -> int | None:
        """The weight's axis that the use sums over or copies along, if it tolerates quantization."""
        if use.is_lookup:
            is_embedding = any(origin.operator == "aten.embedding" for origin in origins_of(use.op))
            return self.weight.type.rank - 1 if is_embedding else None
        if not (generic := self.shapes.gemm(use.op)):
            return None
        extents = self.shapes.extents(generic)
        depth, loops = Roles.of(generic, extents).depth, domain_loops(extents)
        # A GEMM of two weights is computed once, at load.
        if use.place > 1 or not depth or self._is_weight(generic.operands[1 - use.place]):
            return None
        wanted = Read(use.tensor, generic.index(use.place, loops))
        (read,) = trace([wanted], lambda _: False, self.shapes)
        moved = [axis for axis, at in enumerate(read.index) if at.depends_on(loops[depth[-1]])]
        return moved[-1] if moved else None

    def quantize(self, form: Quantization) -> None:
        codes_shape, scales_shape = stored_shapes(form)
        self.program.argument_attributes[self.weight.arg_number].quantization = form
        self.weight.set_type(ir.RankedTensorType.get(list(codes_shape), ir.IntegerType.get_signless(8)))
        scales = self.program.add_argument(
            ir.RankedTensorType.get(list(scales_shape), ir.BF16Type.get()),
            ValueAttributes(weight=form.scales),
        )
        with ir.InsertionPoint.at_block_begin(self.program.body):
            shape, axis = tuple(map(Expr.of, form.shape)), form.axis
            expansion = make_expansion(self.weight, scales, shape, axis, form.bits, form.group, axis)
        self.feed(expansion)


class _Activations:
    """GEMMs with the same left operand, such as a query's, a key's and a value's, share its codes."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self._expansions: dict[tuple[ir.Value, int, int], ir.Value] = {}

    def quantize(self, op: ir.Operation, group: int) -> None:
        """The left operand of the GEMM `op`, if that has an axis of its own for K and several columns."""
        shapes, left = self.shapes, op.operands[0]
        gemm, f32 = shapes.generic(op), ir.F32Type.get()
        roles, loops = shapes.roles(gemm), gemm.plain_loops(0)
        if not roles.columns or loops.count(roles.depth[-1]) != 1:
            return
        axis = loops.index(roles.depth[-1])
        if shapes.of(left)[axis].constant is None:
            return
        if (left, axis, group) not in self._expansions:
            source = producer(left)
            start = ir.InsertionPoint.after(source) if source else ir.InsertionPoint.at_block_begin(op.block)
            with start, op.location:
                wide = left if element_of(left) == "f32" else convert(left, f32, shapes)
                parts = _codes_and_scales(wide, axis, group, shapes)
                self._expansions[left, axis, group] = make_expansion(
                    *parts, shapes.of(left), axis, 8, group, 0
                )
        feed_gemm(gemm, 0, self._expansions[left, axis, group], shapes)


def _codes_and_scales(values: ir.Value, axis: int, group: int, shapes: Shapes) -> tuple[ir.Value, ir.Value]:
    """A group's largest element becomes 127. The scales have the groups first, so that rows lie together."""
    f32, i8, shape = ir.F32Type.get(), ir.IntegerType.get_signless(8), shapes.of(values)
    before, extent, after = shape[:axis], shape[axis].offset, shape[axis + 1 :]
    count = Expr.of(-(-extent // group))
    whole, grouped = (*before, count * group, *after), (*before, count, Expr.of(group), *after)
    if extent % group:
        values = make_zero_padded(values, whole, shapes)
    values = make_cut(values, axis, count.offset, shapes)

    loops = [ir.AffineDimExpr.get(dim) for dim in range(len(grouped))]
    each = ir.AffineMap.get_identity(len(loops))
    of_group = ir.AffineMap.get(len(loops), 0, [loops[axis], *loops[:axis], *loops[axis + 2 :]])
    kinds = ["reduction" if dim == axis + 1 else "parallel" for dim in range(len(loops))]
    start = make_accumulator("arith.maximumf", (count, *before, *after), f32)
    peaks = make_generic(
        [values], start, lambda x, peak: arith.maximumf(peak, math.absf(x)), [each, of_group], kinds
    )

    def code(x: ir.Value, peak: ir.Value, _: ir.Value) -> ir.Value:
        inverse = arith.divf(arith.constant(f32, 127.0), arith.maximumf(peak, arith.constant(f32, _TINY)))
        return arith.fptosi(i8, math.roundeven(arith.mulf(x, inverse)))

    codes = make_generic(
        [values, peaks], make_empty(tensor_type(grouped, i8), grouped), code, [each, of_group, each]
    )
    empty = make_empty(peaks.type, shapes.of(peaks))
    scales = make_generic([peaks], empty, lambda peak, _: arith.mulf(peak, arith.constant(f32, 1 / 127)))
    codes = make_joined(codes, axis, shapes)
    return make_slice(codes, (ZERO,) * len(shape), shape) if extent % group else codes, scales
