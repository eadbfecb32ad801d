"""`quantize="int8"` and `"int4"`: weights become codes and scales, which kernels expand as they read them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from torch_mlir import ir
from torch_mlir.dialects import arith

from xpuc.format.manifest import Quantization
from xpuc.format.quantization import stored_shapes
from xpuc.ir.dialect import INLINE, ValueAttributes
from xpuc.ir.element_types import FLOAT_CONVERSIONS, convert, convert_scalar, view_again
from xpuc.ir.functions import Function, programs
from xpuc.ir.generics import Generic, Roles, make_generic
from xpuc.ir.ops import create, element_of, erase_unused, producer
from xpuc.ir.origin import origins_of
from xpuc.ir.root_ops import domain_loops
from xpuc.ir.shapes import Shapes
from xpuc.ir.verifier import GENERICS, RESOLVED_SHAPES, TENSORS_ONLY, UNFUSED
from xpuc.ir.views import Read, is_view, trace
from xpuc.passes.base import Pass

_GROUPS = {8: 64, 4: 32}
_SHORTEST_AXIS = 8
"""With fewer elements to a scale, little would be saved."""
_FLOATS = ("f32", "f16", "bf16")


@dataclass(frozen=True)
class Quantize(Pass):
    """It takes the weights that are only multiplied or embedded, unless they are exact or constants.

    The argument becomes the codes, with the attribute `xpuc.quantization`, and a new one brings the scales.
    """

    name = "quantize"
    needs = (GENERICS, RESOLVED_SHAPES, UNFUSED, TENSORS_ONLY)
    bits: Annotated[int, (4, 8)] = 8

    def apply(self, module: ir.Module) -> None:
        shapes, found = Shapes(module), programs(module)
        arguments: dict[str, list[_WeightArgument]] = {}
        for program in found:
            for weight, each in program.takes.items():
                if each.weight and not (each.exact or each.constant) and element_of(weight) in _FLOATS:
                    arguments.setdefault(each.weight, []).append(_WeightArgument(program, weight, shapes))
        forms = {name: self._form(name, each) for name, each in arguments.items()}
        for name, form in forms.items():
            if form:
                for argument in arguments[name]:
                    argument.quantize(form)
        for program in found:
            erase_unused(program.body)
            program.commit()

    def _form(self, name: str, arguments: list["_WeightArgument"]) -> Quantization | None:
        """How to store a weight for all entry points, or None if any of them needs the weight as it is."""
        uses = [use for argument in arguments for use in argument.uses]
        axes = [argument.axis(use) for argument in arguments for use in argument.uses]
        shape = tuple(arguments[0].weight.type.shape)
        if not axes or None in axes or 0 in shape or shape[axis := axes[0] or 0] < _SHORTEST_AXIS:
            return None
        # A table's errors are not averaged over a sum, so it keeps 8 bits.
        bits: Literal[4, 8] = 8 if self.bits == 8 or any(use.is_lookup for use in uses) else 4
        is_half = any(str(use.element) == "f16" for use in uses)
        return Quantization(
            bits, axis, _GROUPS[bits], shape, f"{name}.scales", "float16" if is_half else "float32"
        )


@dataclass(frozen=True)
class _Use:
    """An op that computes with `tensor`, which shows a weight through views and conversions."""

    op: ir.Operation
    place: int
    tensor: ir.Value
    element: ir.Type
    """That of `tensor` before the pass."""

    @property
    def is_lookup(self) -> bool:
        return bool(self.op.name == "tensor.extract")


class _WeightArgument:
    """An entry point's argument for a weight."""

    def __init__(self, program: Function, weight: ir.Value, shapes: Shapes) -> None:
        self.program, self.weight, self.shapes = program, weight, shapes
        self.uses = list(self._uses_of(weight))
        self._wide: dict[ir.Value, ir.Value] = {}

    def _passes_on(self, op: ir.Operation) -> bool:
        if is_view(op, self.shapes) and op.name != "tensor.pad":
            return True
        return op.name == "linalg.generic" and _is_conversion(self.shapes.generic(op))

    def _uses_of(self, tensor: ir.Value) -> Iterator[_Use]:
        for use in tensor.uses:
            op = use.owner.operation
            if use.operand_number == 0 and self._passes_on(op):
                yield from self._uses_of(op.result)
            else:
                yield _Use(op, use.operand_number, tensor, tensor.type.element_type)

    def _is_weight(self, tensor: ir.Value) -> bool:
        if (op := producer(tensor)) is None:
            return bool(self.program.argument_attributes[tensor.arg_number].weight)
        return self._passes_on(op) and self._is_weight(op.operands[0])

    def axis(self, use: _Use) -> int | None:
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
            self._wide[self.weight] = _inline(_expand(self.weight, scales, form))
        for use in self.uses:
            self._feed(use, self._widened(use.tensor))

    def _widened(self, tensor: ir.Value) -> ir.Value:
        """The same view of the expanded weight, in f32."""
        if tensor not in self._wide:
            op = tensor.owner.operation
            source = self._widened(op.operands[0])
            with ir.InsertionPoint(op), op.location:
                self._wide[tensor] = (
                    view_again(op, source, self.shapes) if is_view(op, self.shapes) else source
                )
        return self._wide[tensor]

    def _feed(self, use: _Use, wide: ir.Value) -> None:
        op, narrow = use.op, use.element
        op.operands[use.place] = wide
        if str(narrow) == "f32":
            return
        if use.is_lookup:
            op.result.set_type(ir.F32Type.get())
            with ir.InsertionPoint.after(op), op.location:
                rounded = convert_scalar(op.result, narrow)
            op.result.replace_all_uses_except(rounded, producer(rounded))
            return
        generic = self.shapes.generic(op)
        extents = self.shapes.extents(generic)
        if (roles := Roles.of(generic, extents)).is_contraction and not roles.has_few_rows(extents):
            with ir.InsertionPoint(op), op.location:
                op.operands[use.place] = _inline(convert(wide, narrow, self.shapes))
        else:
            # A matrix unit would gain nothing here, so narrowing would only cost time.
            factor = generic.body.arguments[use.place]
            factor.set_type(ir.F32Type.get())
            for widening in [each.owner.operation for each in factor.uses]:
                widening.result.replace_all_uses_with(factor)
                widening.erase()


