"""Tracing branches and loops. Their bodies go into the one graph, between the host's brackets."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor, fx
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.types import py_sym_types
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from xpuc.compiler.frontend import primitives
from xpuc.compiler.frontend.decompositions.rules import Unsupported
from xpuc.compiler.frontend.paths import operators as paths
from xpuc.compiler.frontend.tracing.host import host, read, require
from xpuc.compiler.frontend.tracing.templates import HOST, fake_of, node_of, realized, version_of
from xpuc.ir.host_ops import Assign, Else, End, Get, If, Let, While

Body: TypeAlias = Callable[..., Any]

_EXTENTS = ValueRanges(0, int_oo)


def branch(predicate: Any, then: Body, otherwise: Body, operands: Sequence[Any]) -> Any:
    """`then(*operands)` if the predicate holds, and else `otherwise(*operands)`. Either may write to them."""
    condition, operands = _truth(predicate), list(operands)
    if not condition.free_symbols:
        return realized((then if condition else otherwise)(*operands))
    own, sides, ends = host(), [], []
    own.emit(lambda symbols: If(symbols.truth(condition)))
    for body, holds, closer in ((then, condition, Else()), (otherwise, ~condition, End())):
        with _Scope.of(operands, holds) as scope:
            # Of floats it tells little: a NaN is neither `< 1` nor `>= 1`.
            if all(symbol.is_integer for symbol in holds.free_symbols):
                own.require(scope.inside(holds), None)
            results, structure = pytree.tree_flatten(realized(body(*scope.operands)))
            sides.append(
                (structure, [scope.leaving(each) for each in (*results, *scope.operands)], scope.written())
            )
        ends.append(own.emit(lambda _, closer=closer: closer))  # type: ignore[misc]

    (structure, first, written), (other_structure, second, also_written) = sides
    if structure != other_structure:
        raise Unsupported("its sides give results that nest differently")
    count = structure.num_leaves
    places = [*range(count), *(count + place for place in sorted(written | also_written))]
    slots = [_Slot.joining(first[place], second[place]) for place in places]
    for end, values in zip(ends, (first, second), strict=True):
        with own.graph.inserting_before(end):
            _store(slots, [values[place] for place in places])
    joined = [slot.load() for slot in slots]
    for place, value in zip(places[count:], joined[count:], strict=True):
        operands[place - count].copy_(value)
    return pytree.tree_unflatten(joined[:count], structure)


def loop(condition: Body, body: Body, carried: Sequence[Any], others: Sequence[Any] = ()) -> tuple[Any, ...]:
    """While `condition(*carried, *others)` holds, `carried = body(*carried, *others)`.

    The body is traced for the sizes that it starts with, and again each time that it turns out to change one.
    """
    own, count, operands = host(), len(carried), [*carried, *others]
    start = _truth(realized(condition(*operands)))
    first = [_Value.of(each) for each in operands]
    slots = [_Slot.starting(each, is_carried=place < count) for place, each in enumerate(first)]
    repeats = _Slot.starting(_Value(bool, (start,)), is_carried=True)
    while True:
        mark = own.emit(None)
        _store([*slots, repeats], [*first, _Value(bool, (start,))])
        opener = own.emit(lambda symbols: While(symbols.size(repeats.numbers[0])))
        with _Scope.of([slot.load(each) for slot, each in zip(slots, operands, strict=True)]) as scope:
            results = pytree.tree_leaves(realized(body(*scope.operands)))
            values = [*results, *scope.operands[count:]]
            again = _Value(bool, (scope.outside(_truth(realized(condition(*values)))),))
            last, written = [scope.leaving(each) for each in values], scope.written()
        wider = [
            slot.widened(value) if place < count or place in written or slot.variable is not None else slot
            for place, (slot, value) in enumerate(zip(slots, last, strict=True))
        ]
        if wider == slots:
            break
        slots = wider
        _discard_from(mark)
    _store([*slots, repeats], [*last, again])
    _count_iterations(opener)
    own.emit(lambda _: End())
    for slot, other in zip(slots[count:], others, strict=True):
        if slot.variable is not None:
            other.copy_(slot.load())
    return tuple(slot.frozen().load() for slot in slots[:count])


def scan(
    step: Body, carried: Sequence[Any], sequences: Sequence[Tensor], others: Sequence[Any] = ()
) -> list[Any]:
    """`step(*carried, *rows, *others)` gives the new carried values and then more, for each row in turn.

    The result is the last carried values, and then the others, each stacked along a new first axis.
    """
    own, count = host(), len(carried)

    def take_step(iteration: Any, *values: Any) -> list[Any]:
        wholes = values[count : count + len(sequences)]
        own.require(sympy.sympify(iteration < wholes[0].shape[0]), None)
        rows = [whole.select(0, iteration) for whole in wholes]
        return pytree.tree_leaves(realized(step(*values[:count], *rows, *values[count + len(sequences) :])))

    mark = own.emit(None)
    with _Scope.of([own.number(own.new_symbol(_EXTENTS)), *carried, *sequences, *others]) as scope:
        examples = [scope.leaving(each) for each in take_step(*scope.operands)[count:]]
    _discard_from(mark)
    if any(scope.made(n) for each in examples for n in each.numbers):
        raise Unsupported("the size of what a step gives depends on the data")
    length = sequences[0].shape[0]
    stacks = [torch.zeros(length, *map(own.number, each.numbers), dtype=each.kind) for each in examples]

    def body(iteration: Any, *values: Any) -> list[Any]:
        results = take_step(iteration, *values[len(stacks) :])
        place = torch.full((1, 1), iteration, dtype=torch.int32)
        rows = (_as_real(each)[None] for each in results[count:])
        filled = [primitives.put(stack, [0], place, row) for stack, row in zip(values, rows, strict=False)]
        return [iteration + 1, *filled, *results[:count]]

    def condition(iteration: Any, *values: Any) -> Any:
        return iteration < values[len(stacks) + count].shape[0]

    _, *results = loop(condition, body, [0, *stacks, *carried], [*sequences, *others])
    return [*results[len(stacks) :], *map(_Value.restore, examples, results)]


def _check(predicate: Any, answer: bool, message: str) -> None:
    condition = _truth(predicate)
    # A NaN is neither `< 1` nor `>= 1`, so the opposite of a comparison of floats is no comparison.
    if not (answer or all(each.is_integer for each in condition.free_symbols)):
        branch(predicate, lambda: require(False, message), lambda: None, ())
    else:
        host().require(condition if answer else ~condition, message)


def _repeat(body: Body, limit: Any, carried: Sequence[Any], others: Sequence[Any]) -> tuple[Any, ...]:
    def goes_on(iteration: Any, going: Any, *values: Any) -> Any:
        return going & (iteration < values[-1])

    return loop(goes_on, lambda *values: body(*values[:-1]), carried, [*others, limit])


def _unknown_extent(x: Tensor, axis: int) -> Any:
    own, extent = host(), sympy.sympify(x.shape[axis])
    symbol = own.new_symbol(ValueRanges(0, _range_of(extent).upper))
    _let(symbol, extent)
    return own.number(symbol)


HIGHER_ORDER: dict[Any, Callable[..., Any]] = {
    paths.if_else: branch,
    paths.repeat: _repeat,
    paths.check: _check,
    paths.extent: _unknown_extent,
    torch.ops.higher_order.cond: branch,
    torch.ops.higher_order.while_loop: loop,
    torch.ops.higher_order.scan: scan,
    torch.ops.higher_order.map_impl: lambda step, sequences, others: scan(step, (), sequences, others),
}
"""How to trace each operator that runs graphs of its own. Those arrive as functions."""


def _truth(predicate: Any) -> sympy.Basic:
    (predicate,) = pytree.tree_leaves(predicate)
    if isinstance(predicate, Tensor):
        predicate = read(predicate.bool())
    condition = sympy.sympify(predicate)
    return sympy.Ne(condition, 0) if isinstance(condition, sympy.Expr) else condition


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


def _nodes_after(node: fx.Node) -> Iterator[fx.Node]:
    while (node := node.next).op != "root":
        yield node


def _discard_from(mark: fx.Node) -> None:
    """What else was traced since then is dead code."""
    for node in _nodes_after(mark):
        if HOST in node.meta:
            node.meta[HOST] = None


def _count_iterations(opener: fx.Node) -> None:
    """At the end of a loop's body, so that its random draws differ from iteration to iteration."""
    own = host()
    if draws := [node for node in _nodes_after(opener) if node.target is primitives.random_bits]:
        iteration = own.new_symbol(_EXTENTS)
        with own.graph.inserting_before(opener):
            _let(iteration, sympy.S.Zero)
        _let(iteration, iteration + 1)
        for draw in draws:
            draw.meta[primitives.ITERATIONS] = (*draw.meta.get(primitives.ITERATIONS, ()), iteration)


