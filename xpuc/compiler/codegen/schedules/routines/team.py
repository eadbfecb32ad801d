"""The work-items that share one problem of a routine's batch, and the arrays that they work on.

On a CPU a team is one work-item with vectors. On a GPU it is a work-group, unless the problem is tiny.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import add
from typing import TypeAlias, TypeVar

from torch_mlir import ir

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory, Memory
from xpuc.compiler.codegen.spirv.types import I32, Type
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import ONE, ZERO, Expr, Index, ceil_div, linearize, minimum, product
from xpuc.ir.root_ops import Routine

_Function = TypeVar("_Function", bound=Callable[..., None])
_Place: TypeAlias = Expr | int | tuple[Expr | int, ...]

_TINY = 4
"""Up to this width, a GPU's work-item takes a whole problem."""
_TINY_GROUP, _SMALLEST_TEAM, _LARGEST_TEAM = 64, 16, 256
_ITEM_STEPS = 2**14
"""Enough work to hide the cost of starting a CPU's work-item."""

_ROUTINES: dict[str, tuple[Callable[..., None], Callable[..., Expr]]] = {}


def routine(steps: Callable[..., Expr]) -> Callable[[_Function], _Function]:
    """Registers a function of a team, the operands, the results and the options, under its own name.

    `steps` takes the extents of a problem's first result, and estimates the passes through its inner loops.
    """

    def register(function: _Function) -> _Function:
        _ROUTINES[function.__name__] = function, steps
        return function

    return register


def routine_steps(dispatch: Dispatch) -> Expr:
    """Of one problem."""
    call = Routine(dispatch.roots[0])
    return _ROUTINES[call.name][1](*dispatch.shapes.of(call.results[0])[1:])


