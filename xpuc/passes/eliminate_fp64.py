"""Turns the float64 that the toolchain added into float32, and decides what becomes of the user's own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias, get_args

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith

from xpuc.ir.element_types import boundary_values, convert, nested_ops
from xpuc.ir.functions import programs
from xpuc.ir.host_ops import assignments, variable_of
from xpuc.ir.ops import element_type, is_used, producer, values_of, with_element_type
from xpuc.ir.origin import Refusal, origins_of, refusal_error
from xpuc.ir.shapes import Shapes
from xpuc.passes.base import Pass
from xpuc.support.errors import XpucError
from xpuc.targets.profiles import Target

Fp64Mode: TypeAlias = Literal["auto", "emulate", "native", "demote", "error"]


@dataclass(frozen=True)
class EliminateFp64(Pass):
    """`mode` says what becomes of the user's own float64.

    `auto` and `emulate` keep it, and code generation emulates it if the profile has none. `native` keeps it
    and needs a target that has it. `demote` computes it in float32, between conversions of the arguments and
    the results. `error` lists its sites and stops.
    """

    name = "eliminate-fp64"

    target: Target
    mode: Annotated[str, get_args(Fp64Mode)] = "auto"

    def apply(self, module: ir.Module) -> None:
        if self.mode == "demote":
            _narrow_at_boundary(module)
        boundary = {value: name for value, name in boundary_values(module) if _is_f64(value)}
        constants = [op for op in nested_ops(module) if op.name == "arith.constant" and _is_f64(op.result)]
        groups = _groups(module)
        kept = {op: None for group in groups if self._keeps(group, boundary) for op in group}
        if (kept or boundary) and (self.mode == "error" or (self.mode == "native" and not self.target.fp64)):
            raise self._refusal(list(kept), list(boundary.values()))

        for group in groups:
            if group[0] not in kept:
                _demote(group)
        for constant in constants:
            if not is_used(constant.result):
                constant.erase()

    def _keeps(self, group: list[ir.Operation], boundary: dict[ir.Value, str]) -> bool:
        if _needs_its_width(group) or any(value in boundary for op in group for value in values_of(op)):
            return True
        return self.mode != "demote" and any(map(_is_users, group))

    def _refusal(self, ops: list[ir.Operation], names: list[str]) -> XpucError:
        obstacle = "the fp64 mode 'error' forbids" if self.mode == "error" else f"{self.target.name} lacks"
        fixes = [
            f"make {', '.join(names)} float32" if names else "compute in float32",
            "keep the accuracy with --fp64 auto",
            "trade it for speed with --fp64 demote",
        ]
        hint = ", or ".join(fixes)
        if not ops:
            return XpucError(f"the dtype of {', '.join(names)} is float64, which {obstacle}", hint)
        blamed = [op for op in ops if _is_users(op)] or ops
        return refusal_error(
            map(Refusal.of, blamed), f"cannot be compiled without float64, which {obstacle}", hint
        )


def _narrow_at_boundary(module: ir.Module) -> None:
    """Take float64 arguments and results to float32 and back. That frees the ops in between."""
    pinned = {
        value
        for group in filter(_needs_its_width, _groups(module))
        for op in group
        for value in values_of(op)
    }
    shapes = Shapes(module)

    def round_trip(value: ir.Value) -> ir.Value:
        return convert(convert(value, ir.F32Type.get(), shapes), ir.F64Type.get(), shapes)

    for program in programs(module):
        for number, result in enumerate(program.results):
            if _is_f64(result) and result not in pinned and producer(result) is not None:
                with program.end, result.location:
                    program.terminator.operands[number] = round_trip(result)
        for argument in program.arguments:
            uses = [(use.owner.operation, use.operand_number) for use in argument.uses]
            uses = [(user, number) for user, number in uses if user != program.terminator]
            if _is_f64(argument) and argument not in pinned and uses:
                with ir.InsertionPoint.at_block_begin(program.body), argument.location:
                    rounded = round_trip(argument)
                for user, number in uses:
                    user.operands[number] = rounded


def _needs_its_width(group: list[ir.Operation]) -> bool:
    return any(op.name == "arith.bitcast" or op.name.startswith("complex.") for op in group)


def _is_f64(value: ir.Value) -> bool:
    return isinstance(element_type(value.type), ir.F64Type)


def _is_users(op: ir.Operation) -> bool:
    return any(origin.user_f64 for origin in origins_of(op))


def _groups(module: ir.Module) -> list[list[ir.Operation]]:
    """Groups of ops that pass float64 values to each other, and so keep or lose the type together.

    A mark on one op then speaks for neighbours whose locations were merged or dropped. Constants join
    nothing, because equal ones are shared whoever wrote them.
    """
    ops = [
        op for op in nested_ops(module) if op.name != "arith.constant" and any(map(_is_f64, values_of(op)))
    ]
    touching: dict[object, list[ir.Operation]] = {}
    for op in ops:
        for link in _links(op):
            touching.setdefault(link, []).append(op)

    order = {op: place for place, op in enumerate(ops)}
    groups, seen = [], set()
    for first in ops:
        if first in seen:
            continue
        group = [first]
        seen.add(first)
        for op in group:
            for link in _links(op):
                found = [other for other in dict.fromkeys(touching.pop(link, ())) if other not in seen]
                seen.update(found)
                group += found
        groups.append(sorted(group, key=order.__getitem__))
    return groups


def _links(op: ir.Operation) -> Iterator[object]:
    yield from (value for value in values_of(op) if _is_f64(value) and not _is_constant(value))
    yield from (variable for _, place, variable in assignments([op]) if _is_f64(op.operands[place]))
    yield from (variable for variable in map(variable_of, op.results) if variable is not None)
    # What a body yields is an element of its op's result.
    yield op.parent if op.name.endswith(".yield") else op


def _is_constant(value: ir.Value) -> bool:
    return isinstance(value, ir.OpResult) and value.owner.operation.name == "arith.constant"


def _demote(ops: list[ir.Operation]) -> None:
    for op in ops:
        for index, operand in enumerate(op.operands):
            if _is_f64(operand) and _is_constant(operand):
                op.operands[index] = _narrow_constant(operand.owner.operation)
        for value in values_of(op):
            if _is_f64(value):
                value.set_type(with_element_type(value.type, ir.F32Type.get()))
    for op in ops:
        if op.name in ("arith.extf", "arith.truncf") and op.operands[0].type == op.result.type:
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()


def _narrow_constant(constant: ir.Operation) -> ir.Value:
    value = constant.attributes["value"]
    narrow = with_element_type(constant.result.type, ir.F32Type.get())
    if isinstance(value, ir.FloatAttr):
        value = ir.FloatAttr.get(narrow, value.value)
    elif value.is_splat:
        element = ir.FloatAttr.get(narrow.element_type, value.get_splat_value().value)
        value = ir.DenseElementsAttr.get_splat(narrow, element)
    else:
        with np.errstate(over="ignore"):
            value = ir.DenseElementsAttr.get(np.array(value).astype(np.float32), type=narrow)
    return arith.constant(narrow, value, loc=constant.location, ip=ir.InsertionPoint(constant))
