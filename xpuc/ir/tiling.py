"""The ways to compute an op a tile at a time: which of its loops can be cut, and what a tile then reads."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TypeAlias

from torch_mlir import ir
from torch_mlir.dialects import arith, linalg, tensor

from xpuc.format.sizes import Size, evaluate, symbols_in
from xpuc.ir.dialect import RUNS, TILE
from xpuc.ir.expr import Expr, from_size, is_nonnegative, product, variable
from xpuc.ir.generics import Generic, make_generic
from xpuc.ir.ops import data_of, producer, walk
from xpuc.ir.root_ops import ATTENTION, SCAN, SCATTER, Attention, Scan, Scatter
from xpuc.ir.shapes import LARGEST_INDEX, Shapes, kept_dims, make_empty, make_size, split_sizes
from xpuc.ir.views import RESHAPES

Slot: TypeAlias = tuple[int, int]
"""An operand: the place of its op in a `walk`, which starts at the tiled op itself, and its number there."""


@dataclass(frozen=True)
class Span:
    """Where a loop runs in a tensor: along `axis` from `start` to `stop`, `scale` elements in a step."""

    axis: int
    stop: int
    scale: int = 1
    start: int = 0

    def between(self, first: int, last: int, steps: int) -> tuple[int, int]:
        """The last of all the steps takes what is left."""
        return self.start + first * self.scale, self.stop if last == steps else self.start + last * self.scale


@dataclass(frozen=True)
class Loop:
    """A tile is a copy of the op for some of the steps. An operand that has no span is read whole."""

    steps: int
    operands: Mapping[Slot, Span]
    results: tuple[Span, ...]
    """Empty for a reduced loop, each of whose tiles starts from the results of the one before."""
    adjust: Callable[[ir.Operation, int, int], ir.Operation] = lambda tile, first, last: tile
    """Finishes a copy that has its new operands and types, or makes another op in its place."""


def loops_of(op: ir.Operation, shapes: Shapes) -> list[Loop]:
    """Those of a static length that can be cut, the outermost first."""
    rule = _RULES.get(op.name)
    return list(filter(None, rule(op, shapes))) if rule else []


def with_extent(type: ir.Type, axis: int, extent: int) -> ir.Type:
    return ir.RankedTensorType.get([*type.shape[:axis], extent, *type.shape[axis + 1 :]], type.element_type)


def _along(op: ir.Operation, operands: Mapping[int, int], *results: int) -> Loop | None:
    """A step is one element along an axis of each of these operands, and of each result."""
    axes = [*((op.operands[place], axis) for place, axis in operands.items())]
    axes += zip(op.results, results, strict=True)
    extent, *others = {value.type.shape[axis] for value, axis in axes}
    if others or extent < 0:
        return None
    spans = {(0, place): Span(axis, extent) for place, axis in operands.items()}
    return Loop(extent, spans, tuple(Span(axis, extent) for axis in results))


def _set_entry(op: ir.Operation, name: str, axis: int, value: int) -> None:
    entries = list(op.attributes[name])
    op.attributes[name] = ir.DenseI64ArrayAttr.get([*entries[:axis], value, *entries[axis + 1 :]])


# Generics.


def _generic(op: ir.Operation, shapes: Shapes) -> Iterator[Loop | None]:
    generic = shapes.generic(op)
    # Schedules find the steps of these that count from data, and never run the body.
    steered = {generic.expert, *[0] * generic.has_sorted_rows, *(0, 2) * RUNS.is_on(op)}
    for loop, extent in enumerate(shapes.extents(generic)):
        if loop not in steered and extent.constant:
            yield _generic_loop(generic, loop, extent.offset)


def _generic_loop(generic: Generic, loop: int, extent: int) -> Loop | None:
    """A step is so long that every operand moves by whole elements, as codes and their scales must."""
    name = f"d{loop}"
    moved = [
        (place, axis, entry)
        for place, entries in enumerate(generic.maps)
        for axis, entry in enumerate(entries)
        if name in symbols_in(entry)
    ]
    if len({place for place, _, _ in moved}) < len(moved):
        return None
    period = math.lcm(*(_period(entry) for _, _, entry in moved))
    operands = {}
    for place, axis, entry in moved:
        stop = generic.operands[place].type.shape[axis]
        if stop < 0 or period >= max(extent, 2) or (scale := _advance(entry, name, period)) is None:
            return None
        if scale:
            operands[0, place] = Span(axis, stop, scale)
    outputs = range(generic.inputs, len(generic.operands))
    results = tuple(operands[0, place] for place in outputs if (0, place) in operands)

    lookups = {
        (number, 0): Span(axis, extent, period)
        for number, step in enumerate(walk(generic.op))
        if step.name == "tensor.extract"
        for axis, index in enumerate(list(step.operands)[1:])
        if _loop_behind(index) == loop and step.operands[0].type.shape[axis] == extent
    }
    return Loop(-(-extent // period), operands | lookups, results, partial(_shift, loop, period, lookups))


def _period(entry: Size) -> int:
    if not isinstance(entry, tuple):
        return 1
    divisor = entry[2] if entry[0] in ("//", "%") and isinstance(entry[2], int) else 1
    return divisor * math.lcm(*map(_period, entry[1:]))


@lru_cache(maxsize=256)
def _advance(entry: Size, name: str, period: int) -> int | None:
    """How far an index moves in `period` steps of a loop, if that passes all that those steps read."""
    if symbols_in(entry) != {name}:
        return None
    at = variable(name, 0, None)
    moved = (from_size(entry, {name: at + period}) - from_size(entry, {name: at})).constant
    is_passed = moved and all(0 <= evaluate(entry, {name: step}) < moved for step in range(period))
    return moved if is_passed or moved == 0 else None


def _loop_behind(index: ir.Value) -> int | None:
    op = producer(index)
    return data_of(op, "dim", int) if op is not None and op.name == "linalg.index" else None


def _shift(
    loop: int, period: int, lookups: Mapping[Slot, Span], tile: ir.Operation, first: int, last: int
) -> ir.Operation:
    """The body still sees the whole loop's index, except where it looks up in a table that was cut too."""
    steps = walk(tile)
    own = [(steps[number], span.axis + 1) for (number, _), span in lookups.items()]
    for step in steps[1:] if first else ():
        if step.name != "linalg.index" or _loop_behind(step.result) != loop:
            continue
        uses = [(use.owner.operation, use.operand_number) for use in step.result.uses]
        if uses := [use for use in uses if use not in own]:
            with ir.InsertionPoint.after(step):
                shifted = arith.addi(step.result, make_size(Expr.of(first * period)))
            for user, number in uses:
                user.operands[number] = shifted
    return tile


