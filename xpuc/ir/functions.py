"""A `func.func` whose arguments and results carry notes, such as `xpuc.weight`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch_mlir import ir

from xpuc.ir.ops import body_of, data_of, erase_unused, is_used, operations, to_attribute

Notes: TypeAlias = dict[str, Any]

INIT = "init"
"""The function that runs once, at load."""


class Function:
    """Changes to the arguments, results and notes reach the op's attributes on `commit`."""

    def __init__(self, op: ir.Operation) -> None:
        self.op, self.body = op, body_of(op)
        self.name: str = op.attributes["sym_name"].value
        self.argument_notes: list[Notes] = list(data_of(op, "arg_attrs") or ({} for _ in self.arguments))
        self.result_notes: list[Notes] = list(data_of(op, "res_attrs") or ({} for _ in self.results))

    @staticmethod
    def create(module: ir.Module, name: str, *, private: bool = False) -> Function:
        attributes = {
            "sym_name": to_attribute(name),
            "function_type": ir.TypeAttr.get(ir.FunctionType.get([], [])),
        }
        if private:
            attributes["sym_visibility"] = to_attribute("private")
        op = ir.Operation.create(
            "func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body)
        )
        ir.Operation.create("func.return", ip=ir.InsertionPoint(op.regions[0].blocks.append()))
        return Function(op.operation)

    @property
    def arguments(self) -> list[ir.Value]:
        return list(self.body.arguments)

    @property
    def terminator(self) -> ir.Operation:
        return self.body.operations[-1].operation

    @property
    def end(self) -> ir.InsertionPoint:
        return ir.InsertionPoint(self.terminator)

    @property
    def operations(self) -> list[ir.Operation]:
        """All but the terminator."""
        return operations(self.body)[:-1]

    @property
    def results(self) -> list[ir.Value]:
        return list(self.terminator.operands)

    @property
    def states(self) -> dict[ir.Value, str]:
        """The arguments that bring a state's old value, each with its name."""
        pairs = zip(self.arguments, self.argument_notes, strict=True)
        return {argument: notes["xpuc.state"] for argument, notes in pairs if "xpuc.state" in notes}

    def add_argument(self, type: ir.Type, notes: Notes) -> ir.Value:
        self.argument_notes.append(notes)
        return self.body.add_argument(type, ir.Location.unknown())

    def set_results(self, values: Sequence[ir.Value], notes: Sequence[Notes]) -> None:
        self.terminator.erase()
        ir.Operation.create("func.return", operands=values, ip=ir.InsertionPoint(self.body))
        self.result_notes = list(notes)

    def prune(self) -> None:
        """Erase unused ops, and then unused weights."""
        erase_unused(self.body)
        for place, argument in reversed(list(enumerate(self.arguments))):
            if "xpuc.weight" in self.argument_notes[place] and not is_used(argument):
                self.body.erase_argument(place)
                del self.argument_notes[place]

    def commit(self) -> None:
        type = ir.FunctionType.get(
            [each.type for each in self.arguments], [each.type for each in self.results]
        )
        self.op.attributes["function_type"] = ir.TypeAttr.get(type)
        self.op.attributes["arg_attrs"] = to_attribute(self.argument_notes)
        self.op.attributes["res_attrs"] = to_attribute(self.result_notes)


def functions(module: ir.Module) -> dict[str, Function]:
    found = [
        Function(op) for op in operations(module.body) if op.name == "func.func" and len(op.regions[0].blocks)
    ]
    return {function.name: function for function in found}


def programs(module: ir.Module) -> list[Function]:
    """The functions that the runtime runs: init and the entry points. The private ones are dispatches."""
    return [each for each in functions(module).values() if "sym_visibility" not in each.op.attributes]


def callee_of(call: ir.Operation) -> str:
    return str(call.attributes["callee"].value)