def emit_routine(kernel: Kernel, evaluator: Evaluator) -> str:
    k, dispatch = kernel.k, evaluator.dispatch
    call, (count,) = Routine(dispatch.roots[0]), dispatch.extents
    width = dispatch.shapes.of(call.results[0])[-1].interval[1]
    size = 1

    def solve(number: Expr, item: Expr = ZERO) -> None:
        team = Team(evaluator, number, item, size)
        arrays = [Array(team, tensor) for tensor in (*call.inputs, *call.results)]
        _ROUTINES[call.name][0](team, *arrays, *call.options)
        team.finish()

    if k.target.family == "cpu":
        share = max(_ITEM_STEPS // max(routine_steps(dispatch).typical, 1), 1)
        first = kernel.grid(ceil_div(count, share))[0] * share
        with k.loop(minimum(count - first, share)) as step:
            solve(k.bind(k.index(first + step), count - 1))
    elif width <= _TINY:
        group, item = kernel.grid(ceil_div(count, _TINY_GROUP), _TINY_GROUP)
        with k.when(k.below(group * _TINY_GROUP + item, count)):
            solve(k.bind(k.index(group * _TINY_GROUP + item), count - 1))
    else:
        size = max(2 ** (int(min(width, _LARGEST_TEAM)) - 1).bit_length(), _SMALLEST_TEAM)
        solve(*kernel.grid(count, size))
    return f"{call.name.replace('_', ' ')}, {f'{size} work-items' if size > 1 else 'a work-item'} a problem"


class Team:
    """All its work-items run the whole routine, except in the loops that `each` and `across` share out."""

    def __init__(self, evaluator: Evaluator, number: Expr, item: Expr, size: int) -> None:
        self.k, self.evaluator, self.number = evaluator.k, evaluator, number
        self._item, self._size = item, size
        self._held: list[tuple[Array, Array]] = []
        self._votes = LocalMemory(self.k, I32, size) if size > 1 else None
        self._is_cpu = self.k.target.family == "cpu"

    def steps(self, start: Expr | int, stop: Expr | int) -> Iterator[Expr]:
        """A loop that every work-item runs in order. As in all of them, `start` must not exceed `stop`."""
        if (count := Expr.of(stop) - start).interval[1] > 0:
            with self.k.loop(count) as step:
                yield start + step

    def each(self, start: Expr | int, stop: Expr | int, unroll: int = 1) -> Iterator[Expr]:
        """A loop whose steps are shared out. Equal bounds give a work-item the same steps again."""
        if self._size == 1:
            yield from self.steps(start, stop)
            return
        count = Expr.of(stop) - start
        span = self._size * (unroll if count.interval[1] > self._size else 1)
        for turn in self.steps(0, 1 if 0 < count.interval[1] <= span else ceil_div(count, span)):
            for offset in range(0, span, self._size):
                place = turn * span + offset + self._item
                with self.k.when(self.k.below(place, count)):
                    yield self.k.bind(self.k.index(start + place), stop - 1)

    def across(self, start: Expr | int, stop: Expr | int, unroll: int = 1) -> Iterator[Expr]:
        """As `each`, but in vectors on a CPU. So its body must not branch on what it loads."""
        if not self._is_cpu:
            yield from self.each(start, stop, unroll)
            return
        for first, count, lanes in self._strips(Expr.of(stop) - start):
            for step in self.steps(0, count):
                yield start + first + step * lanes + self.k.lane(lanes)

    def along(self, count: Expr) -> Iterator[Expr]:
        """A loop of one work-item's own, in vectors."""
        for first, steps, lanes in self._strips(count):
            for step in self.steps(0, steps):
                yield first + step * lanes + self.k.lane(lanes)

    def sums(
        self, count: Expr, zeros: Sequence[Value], terms: Callable[[Expr], Sequence[Value]]
    ) -> list[Value]:
        """Of each of the `terms` of the indices below `count`, by one work-item."""
        totals = list(zeros)
        for first, steps, lanes in self._strips(count):
            partials = [Variable(zero.spread(lanes)) for zero in zeros]
            for step in self.steps(0, steps):
                index = first + step * lanes + self.k.lane(lanes)
                for partial, term in zip(partials, terms(index), strict=True):
                    partial.set(partial.get() + term)
            totals = [total + each.get().fold(add) for total, each in zip(totals, partials, strict=True)]
        return totals

    def _strips(self, count: Expr) -> Iterator[tuple[Expr, Expr, int]]:
        """The start, the steps and the lanes of loops that cover `count` in ever narrower vectors."""
        k, first = self.k, ZERO
        widths = (16, 4, 1) if self._is_cpu else (4, 1)
        results = self.evaluator.dispatch.results
        for lanes in (1,) if k.types.emulates(Type.of(results[0].type.element_type)) else widths:
            if lanes == 1 and count.constant in (1, 2, 3):
                yield from ((first + step, ONE, 1) for step in range(count.offset))
            elif count.interval[1] >= lanes:
                yield first, count // lanes, lanes
                first, count = first + count // lanes * lanes, count % lanes
                count = count if count.constant is not None else k.bind(k.index(count), lanes - 1)

    def alone(self) -> Iterator[Expr]:
        """A block that one work-item runs."""
        return self.each(0, 1)

    def sync(self) -> None:
        """Wait for the others, and see what they wrote to workspaces."""
        if self._size > 1:
            self.k.barrier(with_buffers=True)

    def any(self, holds: Value) -> Value:
        if self._votes is None:
            return holds
        self._votes.store(self._item, holds.to("i32"))
        self.sync()
        found = Variable(self.k.index(0))
        for item in self.steps(0, self._size):
            found.set(found.get() | self._votes.load(item))
        self.sync()
        return found.get().to("i1")

    def workspace(self, result: "Array", initial: Callable[..., Value] | None = None) -> "Array":
        """A result that the team also reads. It lies in shared local memory until the end, if it fits."""
        k, space = self.k, result
        if self._size > 1:
            # With an odd pitch, the elements of a column lie in different banks.
            pitched = (*result.shape[:-1], result.shape[-1] // 2 * 2 + 1)
            count = product(pitched).interval[1]
            if count * result.type.nbytes <= k.target.local_memory - k.local_memory:
                memory = LocalMemory(k, result.type, int(count))
                space = Array(self, result.tensor, memory, pitched)
                self._held.append((result, space))
            else:
                space = Array(self, result.tensor, self.evaluator.buffers[result.tensor].coherent)
        if initial:
            self.fill(space, initial)
        return space

    def fill(self, workspace: "Array", element: Callable[..., Value]) -> None:
        for index in self.everywhere(workspace.shape):
            workspace[index] = element(*index)
        self.sync()

    def everywhere(self, shape: Index) -> Iterator[Index]:
        if not shape[1:]:
            yield from ((last,) for last in self.across(0, shape[0]))
            return
        for first in self.steps(0, shape[0]):
            yield from ((first, *rest) for rest in self.everywhere(shape[1:]))

    def finish(self) -> None:
        if self._held:
            self.sync()
        for result, space in self._held:
            for index in self.everywhere(result.shape):
                result[index] = space[index]


@dataclass(frozen=True)
class Array:
    """The team's problem in an operand or a result, whose first axis is the batch."""

    team: Team
    tensor: ir.Value
    memory: Memory | None = None
    """Where a result lies, if not simply in its buffer."""
    pitched: Index | None = None
    """Its shape there, if it has that memory to itself."""

    @property
    def count(self) -> Expr:
        """The extent of the first axis."""
        return self.team.evaluator.shapes.of(self.tensor)[0]

    @property
    def shape(self) -> Index:
        return self.team.evaluator.shapes.of(self.tensor)[1:]

    @property
    def type(self) -> Type:
        return Type.of(self.tensor.type.element_type)

    def constant(self, number: float) -> Value:
        return self.team.k.constant(number, self.type)

    def identity(self, row: Expr, column: Expr) -> Value:
        return self.team.k.index(row - column).equals(0).to(self.type.element)

    def at(self, *index: Expr | int) -> Value:
        return self[index]

    def of(self, *index: Expr | int) -> Value:
        """An element of an operand whose first axis is not the batch."""
        return self.team.evaluator.element(self.tensor, _index(index))

    def __getitem__(self, place: _Place) -> Value:
        if self.tensor not in self.team.evaluator.dispatch.results:
            return self.of(self.team.number, *_index(place))
        memory, offset = self._address(place)
        return memory.load(offset)

    def __setitem__(self, place: _Place, value: Value) -> None:
        memory, offset = self._address(place)
        memory.store(offset, value)

    def _address(self, place: _Place) -> tuple[Memory, Expr]:
        evaluator = self.team.evaluator
        memory = self.memory or evaluator.buffers[self.tensor]
        if self.pitched:
            return memory, linearize(_index(place), self.pitched)
        return memory, evaluator.dispatch.offset(self.tensor, (self.team.number, *_index(place)))


def _index(place: _Place) -> Index:
    return tuple(map(Expr.of, place if isinstance(place, tuple) else (place,)))
