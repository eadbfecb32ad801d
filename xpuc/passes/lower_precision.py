"""`precision="fp16"` and `"bf16"`: narrow the operands of matmuls and convolutions, and their weights."""

from dataclasses import dataclass
from typing import Annotated

from torch_mlir import ir
from torch_mlir.dialects import arith

from xpuc.ir.dialect import WIDE_CALLS
from xpuc.ir.element_types import convert, view_again, widened_by
from xpuc.ir.functions import Function, programs
from xpuc.ir.ops import body_of, create, element_of, erase_unused, producer, to_attribute, with_element_type
from xpuc.ir.origin import origins_of
from xpuc.ir.root_ops import ATTENTION, Attention, scatter_of
from xpuc.ir.shapes import Shapes
from xpuc.ir.verifier import GENERICS
from xpuc.ir.views import is_view
from xpuc.passes.base import Pass
from xpuc.runtime.execution.memory import OVERFLOW

_TRANSFORMS = ("aten.fft_", "aten._fft_", "aten.stft", "aten.istft")
"""Their stages are GEMMs too, but a spectrum's range and its quiet bins need f32."""
_SOLVERS = ("aten.linalg_pinv", "aten.pinverse", "aten.linalg_lstsq")
"""Their GEMMs take the reciprocals of singular values, and magnify rounding by the condition number."""

_FIRST_OVERFLOW, _INFINITY = 0x477FF000, 0x7F800000
"""The bits of two values of f32. The first is 65,520, from which f16 rounds to infinity."""


@dataclass(frozen=True)
class LowerPrecision(Pass):
    """Accumulators, norms, activations and residuals stay in f32: narrowing them costs more than it saves.

    A weight that is only multiplied or looked up becomes a narrow argument, and is stored so.
    """

    name = "lower-precision"
    needs = (GENERICS,)
    element: Annotated[str, ("f16", "bf16")] = "f16"
    keeps_weights: bool = False
    """If set, they are stored as they are, and narrowed at load."""
    checks_overflow: bool = False
    """If set, a call fails when it narrows a finite value that f16 cannot hold."""
    keeps_constants: bool = False
    """If set, the weights that were not learned are stored as they are."""

    def apply(self, module: ir.Module) -> None:
        shapes = Shapes(module)
        found = programs(module)
        element, checks = ir.Type.parse(self.element), self.checks_overflow and self.element == "f16"
        narrowings = [_Narrowing(program, shapes, element, checks, self.keeps_constants) for program in found]
        kept = (each.weights if self.keeps_weights else each.weights_to_keep() for each in narrowings)
        wide = {name for names in kept for name in names}
        for narrowing in narrowings:
            narrowing.run(wide)
        for program in found:
            erase_unused(program.body)
            program.commit()


