"""Branches, loops, and the sequences and optionals that graphs with them have."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.types import py_sym_types

from xpuc.compiler.frontend.paths.loops import trace_loop
from xpuc.compiler.loading.onnx.operators.rules import Operand, rule, unsupported
from xpuc.compiler.loading.onnx.values import (
    Known,
    Narrow,
    Size,
    Value,
    is_data,
    number,
    numbers,
    require,
    tensor,
)

if TYPE_CHECKING:
    from xpuc.compiler.loading.onnx.interpreter import Closure

Step: TypeAlias = Callable[[Size, list[Value], list[Value]], tuple[Value, Sequence[Value], Sequence[Value]]]
"""From the iteration, the state and what stays as it is, to whether to go on, the new state, and rows."""

RowsLike: TypeAlias = Callable[[], Sequence[Value]]

_LONGEST_UNROLLED = 8
_LONGEST_IN_PYTHON = 2000
"""This also ends the call in PyTorch that precedes export, whose made-up inputs may never end a loop."""
_ENDLESS = 2**62
ALWAYS = Known.of([True], [], torch.bool)


def _truth(condition: Value) -> Any:
    """A condition on sizes is read back like any other, so that both sides are compiled."""
    if isinstance(condition, Known) and condition.is_constant:
        return bool(number(condition))
    return tensor(condition).reshape(()).item()


@rule("If", folds=False, minds_types=True)
def if_(condition: Operand, *, then_branch: "Closure", else_branch: "Closure") -> Any:
    return tuple(then_branch() if _truth(condition) else else_branch())


class _Parts:
    """Values, taken apart into the operands of a loop and an outline, which holds nothing of the trace."""

    def __init__(self, values: Sequence[Value]) -> None:
        self.operands: list[Any] = []
        self.key: list[Hashable] = []
        self._outline = self._take(list(values))

    def _take(self, value: Value) -> Callable[[Any], Value]:
        if isinstance(value, list):
            self.key.append(len(value))
            items = list(map(self._take, value))
            return lambda operands: [each(operands) for each in items]
        if isinstance(value, Narrow):
            self.key.append(kind := value.type)
            wide = self._take(value.wide)
            return lambda operands: Narrow(wide(operands), kind)
        if isinstance(value, Known) and not value.is_constant:
            self.key.append((shape := value.shape, dtype := value.dtype))
            elements = self._take(value.elements)
            return lambda operands: Known.of(elements(operands), shape, dtype)
        if isinstance(value, (Tensor, *py_sym_types)):
            self.key.append(Tensor)
            self.operands.append(value)
            return next
        self.key.append(
            (value.shape, value.dtype, value.array.tobytes()) if isinstance(value, Known) else value
        )
        return lambda _: value

    def rebuilt(self, operands: Sequence[Any]) -> list[Value]:
        values: list[Value] = self._outline(iter(operands))
        return values


def _as_tensors(value: Value) -> Value:
    if isinstance(value, list):
        return list(map(_as_tensors, value))
    return (
        Narrow(tensor(value), value.type)
        if isinstance(value, Narrow)
        else value
        if value is None
        else tensor(value)
    )


def iterate(
    key: Hashable,
    step: Step,
    limit: Size,
    going: Value,
    state: list[Value],
    fixed: list[Value],
    is_counted: bool,
    rows_like: RowsLike,
) -> tuple[list[Value], list[Value]]:
    """The last state, and the stacked rows. `step` may read no traced value but those that it is given.

    A loop that `is_counted` always runs to its limit. `rows_like` gives examples of the rows.
    """
    is_short = is_counted and isinstance(limit, int) and limit <= _LONGEST_UNROLLED
    # A sequence cannot be a loop's variable, since it may grow.
    has_sequences = any(isinstance(each, list) or each is None for each in state)
    if get_proxy_mode() and not is_short and not has_sequences:
        return _trace(key, step, limit, going, state, fixed, is_counted, rows_like())
    iteration, steps = 0, []
    while _truth(going) and iteration < limit:
        if iteration == _LONGEST_IN_PYTHON:
            raise unsupported(f"a loop that fills a sequence in more than {iteration} iterations")
        going, new, rows = step(iteration, state, fixed)
        if get_proxy_mode() and not (
            isinstance(going, Known) and isinstance(limit, int) and limit < _ENDLESS
        ):
            raise unsupported(
                "a loop whose count varies, with a sequence or an optional among its variables,"
            )
        iteration, state = iteration + 1, list(new)
        steps.append(rows)
    if not steps:
        return state, [_like(each, 0) for each in rows_like()]
    return state, [
        _retyped(torch.stack(list(map(tensor, each))), each[0]) for each in zip(*steps, strict=True)
    ]


def _retyped(wide: Tensor, like: Value) -> Value:
    return Narrow(wide, like.type) if isinstance(like, Narrow) else wide


def _like(row: Value, count: Size) -> Value:
    return _retyped(tensor(row).new_zeros(count, *row.shape), row)


def _trace(
    key: Hashable,
    step: Step,
    limit: Size,
    going: Value,
    state: list[Value],
    fixed: list[Value],
    is_counted: bool,
    examples: Sequence[Value],
) -> tuple[list[Value], list[Value]]:
    """The rows of a counted loop have their places from the start. Those of another are appended."""
    state, count = _as_tensors(state), len(state)
    stacks = [_like(each, torch.sym_max(limit, 0) if is_counted else 0) for each in examples]
    carried, others = _Parts([*state, *stacks]), _Parts(fixed)

    def body(now: list[Any], given: list[Any]) -> list[Any]:
        iteration, values = now[0], carried.rebuilt(now[2:])
        torch._check(iteration >= 0)
        again, new, rows = step(iteration, values[:count], others.rebuilt(given[1:]))
        filled = []
        for stack, row in zip(map(tensor, values[count:]), map(tensor, rows), strict=True):
            place = torch.full((1,), iteration)
            filled.append(
                stack.index_put((place,), row[None]) if is_counted else torch.cat([stack, row[None]])
            )
        return [iteration + 1, now[1] if is_counted else _truth(again), *map(tensor, new), *filled]

    first = [0, _truth(going), *carried.operands]
    last = trace_loop(
        (key, *carried.key, *others.key), body, first, [limit, *others.operands], is_first=False
    )
    values = carried.rebuilt(last[2:])
    return values[:count], values[count:]


def _calling(body: "Closure") -> tuple[Callable[[list[Value]], "Closure"], list[Value]]:
    """What the body captures, and how to make it anew from that."""
    empty, names = replace(body, captured={}), list(body.captured)
    return lambda values: replace(empty, captured=dict(zip(names, values, strict=False))), list(
        body.captured.values()
    )


@rule("Loop", folds=False, minds_types=True)
def loop(count: Operand = None, going: Operand = None, *state: Operand, body: "Closure") -> Any:
    graph, (remade, fixed) = body.graph, _calling(body)
    carried = len(graph.inputs) - 2
    first = [*state, *[None] * (carried - len(state))]
    is_always = going is None or (isinstance(going, Known) and going.is_constant and number(going))
    if count is None and going is None:
        raise unsupported("a loop with neither a count nor a condition")
    is_counted = count is not None and (going is None or (is_always and graph.keeps_going()))

    def step(iteration: Size, now: list[Value], outer: list[Value]) -> Any:
        again, *results = remade(outer)(Known.of([iteration], []), ALWAYS, *now)
        return ALWAYS if is_counted else again, results[:carried], results[carried:]

    def rows_like() -> Sequence[Value]:
        return step(0, first, fixed)[2] if len(graph.outputs) > 1 + carried else []

    limit = _ENDLESS if count is None else torch.sym_min(number(count), _ENDLESS)
    last, stacks = iterate(
        graph, step, limit, ALWAYS if going is None else going, first, fixed, is_counted, rows_like
    )
    return (*last, *stacks)


@rule("Scan", folds=False, minds_types=True)
def scan(
    *operands: Operand,
    body: "Closure",
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    version: int,
) -> Any:
    if version < 9:
        raise unsupported("Scan before opset 9")
    (remade, captured), carried = _calling(body), len(operands) - num_scan_inputs
    sequences = []
    for place, each in enumerate(operands[carried:]):
        x = tensor(each).movedim(scan_input_axes[place] if scan_input_axes else 0, 0)
        sequences.append(
            _retyped(x.flip(0) if scan_input_directions and scan_input_directions[place] else x, each)
        )
        require(x.shape[0] == sequences[0].shape[0], "the inputs of a Scan differ in length")

    def step(iteration: Size, now: list[Value], fixed: list[Value]) -> Any:
        rows = (_retyped(row_of(tensor(each), iteration), each) for each in fixed[:num_scan_inputs])
        results = remade(fixed[num_scan_inputs:])(*now, *rows)
        return ALWAYS, results[:carried], results[carried:]

    def rows_like() -> Sequence[Value]:
        zeros = (_retyped(tensor(each).new_zeros(each.shape[1:]), each) for each in sequences)
        return body(*operands[:carried], *zeros)[carried:]

    length, first = sequences[0].shape[0], list(operands[:carried])
    last, stacks = iterate(body.graph, step, length, ALWAYS, first, [*sequences, *captured], True, rows_like)
    for place, each in enumerate(stacks):
        x = tensor(each).flip(0) if scan_output_directions and scan_output_directions[place] else tensor(each)
        stacks[place] = _retyped(x.movedim(0, scan_output_axes[place] if scan_output_axes else 0), each)
    return (*last, *stacks)


def row_of(x: Tensor, iteration: Size) -> Tensor:
    return x[iteration] if isinstance(iteration, int) else x.index_select(0, torch.full((1,), iteration))[0]


# A sequence is a list, and an optional is its value or None.


def _place(position: Value, items: Sequence[Value], ends: int = 0) -> int:
    if is_data(position) or not position.is_constant:
        raise unsupported("a place in a sequence that varies between calls")
    place: int = number(position)
    require(-len(items) <= place < len(items) + ends, "a place is outside its sequence")
    return place + len(items) * (place < 0)


@rule("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Value]:
    return []


@rule("SequenceConstruct", folds=False)
def sequence_construct(*items: Operand) -> list[Value]:
    return list(items)


@rule("SequenceLength")
def sequence_length(items: Operand) -> Known:
    return Known.of([len(items)], [])


@rule("SequenceAt")
def sequence_at(items: Operand, position: Operand) -> Value:
    return items[_place(position, items)]


@rule("SequenceInsert")
def sequence_insert(items: Operand, item: Operand, position: Operand = None) -> list[Value]:
    place = len(items) if position is None else _place(position, items, ends=1)
    return [*items[:place], item, *items[place:]]


@rule("SequenceErase")
def sequence_erase(items: Operand, position: Operand = None) -> list[Value]:
    place = len(items) - 1 if position is None else _place(position, items)
    return [*items[:place], *items[place + 1 :]]


@rule("ConcatFromSequence")
def concat_from_sequence(items: Operand, *, axis: int, new_axis: int = 0) -> Tensor:
    return (torch.stack if new_axis else torch.cat)(list(map(tensor, items)), axis)


@rule("SplitToSequence")
def split_to_sequence(x: Tensor, split: Operand = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(numbers(split) if split.shape else number(split), axis))


@rule("Optional", "OptionalGetElement", folds=False, minds_types=True)
def optional(x: Operand = None, *, type: Any = None) -> Value:
    return x


@rule("OptionalHasElement", folds=False)
def has_element(x: Operand = None) -> Known:
    return Known.of([x is not None], [], torch.bool)
