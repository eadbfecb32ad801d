"""Work that depends on weights alone moves to the init function, which runs once at load."""

from collections.abc import Hashable
from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.dialect import INLINE, PARTS, SIZE, ValueAttributes
from xpuc.ir.functions import INIT, Function, functions, programs
from xpuc.ir.generics import make_generic
from xpuc.ir.host_ops import HOST_OPS, scopes_of
from xpuc.ir.ops import copy_op, dependencies, element_bytes, is_tensor, producer, structure, walk
from xpuc.ir.root_ops import SOLITARY
from xpuc.ir.shapes import Shapes, make_empty
from xpuc.ir.verifier import GENERICS, TENSORS_ONLY, UNFUSED
from xpuc.ir.views import is_view
from xpuc.passes.base import Pass
from xpuc.support.errors import XpucError

_LARGEST_TABLE = 4 * 2**20
"""Bytes. Up to this, a result is worth keeping even if it is larger than the weights that it comes from."""


@dataclass(frozen=True)
class Hoist(Pass):
    """Init's results reach the entry points as arguments marked `xpuc.derived`."""

    name = "hoist"
    needs = (GENERICS, UNFUSED, TENSORS_ONLY)

    def apply(self, module: ir.Module) -> None:
        if INIT in functions(module):
            raise XpucError(f"hoist takes a module with no @{INIT}", "run it once only")
        found = programs(module)
        init, shapes = _Init(Function.create(module, INIT)), Shapes(module)
        for program in found:
            _Hoisting(program, init, shapes).run()
        for program in found:
            program.prune()
            program.commit()
        init.finish()