def _let(symbol: sympy.Symbol, value: sympy.Basic) -> None:
    host().emit(
        lambda symbols: Let(
            symbols.name(symbol), (symbols.size if isinstance(value, sympy.Expr) else symbols.truth)(value)
        )
    )


@dataclass(frozen=True)
class _Value:
    """What goes into or out of a scope, in the symbols of the world outside it."""

    kind: Any
    """A tensor's dtype, `int`, `bool`, or a constant such as None."""
    numbers: tuple[sympy.Basic, ...] = ()
    """A tensor's extents, or the number itself."""
    node: fx.Node | None = None
    stands_for: type | None = None
    """`complex` or `float`, where a real tensor holds one of those."""

    @staticmethod
    def of(value: Any) -> "_Value":
        if isinstance(value, float | torch.SymFloat):
            # It may decide how often a loop runs, so it keeps Python's precision.
            node = node_of(torch.ops.aten.scalar_tensor(value, dtype=torch.float64))
            node.meta["origin"] = replace(host().origin, user_f64=True)
            return _Value(torch.float64, (), node, float)
        if isinstance(value, Tensor):
            real = _as_real(value)
            extents = tuple(map(sympy.sympify, real.shape))
            return _Value(real.dtype, extents, node_of(real), complex if value.is_complex() else None)
        if isinstance(value, int | torch.SymInt | torch.SymBool):
            return _Value(bool if isinstance(value, bool | torch.SymBool) else int, (sympy.sympify(value),))
        return _Value(value)

    def restore(self, tensor: Tensor) -> Any:
        if self.stands_for is complex:
            return torch.view_as_complex(tensor)
        return read(tensor) if self.stands_for is float else tensor

    def __str__(self) -> str:
        if self.node is None or self.stands_for is float:
            return str(getattr(self.stands_for or self.kind, "__name__", self.kind))
        return f"a tensor of {str(self.kind).removeprefix('torch.')} with {len(self.numbers)} axes"