# Views and joins.


def _reshape(op: ir.Operation, shapes: Shapes) -> Iterator[Loop]:
    """Two axes go together if as many elements lie outside each."""
    source, result = op.operands[0], op.result
    for (a, old), (b, new) in itertools.product(enumerate(source.type.shape), enumerate(result.type.shape)):
        steps = math.gcd(old, new)
        if min(old, new, steps) > 1 and product(shapes.of(source)[:a]) == product(shapes.of(result)[:b]):
            spans = {(0, 0): Span(a, old, old // steps)}
            yield Loop(steps, spans, (Span(b, new, new // steps),), partial(_restate, b))


def _restate(axis: int, tile: ir.Operation, first: int, last: int) -> ir.Operation:
    if tile.name == "tensor.expand_shape":
        _set_entry(tile, "static_output_shape", axis, tile.result.type.shape[axis])
    return tile


def _slice(op: ir.Operation, shapes: Shapes) -> Iterator[Loop]:
    def from_start(axis: int, tile: ir.Operation, first: int, last: int) -> ir.Operation:
        _set_entry(tile, "static_offsets", axis, 0)
        _set_entry(tile, "static_sizes", axis, last - first)
        return tile

    kept = kept_dims(op, op.result)
    lists = (op.attributes[f"static_{name}"] for name in ("offsets", "sizes", "strides"))
    for axis, (start, size, stride) in enumerate(zip(*lists, strict=True)):
        if min(start, size - 1, op.operands[0].type.shape[axis]) >= 0 and stride == 1:
            results = (Span(kept.index(axis), size),) if axis in kept else ()
            yield Loop(size, {(0, 0): Span(axis, start + size, 1, start)}, results, partial(from_start, axis))


def _pad(op: ir.Operation, shapes: Shapes) -> Iterator[Loop | None]:
    for axis, low in enumerate(op.attributes["static_low"]):
        yield None if low else _along(op, {0: axis}, axis)


def _concat(op: ir.Operation, shapes: Shapes) -> Iterator[Loop | None]:
    for axis in range(op.result.type.rank):
        if axis != data_of(op, "dim", int):
            yield _along(op, dict.fromkeys(range(len(op.operands)), axis), axis)


def _insert(op: ir.Operation, shapes: Shapes) -> Iterator[Loop | None]:
    """Where the source does not fill an axis, each tile takes all of it, and leaves out what lies beyond."""
    offsets, sizes, strides = (
        shapes.mixed(op, f"static_{name}", getattr(op.opview, name))
        for name in ("offsets", "sizes", "strides")
    )

    def is_countable(axis: int) -> bool:
        """Whether 32 bits hold the distance from the source's start to all of a tile that it meets."""
        reach = (sizes[axis] * strides[axis]).constant
        is_known = offsets[axis].constant is not None and reach is not None and reach <= LARGEST_INDEX // 2
        return is_known or op.result.type.shape[axis] <= LARGEST_INDEX

    def shorten(axis: int, tile: ir.Operation, first: int, last: int) -> ir.Operation:
        _set_entry(tile, "static_sizes", axis, last - first)
        return tile

    def move(axis: int, tile: ir.Operation, first: int, last: int) -> ir.Operation:
        # As operands, since MLIR would reject static offsets that reach outside.
        start = offsets[axis] - first
        if is_nonnegative(start - (last - first)) or is_nonnegative(-start - sizes[axis] * strides[axis]):
            start = Expr.of(last - first)  # It misses the tile, perhaps by more than 32 bits count.
        starts = [make_size(start if dim == axis else at) for dim, at in enumerate(offsets)]
        unknown = [ir.ShapedType.get_dynamic_size()] * len(starts)
        steps, static_steps = split_sizes(strides)
        lists = starts, list(tile.opview.sizes), steps, unknown, tile.attributes["static_sizes"], static_steps
        return tensor.InsertSliceOp(tile.operands[0], tile.operands[1], *lists).operation

    kept = kept_dims(op, op.operands[0])
    for axis in range(op.result.type.rank):
        fills = _along(op, {0: kept.index(axis), 1: axis}, axis) if axis in kept else None
        if loop := fills or (_along(op, {1: axis}, axis) if is_countable(axis) else None):
            yield Loop(loop.steps, loop.operands, loop.results, partial(shorten if fills else move, axis))


# The other roots.


def _attention(op: ir.Operation, shapes: Shapes) -> Iterator[Loop | None]:
    places, rows = range(len(op.operands)), op.result.type.rank - 2
    for axis in range(rows):
        yield _along(op, dict.fromkeys(places, axis), axis)
    if not Attention(op).is_causal:
        yield _along(op, {place: rows for place in places if place not in (1, 2)}, rows)


def _scan(op: ir.Operation, shapes: Shapes) -> Iterator[Loop | None]:
    dim = Scan(op).dim
    for axis in range(op.results[0].type.rank):
        if axis != dim:
            of_totals = axis - (axis > dim)
            yield _along(op, {0: axis, 1: axis, 2: of_totals}, axis, of_totals)


def _scatter(op: ir.Operation, shapes: Shapes) -> Iterator[Loop | None]:
    """Along an axis that is indexed, each tile is offered every write, and drops those out of its range."""
    scatter = Scatter(op)
    whole = itertools.count(scatter.indices.type.rank - 1)
    for axis, extent in enumerate(op.result.type.shape):
        if axis not in scatter.dims:
            yield _along(op, {0: next(whole), 1: axis}, axis)
        elif extent <= LARGEST_INDEX and (loop := _along(op, {1: axis}, axis)):
            yield Loop(
                extent, loop.operands, loop.results, partial(_rebase, scatter.dims.index(axis), shapes)
            )


def _rebase(column: int, shapes: Shapes, tile: ir.Operation, first: int, last: int) -> ir.Operation:
    indices = tile.operands[2]

    def lessened(index: ir.Value, _: ir.Value) -> ir.Value:
        place = linalg.IndexOp(indices.type.rank - 1).result
        is_own = arith.cmpi(arith.CmpIPredicate.eq, place, make_size(Expr.of(column)))
        return arith.select(is_own, arith.subi(index, arith.constant(index.type, first)), index)

    if first:
        with ir.InsertionPoint(tile):
            tile.operands[2] = make_generic([indices], make_empty(indices.type, shapes.of(indices)), lessened)
        TILE.set(tile.operands[2].owner.operation, True)
    return tile


_RULES: dict[str, Callable[[ir.Operation, Shapes], Iterator[Loop | None]]] = {
    "linalg.generic": _generic,
    **dict.fromkeys(RESHAPES, _reshape),
    "tensor.extract_slice": _slice,
    "tensor.pad": _pad,
    "tensor.concat": _concat,
    "tensor.insert_slice": _insert,
    ATTENTION: _attention,
    SCAN: _scan,
    SCATTER: _scatter,
}