class _Init:
    """The init function as it grows. What several entry points compute alike, it computes once."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._weights: dict[str, ir.Value] = {}
        self._ops: dict[Hashable, ir.Operation] = {}
        self._results: dict[Hashable, tuple[int, ir.Value]] = {}

    def weight(self, name: str, type: ir.Type, attributes: ValueAttributes) -> ir.Value:
        if name not in self._weights:
            self._weights[name] = self.function.add_argument(type, attributes)
        return self._weights[name]

    def compute(self, op: ir.Operation, copies: dict[ir.Value, ir.Value]) -> None:
        """Add the results of `op` to `copies`, which has all that it depends on."""
        key = structure(op, copies)
        if key not in self._ops:
            self._ops[key] = copy_op(op, copies, self.function.end)
        copies.update(zip(op.results, self._ops[key].results, strict=True))

    def number(self, value: ir.Value, is_packed: bool) -> int:
        """Make `value` a result. A packed copy is apart from a plain one."""
        return self._results.setdefault((value, is_packed), (len(self._results), value))[0]

    def finish(self) -> None:
        values = [value for _, value in self._results.values()]
        self.function.set_results(values, [ValueAttributes(derived=n) for n in range(len(values))])
        self.function.commit()


class _Hoisting:
    def __init__(self, main: Function, init: _Init, shapes: Shapes) -> None:
        self.main, self.init, self.shapes = main, init, shapes
        self.weights = main.weights
        self.fixed: dict[ir.Value, frozenset[ir.Value]] = {
            weight: frozenset([weight]) for weight in self.weights
        }
        """The values that are the same in every call, each with the weights behind it."""
        self.received: dict[int, ir.Value] = {}

    def run(self) -> None:
        ops = self.main.operations
        for op, scope in scopes_of(ops).items():
            needed = dependencies(op)
            # What may fault does so only in the calls that take its branch.
            is_guarded = bool(scope) and any(step.name == "cf.assert" for step in walk(op))
            stays = op.name in (SIZE, *HOST_OPS) or INLINE.is_on(op) or PARTS.is_on(op) or is_guarded
            if not stays and all(value in self.fixed for value in needed):
                behind = frozenset(weight for value in needed for weight in self.fixed[value])
                self.fixed.update(dict.fromkeys(op.results, behind))

        staying = [op for op in ops if not any(result in self.fixed for result in op.results)]
        packing = {(op, op.operands[place]): place for op in staying for place in self._packed_operands(op)}
        packed = list(dict.fromkeys(value for _, value in packing))
        wanted = [
            value
            for op in [*staying, self.main.terminator]
            for value in dependencies(op)
            if (op, value) not in packing
        ]
        chosen = self._choose(wanted)

        copies = self._compute_in_init(packed + chosen, ops)
        for (op, value), place in packing.items():
            op.operands[place] = self._receive(value, self.init.number(copies[value], True))
        for value in packed:
            self._share_with_lookups(value, self.init.number(copies[value], True))
        for value in chosen:
            value.replace_all_uses_with(self._receive(value, self.init.number(copies[value], False)))

    def _share_with_lookups(self, packed: ir.Value, number: int) -> None:
        """A large tied table is looked up in the transposed copy that its matmul has, and not kept twice."""
        op = producer(packed)
        if op is None or op.name != "linalg.generic" or self._nbytes(packed) <= _LARGEST_TABLE:
            return
        generic, table = self.shapes.generic(op), op.operands[0]
        is_transpose = generic.is_copy and sorted(generic.maps, key=str) == [("d0", "d1"), ("d1", "d0")]
        if is_transpose and table in self.weights:
            with ir.InsertionPoint.at_block_begin(self.main.body), op.location:
                empty, maps = make_empty(table.type, self.shapes.of(table)), op.attributes["indexing_maps"]
                back = make_generic([self._receive(packed, number)], empty, lambda x, _: x, maps)
            table.replace_all_uses_with(back)

    def _packed_operands(self, op: ir.Operation) -> list[int]:
        """The operands of which `op` gets a copy of its own, so that the layouts pass can pack them."""
        if INLINE.is_on(op):
            return [place for place, operand in enumerate(op.operands) if self.fixed.get(operand)]
        return [1] * self._packs_right_operand(op)

    def _packs_right_operand(self, op: ir.Operation) -> bool:
        if not (generic := self.shapes.gemm(op)):
            return False
        roles = self.shapes.roles(generic)
        gains = bool(roles.columns and (roles.rows or roles.depth)) or generic.is_windowed(0)
        # Half weights double in size where the precision is fp32.
        return gains and bool(self.fixed.get(op.operands[1])) and self._is_compact(op.operands[1], growth=2)

    def _is_compact(self, value: ir.Value, growth: int = 1) -> bool:
        return self._nbytes(value) <= max(_LARGEST_TABLE, growth * sum(map(self._nbytes, self.fixed[value])))

    def _nbytes(self, value: ir.Value) -> int:
        return self.shapes.count(value).offset * element_bytes(value)

    def _choose(self, wanted: list[ir.Value]) -> list[ir.Value]:
        """The last fixed values on the way to `wanted` that take work to compute and little room to keep."""
        chosen, seen = [], set()
        while wanted:
            value = wanted.pop()
            op = producer(value)
            if op is None or value in seen or value not in self.fixed:
                continue
            seen.add(value)
            if is_tensor(value) and self._takes_work(op) and self._is_compact(value):
                chosen.append(value)
            else:
                wanted += dependencies(op)
        return chosen[::-1]

    def _takes_work(self, op: ir.Operation) -> bool:
        """Views, fills, ranges and masks made of them cost less where they are used than a load would."""
        if is_view(op, self.shapes):
            return False
        if op.name != "linalg.generic":
            return bool(self.fixed[op.results[0]]) or op.name in SOLITARY
        generic = self.shapes.generic(op)
        names = [step.name for step in generic.steps]
        if names == ["arith.extf"]:
            return False
        costly = any(name.startswith("math.") or name == "tensor.extract" for name in names)
        return bool(self.fixed[op.results[0]] or generic.reduced or costly)

    def _compute_in_init(self, values: list[ir.Value], ops: list[ir.Operation]) -> dict[ir.Value, ir.Value]:
        """Copy all that leads to `values` into init, and give the copies."""
        needed = set(values)
        for op in reversed(ops):
            if not needed.isdisjoint(op.results):
                needed.update(dependencies(op))
        copies = {
            weight: self.init.weight(name, weight.type, self.main.argument_attributes[weight.arg_number])
            for weight, name in self.weights.items()
            if weight in needed
        }
        for op in ops:
            if not needed.isdisjoint(op.results):
                self.init.compute(op, copies)
        return copies

    def _receive(self, value: ir.Value, number: int) -> ir.Value:
        """The argument that brings init's result `number` to the entry point."""
        if number not in self.received:
            self.received[number] = self.main.add_argument(
                value.type, self.shapes.argument_for(value, number)
            )
        return self.received[number]
