"""A `func.func` whose arguments and results carry the dialect's `ValueAttributes`."""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

from xpuc.ir.dialect import ValueAttributes
from xpuc.ir.ops import body_of, erase_unused, is_used, operations, to_attribute

INIT = "init"
"""The function that runs once, at load."""


class Function:
    """Changes to the arguments, results and their attributes reach the op on `commit`."""

    def __init__(self, op: ir.Operation) -> None:
        self.op, self.body = op, body_of(op)
        self.name: str = op.attributes["sym_name"].value
        self.argument_attributes = _read_attributes(op, "arg_attrs", len(self.body.arguments))
        self.result_attributes = _read_attributes(op, "res_attrs", len(self.terminator.operands))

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
        # Indexing a block counts through it.
        return self.end.ref_operation.operation

    @property
    def end(self) -> ir.InsertionPoint:
        return ir.InsertionPoint.at_block_terminator(self.body)

    @property
    def operations(self) -> list[ir.Operation]:
        """All but the terminator."""
        return operations(self.body)[:-1]

    @property
    def calls(self) -> list[ir.Operation]:
        return [op for op in self.operations if op.name == "func.call"]

    @property
    def results(self) -> list[ir.Value]:
        return list(self.terminator.operands)

    @property
    def takes(self) -> dict[ir.Value, ValueAttributes]:
        """Each argument, with its attributes."""
        return dict(zip(self.body.arguments, self.argument_attributes, strict=True))

    @property
    def returns(self) -> list[tuple[ir.Value, ValueAttributes]]:
        """Each result, with its attributes. One value may be returned twice."""
        return list(zip(self.results, self.result_attributes, strict=True))

    @property
    def weights(self) -> dict[ir.Value, str]:
        """The arguments that bring a weight, each with its name."""
        return {argument: each.weight for argument, each in self.takes.items() if each.weight}

    @property
    def states(self) -> dict[ir.Value, str]:
        """The arguments that bring a state's old value, each with its name."""
        return {argument: each.state for argument, each in self.takes.items() if each.state}

    def add_argument(self, type: ir.Type, attributes: ValueAttributes) -> ir.Value:
        self.argument_attributes.append(attributes)
        return self.body.add_argument(type, ir.Location.unknown())

    def set_results(self, values: Sequence[ir.Value], attributes: Sequence[ValueAttributes]) -> None:
        self.terminator.erase()
        ir.Operation.create("func.return", operands=values, ip=ir.InsertionPoint(self.body))
        self.result_attributes = list(attributes)

    def prune(self) -> None:
        """Erase unused ops, and then unused weights."""
        erase_unused(self.body)
        for place, argument in reversed(list(enumerate(self.arguments))):
            if self.argument_attributes[place].weight and not is_used(argument):
                self.body.erase_argument(place)
                del self.argument_attributes[place]

    def commit(self) -> None:
        type = ir.FunctionType.get(
            [each.type for each in self.arguments], [each.type for each in self.results]
        )
        self.op.attributes["function_type"] = ir.TypeAttr.get(type)
        self.op.attributes["arg_attrs"] = to_attribute(self.argument_attributes)
        self.op.attributes["res_attrs"] = to_attribute(self.result_attributes)


def _read_attributes(op: ir.Operation, name: str, count: int) -> list[ValueAttributes]:
    if name not in op.attributes:
        return [ValueAttributes() for _ in range(count)]
    return [ValueAttributes.read(each) for each in op.attributes[name]]


def functions(module: ir.Module) -> dict[str, Function]:
    return {each.name: each for each in map(Function, _definitions(module))}


def programs(module: ir.Module) -> list[Function]:
    """The functions that the runtime runs: init and the entry points. The private ones are dispatches."""
    return [Function(op) for op in _definitions(module) if not is_private(op)]


def _definitions(module: ir.Module) -> list[ir.Operation]:
    return [op for op in operations(module.body) if op.name == "func.func" and len(op.regions[0].blocks)]


def is_private(function: ir.Operation) -> bool:
    return "sym_visibility" in function.attributes


def callee_of(call: ir.Operation) -> str:
    return str(call.attributes["callee"].value)
