"""Makes half types storage types, then checks that the target can hold what is left."""

from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import arith, linalg, tensor

from xpuc.ir.element_types import boundary_values, nested_ops
from xpuc.ir.functions import programs
from xpuc.ir.generics import make_generic
from xpuc.ir.limits import has_long_axis
from xpuc.ir.ops import element_of, element_type, run_upstream, values_of, walk, with_element_type
from xpuc.ir.origin import Refusal, refusal_error
from xpuc.ir.root_ops import SCAN
from xpuc.ir.verifier import WELL_FORMED
from xpuc.passes.base import Pass
from xpuc.support.errors import XpucError
from xpuc.targets.profiles import Target

_MOVES = ("arith.constant", "arith.truncf", "arith.bitcast")


@dataclass(frozen=True)
class LegalizeDevice(Pass):
    """Afterwards f16 and bf16 are only loaded, chosen between, converted and stored.

    Arithmetic on them is float32, rounded once where a body yields, as in PyTorch. A reduction accumulates in
    a float32 tensor, which an elementwise op then narrows.
    """

    name = "legalize-device"
    ensures = (WELL_FORMED,)

    target: Target

    def apply(self, module: ir.Module) -> None:
        if any(_is_half(value) for op in nested_ops(module) for value in values_of(op)):
            run_upstream(module, "func.func(linalg-generalize-named-ops)")
            _compute_in_f32(module)
        self._check_types(module)
        _check_long_axes(module)

    def _check_types(self, module: ir.Module) -> None:
        hint = "use floats of 16 bits or more, integers and bool; keep a complex number as its two parts"
        refusals = []
        for op in nested_ops(module):
            # These are shared among their users, who are the ones to blame.
            if op.name in ("arith.constant", "tensor.empty"):
                continue
            if lacking := next(filter(None, map(self._lacking, values_of(op))), None):
                refusals.append(Refusal.of(op, f"it needs {lacking}"))
            elif op.name == "arith.bitcast" and any(map(_is_half, values_of(op))):
                refusals.append(Refusal.of(op, "it needs the bits of a half type"))
        if refusals:
            raise refusal_error(refusals, f"cannot be compiled for {self.target.name}", hint)
        for value, name in boundary_values(module):
            if lacking := self._lacking(value):
                raise XpucError(f"{name} needs {lacking}, which {self.target.name} lacks", hint)

    def _lacking(self, value: ir.Value) -> str | None:
        element = element_type(value.type)
        if isinstance(element, ir.ComplexType):
            return "complex numbers"
        # Code generation emulates float64 where the target lacks it.
        if not isinstance(element, ir.FloatType) or element.width in (16, 32, 64):
            return None
        return f"float{element.width}"


def _check_long_axes(module: ir.Module) -> None:
    """Sorting, searching, scatters and random numbers keep places and counts along an axis in 32 bits."""
    for op in (op for program in programs(module) for op in program.operations if has_long_axis(op)):
        if any(_may_wrap(step, op) for step in walk(op)[1:]):
            refusal = Refusal.of(op, "it counts in 32 bits along an axis of 2**31 elements or more")
            raise refusal_error([refusal], hint="give the tensor more axes, and do not flatten it")


def _may_wrap(step: ir.Operation, op: ir.Operation) -> bool:
    """Whether it narrows a wider integer to 32 bits, or adds to a total of 32."""
    if [element_of(result) for result in step.results] != ["i32"]:
        return False
    accumulates = op.name == SCAN or "reduction" in str(op.attributes.get("iterator_types"))
    return step.name in ("arith.trunci", "arith.index_cast") or (accumulates and step.name == "arith.addi")


def _is_half(value: ir.Value) -> bool:
    return isinstance(element_type(value.type), ir.F16Type | ir.BF16Type)


def _compute_in_f32(module: ir.Module) -> None:
    widener = _Widener()
    for op in nested_ops(module):
        if op.name == "linalg.generic" and any(
            "reduction" in str(k) for k in op.attributes["iterator_types"]
        ):
            for index, result in enumerate(op.results):
                if _is_half(result):
                    _accumulate_in_f32(op.opview, index, widener)
    for op in nested_ops(module):
        if (
            op.name.startswith(("arith.", "math."))
            and op.name not in _MOVES
            and any(map(_is_half, values_of(op)))
        ):
            widener.rewrite(op)
    run_upstream(module, "canonicalize", "cse")


