"""`precision` on a model of another half type: compute in f32, and round only the results."""

from dataclasses import dataclass
from typing import Annotated

from torch_mlir import ir

from xpuc.ir.element_types import FLOAT_CONVERSIONS, convert, convert_scalar
from xpuc.ir.functions import Function, programs
from xpuc.ir.ops import (
    element_bytes,
    element_of,
    element_type,
    erase_unused,
    values_of,
    walk,
    with_element_type,
)
from xpuc.ir.origin import Refusal, refusal_error
from xpuc.ir.shapes import Shapes
from xpuc.ir.verifier import GENERICS
from xpuc.passes.base import Pass


@dataclass(frozen=True)
class WidenHalves(Pass):
    """Arguments and results keep their types, and so do the signature and the stored weights."""

    name = "widen-halves"
    needs = (GENERICS,)
    keep: Annotated[str, ("f16", "bf16", "f32")] = "f32"
    """The type that was asked for. What already has it is left alone."""

    def apply(self, module: ir.Module) -> None:
        shapes = Shapes(module)
        widened = [program for program in programs(module) if self._widen(program, shapes)]
        for program in widened:
            for op in walk(program.op):
                if op.name in FLOAT_CONVERSIONS:
                    _mend_conversion(op)
            erase_unused(program.body)

    def _is_half(self, value: ir.Value) -> bool:
        return element_of(value) in {"f16", "bf16"} - {self.keep}

    def _widen(self, program: Function, shapes: Shapes) -> bool:
        ops = [op for op in walk(program.op)[1:-1] if any(map(self._is_half, values_of(op)))]
        if bitcasts := [op for op in ops if op.name == "arith.bitcast"]:
            raise refusal_error(Refusal.of(op, "it needs the bits of a half type") for op in bitcasts)
        results = [(result.type, self._is_half(result)) for result in program.results]
        given = [(argument, ir.InsertionPoint.at_block_begin(program.body)) for argument in program.arguments]
        given += [(op.result, ir.InsertionPoint.after(op)) for op in ops if op.name == "arith.constant"]

        for value, place in given:
            if self._is_half(value):
                with place, value.location:
                    wide = convert(value, ir.F32Type.get(), shapes)
                value.replace_all_uses_except(wide, wide.owner.operation)
        for op in ops:
            for value in filter(self._is_half, values_of(op) if op.name != "arith.constant" else ()):
                value.set_type(with_element_type(value.type, ir.F32Type.get()))
        for number, (result, (type, was_half)) in enumerate(zip(program.results, results, strict=True)):
            if was_half:
                with program.end, result.location:
                    program.terminator.operands[number] = convert(result, element_type(type), shapes)
        return bool(ops)


def _mend_conversion(op: ir.Operation) -> None:
    """One of its types has changed, so it may be another conversion now, or none."""
    source, result = op.operands[0], op.result
    if source.type == result.type:
        result.replace_all_uses_with(source)
        op.erase()
    elif op.name == "arith.convertf" and element_bytes(source) != element_bytes(result):
        with ir.InsertionPoint(op), op.location:
            result.replace_all_uses_with(convert_scalar(source, result.type))
        op.erase()