def _is_conversion(generic: Generic) -> bool:
    """Whether it only converts between float types. A check for overflow is dropped: quantizing has one."""
    last = producer(generic.yielded[0])
    if generic.inputs != 1 or last is None or last.name not in FLOAT_CONVERSIONS:
        return False
    if last.operands[0] != generic.body.arguments[0]:
        return False
    return generic.maps[0] == generic.maps[1] and element_of(generic.op.result) in _FLOATS


def _inline(tensor: ir.Value) -> ir.Value:
    INLINE.set(tensor.owner, True)
    return tensor


def _expand(codes: ir.Value, scales: ir.Value, form: Quantization) -> ir.Value:
    """Each code times its group's scale. Schedules rely on the order of the operands and of the factors."""
    f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
    loops = [ir.AffineDimExpr.get(dim) for dim in range(len(form.shape))]

    def one_for_every(count: int) -> ir.AffineMap:
        coarse = ir.AffineExpr.get_floor_div(loops[form.axis], count)
        return ir.AffineMap.get(len(loops), 0, [*loops[: form.axis], coarse, *loops[form.axis + 1 :]])

    inputs, maps = [codes, scales], [one_for_every(8 // form.bits), one_for_every(form.group)]
    if form.bits == 4:
        # What shifts each half of a byte to the top of a word. Looked up by index, it folds to a constant.
        pair = ir.RankedTensorType.get([2], i32)
        shifts = ir.DenseElementsAttr.get([ir.IntegerAttr.get(i32, shift) for shift in (28, 24)], pair)
        inputs.append(create("arith.constant", pair, value=shifts).result)
        maps.append(ir.AffineMap.get(len(loops), 0, [loops[form.axis] % 2]))

    def compute(byte: ir.Value, scale: ir.Value, *others: ir.Value) -> ir.Value:
        code = arith.extsi(i32, byte)
        if form.bits == 4:
            down = arith.constant(i32, 28)
            code = arith.shrsi(arith.shli(code, others[0]), down)
        return arith.mulf(arith.sitofp(f32, code), convert_scalar(scale, f32))

    empty = create("tensor.empty", ir.RankedTensorType.get(list(form.shape), f32)).result
    return make_generic(inputs, empty, compute, [*maps, one_for_every(1)])