class _Widener:
    """Rewrites scalar ops on half types. It remembers the float32 value behind each rounding that it adds."""

    def __init__(self) -> None:
        self.unrounded: dict[ir.Value, ir.Value] = {}

    def rewrite(self, op: ir.Operation) -> None:
        exact = any(operand in self.unrounded for operand in op.operands)
        if op.name in ("arith.select", "arith.extf") and not exact:
            return
        with ir.InsertionPoint(op), op.location:
            for index, operand in enumerate(op.operands):
                if _is_half(operand):
                    op.operands[index] = self._widen(operand)
        # Where the op itself is a conversion, its rounding is the point of it.
        converts = op.name in ("arith.sitofp", "arith.uitofp", "arith.convertf")
        for result in filter(_is_half, op.results):
            self.retype(result, ir.InsertionPoint.after(op), op.location, remember=not converts)
        if op.name in ("arith.extf", "arith.convertf") and op.operands[0].type == op.result.type:
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()

    def retype(self, value: ir.Value, at: ir.InsertionPoint, location: ir.Location, remember: bool) -> None:
        """Make a half value float32, and round it for its present users."""
        half = value.type
        value.set_type(with_element_type(half, ir.F32Type.get()))
        rounded = arith.TruncFOp(half, value, ip=at, loc=location)
        value.replace_all_uses_except(rounded.result, rounded.operation)
        if remember:
            self.unrounded[rounded.result] = value
        else:
            # Left to its default, canonicalization would merge this into the conversion before it.
            rounded.roundingmode = ir.IntegerAttr.get(
                ir.IntegerType.get_signless(32), arith.RoundingMode.to_nearest_even
            )

    def _widen(self, value: ir.Value) -> ir.Value:
        return self.unrounded[value] if value in self.unrounded else _extend(value)


def _extend(value: ir.Value) -> ir.Value:
    if isinstance(value.owner, arith.ConstantOp) and isinstance(value.owner.value, ir.FloatAttr):
        return arith.constant(ir.F32Type.get(), value.owner.value.value)
    return arith.extf(with_element_type(value.type, ir.F32Type.get()), value)


def _accumulate_in_f32(op: linalg.GenericOp, index: int, widener: _Widener) -> None:
    place = len(op.inputs) + index
    block = op.regions[0].blocks[0]
    terminator = block.operations[-1]
    result, start = op.results[index], op.operands[place]

    with op.location:
        with ir.InsertionPoint(op):
            op.operands[place] = _convert(start, ir.F32Type.get(), start)
        widener.retype(block.arguments[place], ir.InsertionPoint.at_block_begin(block), op.location, True)
        with ir.InsertionPoint(terminator):
            terminator.operands[index] = arith.extf(ir.F32Type.get(), terminator.operands[index])
        uses = [(use.owner, use.operand_number) for use in result.uses]
        result.set_type(op.operands[place].type)
        with ir.InsertionPoint.after(op.operation):
            narrowed = _convert(result, element_type(start.type), start)
    for user, number in uses:
        user.operands[number] = narrowed


def _convert(source: ir.Value, element: ir.Type, like: ir.Value) -> ir.Value:
    """An elementwise conversion between float32 and a half type. A filled tensor is filled anew."""
    filler = _filler(source)

    def compute(first: ir.Value, *_: ir.Value) -> ir.Value:
        scalar = first if filler is None else filler
        return _extend(scalar) if _is_half(scalar) else arith.truncf(element, scalar)

    empty = tensor.EmptyOp(_extents(like), element).result
    return make_generic([source] if filler is None else [], empty, compute)


def _filler(value: ir.Value) -> ir.Value | None:
    """The scalar that a generalized `linalg.fill` spreads."""
    if not isinstance(value, ir.OpResult) or not isinstance(value.owner, linalg.GenericOp):
        return None
    block = value.owner.regions[0].blocks[0]
    if len(block.operations) > 1:
        return None
    scalar = block.operations[0].operands[value.result_number]
    if isinstance(scalar, ir.BlockArgument) and scalar.owner == block:
        scalar = value.owner.operands[scalar.arg_number]
    return None if isinstance(scalar.type, ir.RankedTensorType) else scalar


def _extents(value: ir.Value) -> list[int | ir.Value]:
    return [
        tensor.dim(value, arith.constant(ir.IndexType.get(), axis))
        if value.type.is_dynamic_dim(axis)
        else extent
        for axis, extent in enumerate(value.type.shape)
    ]
