"""A program's launches and the host's ops between them, as the manifest's nested instructions."""

from dataclasses import replace
from typing import Any

from torch_mlir import ir

from xpuc.format.manifest import Check, Copy, If, Instruction, Launch, Let, Read, While
from xpuc.ir import host_ops
from xpuc.ir.expr import to_size
from xpuc.ir.ops import dtype_of, element_bytes
from xpuc.ir.shapes import Shapes


class InstructionWriter:
    def __init__(self, places: dict[ir.Value, int], variables: dict[int, int], shapes: Shapes) -> None:
        """`places` and `variables` give their buffers. What is got from a variable joins `places`."""
        self._places, self._variables, self._shapes = places, variables, shapes
        self._blocks: list[list[Instruction]] = [[]]
        """The open ones. The last instruction of each is the branch or the loop that the next belongs to."""

    def add(self, *launches: Launch) -> None:
        self._blocks[-1] += launches

    def add_host_op(self, op: ir.Operation) -> None:
        block = self._blocks[-1]
        match host_ops.host_op(op):
            case host_ops.Read(symbol):
                block.append(Read(symbol, self._places[op.operands[0]], dtype_of(op.operands[0])))
            case host_ops.Let(symbol, value):
                block.append(Let(symbol, value))
            case host_ops.Check(left, relation, right, message):
                block.append(Check(left, relation, right, message))
            case host_ops.Get(variable):
                self._places[op.result] = self._variables[variable]
            case host_ops.Assign(variables):
                for variable, value in zip(variables, op.operands, strict=True):
                    if self._places[value] != self._variables[variable]:
                        nbytes = to_size(self._shapes.count(value) * element_bytes(value))
                        block.append(Copy(self._places[value], self._variables[variable], nbytes))
            case host_ops.If(condition):
                self._open(If(condition, ()))
            case host_ops.While(condition):
                self._open(While(condition, ()))
            case host_ops.Else():
                inner, branch = self._close()
                self._open(replace(branch, then=inner))
            case host_ops.End():
                inner, opener = self._close()
                field = "otherwise" if isinstance(opener, If) else "body"
                self._blocks[-1].append(replace(opener, **{field: inner}))

    def finish(self) -> tuple[Instruction, ...]:
        (block,) = self._blocks
        return tuple(block)

    def _open(self, opener: If | While) -> None:
        self._blocks[-1].append(opener)
        self._blocks.append([])

    def _close(self) -> tuple[tuple[Instruction, ...], Any]:
        return tuple(self._blocks.pop()), self._blocks[-1].pop()