@dataclass(frozen=True)
class _Slot:
    """Where the host keeps a value that has several sources: a variable, and a symbol for each number."""

    example: _Value
    numbers: tuple[sympy.Basic, ...]
    """Those of the example that all sources share, and a symbol of its own for each of the others."""
    variable: int | None = None

    @staticmethod
    def joining(first: _Value, second: _Value) -> "_Slot":
        return _Slot(first, first.numbers).widened(
            second, needs_variable=first.node is not second.node, is_last=True
        )

    @staticmethod
    def starting(value: _Value, is_carried: bool) -> "_Slot":
        slot = _Slot(value, value.numbers)
        if is_carried and value.kind in (int, bool):
            (number,) = value.numbers
            bounds = _range_of(number)
            return _Slot(
                value, (host().new_symbol(bounds | _EXTENTS if value.kind is int else ValueRanges(0, 1)),)
            )
        return slot.widened(value) if is_carried else slot

    def widened(self, other: _Value, *, needs_variable: bool = True, is_last: bool = False) -> "_Slot":
        """So that it can hold that value too. Unless that `is_last`, a range opens, to spare traces."""
        own, example = host(), self.example
        if str(other) != str(example):
            raise Unsupported(f"one of its values is now {example}, and now {other}")

        def joined(first: sympy.Basic, held: sympy.Basic, new: sympy.Basic) -> sympy.Basic:
            if new == held or (held != first and _range_of(new).issubset(_range_of(held))):
                return held
            bounds = _range_of(held) | _range_of(new)
            if example.node is not None:
                return own.new_symbol(bounds & _EXTENTS if is_last else _EXTENTS)
            return own.new_symbol(bounds if is_last else ValueRanges.unknown_int())

        variable = self.variable
        if variable is None and needs_variable and example.node is not None:
            variable, own.variables = own.variables, own.variables + 1
        return _Slot(example, tuple(map(joined, example.numbers, self.numbers, other.numbers)), variable)

    def symbols(self) -> Iterator[tuple[int, sympy.Symbol]]:
        pairs = enumerate(zip(self.numbers, self.example.numbers, strict=True))
        return ((place, held) for place, (held, first) in pairs if held != first)

    def frozen(self) -> "_Slot":
        """With symbols that the loop's own never change again."""
        numbers = list(self.numbers)
        for place, symbol in self.symbols():
            numbers[place] = host().new_symbol(_range_of(symbol))
            _let(numbers[place], symbol)
        return _Slot(self.example, tuple(numbers), self.variable)

    def load(self, unchanged: Any = None) -> Any:
        """`unchanged` is the example's own value, if it is at hand."""
        own, example, numbers, variable = host(), self.example, self.numbers, self.variable
        if example.kind in (int, bool):
            is_symbol = example.kind is bool and isinstance(numbers[0], sympy.Expr)
            return own.number(sympy.Eq(numbers[0], 1) if is_symbol else numbers[0])
        if example.node is None:
            return example.kind
        if variable is None:
            return example.restore(_tensor_of(example.node)) if unchanged is None else unchanged
        node = own.emit(lambda symbols: Get(variable, tuple(map(symbols.size, numbers))))
        return example.restore(_tensor_of(node, numbers, example.kind))