class _Narrowing:
    def __init__(
        self, program: Function, shapes: Shapes, element: ir.Type, checks: bool, keeps_constants: bool
    ) -> None:
        self.program, self.shapes, self.element, self.checks = program, shapes, element, checks
        self.wide_calls = set(WIDE_CALLS.get(program.op, ()))
        self.narrowed: dict[ir.Value, ir.Value] = {}
        self.weights = {
            each.weight: value
            for value, each in program.takes.items()
            if each.weight and not (each.exact or (each.constant and keeps_constants))
        }

    def weights_to_keep(self) -> set[str]:
        return {name for name, weight in self.weights.items() if not self._tolerates_narrowing(weight)}

    def run(self, wide: set[str]) -> None:
        """The weights in `wide` keep their type, since some entry point needs it."""
        gemms = list(filter(self._is_narrowed, self.program.operations))
        for name, weight in self.weights.items():
            if element_of(weight) == "f32" and name not in wide:
                self._store_narrow(weight)
        for op in gemms:
            for place, factor in enumerate(list(body_of(op).arguments)[:2]):
                if element_of(factor) == "f32":
                    op.operands[place] = self._narrow(op.operands[place], op)
                    with ir.InsertionPoint.at_block_begin(body_of(op)), op.location:
                        self._retype(factor)
        for attention in [Attention(op) for op in self.program.operations if op.name == ATTENTION]:
            # Narrowing a KV cache would convert all of it in every call.
            if not (any(map(self._is_cached, attention.factors)) or self._is_wide(attention.op)):
                for place, factor in enumerate(attention.factors):
                    if element_of(factor) == "f32":
                        attention.op.operands[place] = self._narrow(factor, attention.op)

    def _is_wide(self, op: ir.Operation) -> bool:
        return any(origin.call in self.wide_calls for origin in origins_of(op))

    def _is_cached(self, tensor: ir.Value) -> bool:
        op = producer(tensor)
        if op is not None and is_view(op, self.shapes):
            return self._is_cached(op.operands[0])
        return tensor in self.program.states or scatter_of(tensor) is not None

    def _is_narrowed(self, op: ir.Operation) -> bool:
        """Whether it is a GEMM to narrow. An outer product is not: it makes rotary embeddings' angles."""
        if not (gemm := self.shapes.gemm(op)):
            return False
        if self._is_wide(op) or any(
            origin.operator.startswith(_TRANSFORMS + _SOLVERS) for origin in origins_of(op)
        ):
            return False
        return bool(self.shapes.roles(gemm).depth)

    def _tolerates_narrowing(self, tensor: ir.Value) -> bool:
        for use in tensor.uses:
            user = use.owner.operation
            if is_view(user, self.shapes):
                tolerated = self._tolerates_narrowing(user.result)
            else:
                is_table = user.name == "tensor.extract" and tensor.type.rank > 1
                tolerated = is_table or (self._is_narrowed(user) and use.operand_number < 2)
            if not tolerated or self._is_wide(user):
                return False
        return True

    def _store_narrow(self, weight: ir.Value) -> None:
        with ir.InsertionPoint.at_block_begin(self.program.body):
            wide = self._retype(weight)
        self.narrowed[wide] = weight

    def _retype(self, value: ir.Value) -> ir.Value:
        """Make an argument narrow, and give its users a widened copy."""
        value.set_type(with_element_type(value.type, self.element))
        wide = convert(value, ir.F32Type.get(), self.shapes)
        value.replace_all_uses_except(wide, producer(wide))
        return wide

    def _narrow(self, tensor: ir.Value, user: ir.Operation) -> ir.Value:
        """Convert before the views rather than after, so that the kernel that made the tensor can do it.

        A slice that leaves out large values is the exception.
        """
        if tensor not in self.narrowed:
            op = producer(tensor)
            start = ir.InsertionPoint.after(op) if op else ir.InsertionPoint.at_block_begin(self.program.body)
            before = op and widened_by(op, self.shapes)
            if before is not None and element_of(before) == str(self.element):
                self.narrowed[tensor] = before
            elif op is not None and is_view(op, self.shapes) and not self._is_wide(op):
                source = self._narrow(op.operands[0], user)
                with ir.InsertionPoint(op), op.location:
                    self.narrowed[tensor] = view_again(op, source, self.shapes)
            else:
                with start, tensor.location:
                    self.narrowed[tensor] = convert(tensor, self.element, self.shapes)
                if self.checks:
                    body = body_of(self.narrowed[tensor].owner.operation)
                    with ir.InsertionPoint.at_block_begin(body), user.location:
                        _check_overflow(body.arguments[0])
        return self.narrowed[tensor]


def _check_overflow(scalar: ir.Value) -> None:
    """An infinity or a NaN passes, since f32 has it too. Comparing bits tells both bounds at once."""
    i32 = ir.IntegerType.get_signless(32)
    magnitude = arith.andi(arith.bitcast(i32, scalar), arith.constant(i32, 2**31 - 1))
    excess = arith.subi(magnitude, arith.constant(i32, _FIRST_OVERFLOW))
    fits = arith.cmpi(arith.CmpIPredicate.uge, excess, arith.constant(i32, _INFINITY - _FIRST_OVERFLOW))
    create("cf.assert", None, fits, msg=to_attribute(OVERFLOW))