def _store(slots: Sequence[_Slot], values: Sequence[_Value]) -> None:
    """All at once."""
    own, pairs = host(), list(zip(slots, values, strict=True))
    tensors = {slot.variable: value.node for slot, value in pairs if slot.variable is not None and value.node}
    if tensors:
        own.emit(lambda _: Assign(tuple(tensors)), *tensors.values())
    numbers = {symbol: value.numbers[place] for slot, value in pairs for place, symbol in slot.symbols()}
    for place, (symbol, value) in enumerate(list(numbers.items())):
        if not value.free_symbols.isdisjoint(list(numbers)[:place]):
            numbers[symbol] = own.new_symbol(_range_of(symbol))
            _let(numbers[symbol], value)
    for symbol, value in numbers.items():
        _let(symbol, value)


def _range_of(number: sympy.Basic) -> ValueRanges[Any]:
    return host().shape_env.bound_sympy(number) if isinstance(number, sympy.Expr) else ValueRanges(0, 1)


def _tensor_of(node: fx.Node, extents: Sequence[sympy.Basic] | None = None, dtype: Any = None) -> Tensor:
    """A new tensor that stands for the node's result. With `extents`, the node gets an example first."""
    if extents is not None:
        shape, fake_mode = list(map(host().number, extents)), torch._guards.detect_fake_mode()
        assert fake_mode is not None
        with _disable_current_modes(), fake_mode:
            node.meta["val"] = torch.empty(shape, dtype=dtype)
    tensor: Tensor = FunctionalTensor.to_functional(fake_of(node))
    return tensor


@dataclass
class _Scope:
    """A body's own view of its operands: other tensors for the same values, and respelled symbols."""

    spellings: dict[sympy.Symbol, sympy.Symbol]
    outer: set[sympy.Symbol]
    """All symbols from before it."""
    operands: list[Any] = field(default_factory=list)
    _entered: dict[int, tuple[Tensor, fx.Node, _Value]] = field(default_factory=dict)
    """By a tensor's place among the operands: the one outside, the node that stands for it, and its value."""

    @staticmethod
    @contextlib.contextmanager
    def of(operands: Sequence[Any], *conditions: sympy.Basic) -> Iterator["_Scope"]:
        own = host()
        sized = [each for each in operands if isinstance(each, (Tensor, *py_sym_types))]
        used = {*free_unbacked_symbols(sized), *(s for each in conditions for s in each.free_symbols)}
        outer, ranges = set(own.symbols), own.shape_env.var_to_range
        spellings = {each: own.new_symbol(ranges[each], each) for each in sorted(used & outer, key=str)}
        scope, known, own.known = _Scope(spellings, outer), own.known, {}
        try:
            for each in spellings.values():
                own.number(each)
            for place, operand in enumerate(operands):
                scope.operands.append(scope._enter(place, operand))
            yield scope
        finally:
            own.known = known

    def inside(self, expression: sympy.Basic) -> sympy.Basic:
        return expression.xreplace(self.spellings)

    def outside(self, expression: sympy.Basic) -> sympy.Basic:
        return expression.xreplace({inner: outer for outer, inner in self.spellings.items()})

    def made(self, expression: sympy.Basic) -> bool:
        return not self.outer >= set(free_unbacked_symbols(expression))

    def leaving(self, result: Any) -> _Value:
        """An operand that comes back as it was is the one outside."""
        for place, (_, node, value) in self._entered.items():
            if result is self.operands[place] and node_of(result) is node:
                return value
        value = _Value.of(result)
        return _Value(value.kind, tuple(map(self.outside, value.numbers)), value.node, value.stands_for)

    def written(self) -> set[int]:
        places = {place for place in self._entered if any(version_of(self.operands[place]))}
        for place in places:
            others = (tensor for other, (tensor, *_) in self._entered.items() if other != place)
            if any(map(functools.partial(_share_memory, self._entered[place][0]), others)):
                raise Unsupported("it writes to a tensor that it is also given under another name")
        return places

    def _enter(self, place: int, operand: Any) -> Any:
        own = host()
        if isinstance(operand, py_sym_types):
            return own.number(self.inside(operand.node.expr))
        if not isinstance(operand, Tensor):
            return operand
        value = _Value.of(operand)
        extents = tuple(map(self.inside, value.numbers))
        if extents == value.numbers:
            tensor = _tensor_of(node_of(operand))
        else:
            node = own.graph.call_function(primitives.resized, (value.node,))
            tensor = value.restore(_tensor_of(node, extents, value.kind)).clone()
        self._entered[place] = operand, node_of(tensor), value
        return tensor


def _share_memory(a: Any, b: Any) -> bool:
    return bool(torch._C._is_alias_of(a.elem, b.elem))  # type: ignore[attr-defined]
