"""Where tensors that are too large are cut, and how the ops on them become tiles."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

import msgspec
from torch_mlir import ir

from xpuc.format.manifest import Part
from xpuc.ir.dialect import INLINE, PARTS, TILE, ValueAttributes
from xpuc.ir.element_types import widened_by
from xpuc.ir.expr import Expr, ceil_div
from xpuc.ir.functions import Function
from xpuc.ir.limits import Limits
from xpuc.ir.ops import data_of, is_tensor, producer, walk
from xpuc.ir.parts import Parts, make_concat, make_range, make_window
from xpuc.ir.requirements import indexed_results
from xpuc.ir.root_ops import ATTENTION
from xpuc.ir.tiling import Loop, loops_of, with_extent
from xpuc.ir.views import is_view
from xpuc.passes.fusion.roots import find_roots
from xpuc.support.errors import XpucError

_MOST_PARTS = 64
"""A kernel that looks up in a table takes all of its parts, each with its scales, as arguments."""
_ALIGNMENT = 256
"""Parts are a multiple of this long where they can be, so that none ends within a panel or a block."""
_FINEST_SHARE = 2**12
"""Very long parts are aligned to so small a share of them, and so hold whole chunks of `split-reductions`."""
_WIDEST_PANEL = 16


@dataclass(frozen=True)
class _Cut:
    axis: int
    bounds: Sequence[int]


class Splitter:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.shapes = limits, limits.shapes
        self._ranges: dict[tuple[ir.Value, int, int, int], ir.Value] = {}

    # What is too large.

    def has_large_tensors(self, program: Function) -> bool:
        """A quick test, which lets through all that might need splitting."""
        values = [*program.arguments, *(result for op in program.operations for result in op.results)]
        return any(self.limits.share(each, self.shapes.count(each).samples[0]) > 0.5 for each in values)

    def stored_in(self, program: Function) -> dict[ir.Value, Expr]:
        """The values that will need a buffer, with the elements in it."""
        roots = {result for op in find_roots(program, self.shapes) for result in op.results}
        stored = {
            each: self.shapes.count(each)
            for each in roots
            if is_tensor(each) and not self._is_narrowed(each, roots)
        }
        for gemm in filter(None, map(self.shapes.gemm, program.operations)):
            if self._shows_weight(right := gemm.operands[1], program):
                stored[right] = self.shapes.count(right)
                if right.type.rank == 2 and len(columns := self.shapes.roles(gemm).columns) == 1:
                    width = self.shapes.extents(gemm)[columns[0]]
                    stored[right] = stored[right] // width * ceil_div(width, _WIDEST_PANEL) * _WIDEST_PANEL
        return stored

    def _is_narrowed(self, value: ir.Value, roots: set[ir.Value]) -> bool:
        """Whether it is an accumulator, of which the epilogue stores only something that fits."""
        uses = list(value.uses)
        if len(uses) != 1 or (user := uses[0].owner.operation).name != "linalg.generic":
            return False
        if self._reduces(user) or self.shapes.count(result := user.results[0]) != self.shapes.count(value):
            return False
        return not self.limits.overflows(result) if result in roots else self._is_narrowed(result, roots)

    def _shows_weight(self, value: ir.Value, program: Function) -> bool:
        """If so, `hoist` gives a GEMM a packed copy of it."""
        if (op := producer(value)) is None:
            return bool(program.argument_attributes[value.arg_number].weight)
        passes_on = is_view(op, self.shapes) or widened_by(op, self.shapes) is not None
        return passes_on and not INLINE.is_on(op) and self._shows_weight(op.operands[0], program)

    def _reduces(self, op: ir.Operation) -> bool:
        return op.name == ATTENTION or (op.name == "linalg.generic" and bool(self.shapes.generic(op).reduced))

    # Where to cut.

    def weight_cuts(self, found: Sequence[Function]) -> dict[str, _Cut]:
        """By name. All entry points get the same parts, since they share the buffers."""
        arguments: dict[str, list[ir.Value]] = {}
        for program in found:
            for argument, name in (program.weights | program.states).items():
                if self.limits.overflows(argument):
                    arguments.setdefault(name, []).append(argument)
        hint = "make it smaller, with a narrower precision, quantize or a shorter cache, or make it several"
        return {
            name: self._cut(values) or self._refuse(f"the weight {name!r}", values[0], hint)
            for name, values in arguments.items()
        }

    def _call_cut(self, what: str, value: ir.Value) -> _Cut | None:
        """For an input or a result. If it has none and only some calls need one, the host refuses those."""
        if not self.limits.overflows(value):
            return None
        parts = Parts.of(value)
        if parts and parts.axis in _outer_axes(value) and not any(map(self.limits.overflows, parts.pieces)):
            return _Cut(parts.axis, sorted(set(parts.bounds)))
        if (cut := self._cut([value])) or self.limits.symbols:
            return cut
        self._refuse(what, value, "make it several tensors, or use a smaller batch or a narrower dtype")

    def _refuse(self, what: str, value: ir.Value, hint: str) -> NoReturn:
        raise XpucError(
            f"{what}, of shape {list(self.shapes.of(value))}, cannot be cut along one static axis into "
            f"{_MOST_PARTS} parts of {self.limits.allocation:,} bytes and 2**31 - 1 elements",
            hint,
        )

    def _cut(self, values: Sequence[ir.Value]) -> _Cut | None:
        """`values` are one tensor, as several programs have it."""
        first = values[0]
        cuts = [
            _Cut(axis, bounds)
            for axis in _outer_axes(first)
            if (bounds := self._bounds(first, first.type.shape[axis]))
        ]

        def drawbacks(cut: _Cut) -> tuple[bool, bool]:
            is_padded = first.type.rank == 2 and cut.bounds[1] < _WIDEST_PANEL
            return not all(self._is_followed(each, cut.axis, set()) for each in values), is_padded

        return min(cuts, key=drawbacks, default=None)

    def _bounds(self, value: ir.Value, steps: int) -> list[int] | None:
        """Parts suit the largest call if they can, and take half an allocation, which leaves room to pad."""
        count = self.shapes.count(value)
        for elements, room in itertools.product((count.interval[1], count.samples[0]), (2, 1)):
            longest = int(steps / max(self.limits.share(value, elements) * room, 1))
            if 0 < longest < steps:
                power = 1 << longest.bit_length() - 1
                alignment = max(min(_ALIGNMENT, power), power // _FINEST_SHARE)
                parts = -(-steps // (longest - longest % alignment))
                if parts <= _MOST_PARTS:
                    return [*range(0, steps, -(-steps // (parts * alignment)) * alignment), steps]
        return None

    def _is_followed(self, value: ir.Value, axis: int, seen: set[ir.Value]) -> bool:
        """Whether all that read it, up to the next reductions, can be cut along with that axis."""
        if value in seen:
            return True
        seen.add(value)
        for use in value.uses:
            if (user := use.owner.operation).name in ("tensor.extract", "func.return"):
                continue
            slot = (0, use.operand_number)
            loops = loops_of(user, self.shapes)
            loop = next(
                (each for each in loops if slot in each.operands and each.operands[slot].axis == axis), None
            )
            if loop is None:
                return False
            results = () if self._reduces(user) else zip(user.results, loop.results, strict=False)
            if not all(self._is_followed(result, span.axis, seen) for result, span in results):
                return False
        return True

    def _tiles_for_operands(self, op: ir.Operation) -> Iterator[tuple[Loop, Sequence[int]]]:
        """The loops that run along an operand's parts, each with the steps at which those meet."""
        steps = walk(op)
        if not any(Parts.of(operand) for step in steps for operand in step.operands):
            return
        for loop in loops_of(op, self.shapes):
            for (number, place), span in loop.operands.items():
                value = steps[number].operands[place]
                if (parts := Parts.of(value)) and parts.axis == span.axis:
                    meetings = (round((bound - span.start) / span.scale) for bound in parts.bounds[:-1])
                    inner = sorted({step for step in meetings if 0 < step < loop.steps})
                    if inner or span.stop - span.start < parts.bounds[-1]:
                        yield loop, [0, *inner, loop.steps]

    def _tiles_for_result(self, op: ir.Operation, result: ir.Value) -> Iterator[tuple[Loop, Sequence[int]]]:
        loops = [loop for loop in loops_of(op, self.shapes) if loop.results]
        axes = [loop.results[result.result_number].axis for loop in loops]
        ranks = [(not self._is_followed(result, axis, set()), axis) for axis in axes]
        for _, loop in sorted(zip(ranks, loops, strict=True), key=lambda pair: pair[0]):
            if bounds := self._bounds(result, loop.steps):
                yield loop, bounds

    # Cutting.

    def run(self, program: Function, stored: dict[ir.Value, Expr], cuts: dict[str, _Cut]) -> bool:
        """Whether anything was too large. What it replaces is left in the program."""
        ops, before = program.operations, len(program.body.operations)
        is_beyond = any(self.limits.is_beyond_indices(each) for op in ops for each in op.results)
        for argument, attributes in program.takes.items():
            if cut := cuts.get(attributes.weight or attributes.state or ""):
                self._split_argument(program, argument, attributes, cut)
        for op in ops:
            with ir.InsertionPoint(op), op.location:
                results = self._tiled(op, [stored.get(result) for result in op.results])
            for old, new in zip(op.results, results, strict=True):
                if old != new:
                    old.replace_all_uses_with(new)
        self._split_results(program, cuts)
        return is_beyond or any(map(PARTS.is_on, ops)) or len(program.body.operations) > before

    def split_inputs(self, program: Function) -> None:
        """New arguments come last. So all inputs are made anew, which keeps them in the signature's order."""
        inputs = {value: each for value, each in program.takes.items() if each.input is not None}
        cuts = {value: self._call_cut(f"the input {each.input!r}", value) for value, each in inputs.items()}
        if not any(cuts.values()):
            return
        for value, attributes in inputs.items():
            if cut := cuts[value]:
                self._split_argument(program, value, attributes, cut)
            else:
                value.replace_all_uses_with(program.add_argument(value.type, attributes))
        for place in reversed([value.arg_number for value in inputs]):
            program.body.erase_argument(place)
            del program.argument_attributes[place]
        program.commit()

    def _split_argument(
        self, program: Function, argument: ir.Value, attributes: ValueAttributes, cut: _Cut
    ) -> None:
        pieces = [
            program.add_argument(with_extent(argument.type, cut.axis, part.stop - part.start), own)
            for part, own in _part_attributes(attributes, cut)
        ]
        blamed = next((use.owner.location for use in argument.uses), argument.location)
        with ir.InsertionPoint.at_block_begin(program.body), blamed:
            argument.replace_all_uses_with(make_concat(pieces, cut.axis))

    def _split_results(self, program: Function, cuts: dict[str, _Cut]) -> None:
        returns = []
        for place, (value, attributes) in enumerate(program.returns):
            cut = cuts.get(attributes.state) if attributes.state else self._call_cut(f"result {place}", value)
            if cut is None:
                returns.append((value, attributes))
                continue
            for part, own in _part_attributes(attributes, cut):
                with program.end, value.location:
                    window = make_window(value, cut.axis, part.start, part.stop, self._range)
                returns.append((window, ValueAttributes(state=own.state) if own.state else own))
        if len(returns) > len(program.results):
            program.set_results([value for value, _ in returns], [each for _, each in returns])

    def _tiled(self, op: ir.Operation, stored: Sequence[Expr | None]) -> list[ir.Value]:
        """What stands for its results. `stored` has the elements of those that need a buffer."""
        indexed = indexed_results(op, self.shapes)
        oversized = [
            result
            for result, count in zip(op.results, stored, strict=True)
            if (count and self.limits.overflows(result, count))
            or (result in indexed and self.limits.is_beyond_indices(result))
        ]
        for_results = (tiles for result in oversized for tiles in self._tiles_for_result(op, result))
        if not (chosen := next(itertools.chain(self._tiles_for_operands(op), for_results), None)):
            if op.name == "tensor.concat" and op.result.type.shape[data_of(op, "dim", int)] > 0 and oversized:
                PARTS.set(op, True)  # Its pieces are the only parts that it can have.
            return list(op.results)

        loop, bounds = chosen
        tiles: list[list[ir.Value]] = []
        for first, last in itertools.pairwise(bounds):
            tile = self._tile(op, loop, first, last, tiles[-1] if tiles and not loop.results else [])
            counts = [
                count and self.shapes.count(each) for each, count in zip(tile.results, stored, strict=True)
            ]
            tiles.append(self._tiled(tile, counts))
        if not loop.results:
            return tiles[-1]
        fits = all(self.limits.share(each, self.shapes.count(each).interval[1]) <= 1 for each in op.results)
        in_parts = not (self._reduces(op) and fits)
        return [
            make_concat(pieces, span.axis, in_parts=in_parts)
            for span, *pieces in zip(loop.results, *tiles, strict=True)
        ]

    def _range(self, value: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
        """What is too large is computed for each range, since fusion would store it for several readers."""
        key, op = (value, axis, start, stop), producer(value)
        if key not in self._ranges and op is not None and self.limits.overflows(value):
            for loop in (each for each in loops_of(op, self.shapes) if each.results):
                span = loop.results[value.result_number]
                steps = start // span.scale, -(-stop // span.scale)
                if span.axis == axis and span.between(*steps, loop.steps) == (start, stop):
                    with ir.InsertionPoint(op), op.location:
                        tile = self._tile(op, loop, *steps, [])
                        self._ranges[key] = self._tiled(tile, [None] * len(op.results))[value.result_number]
        return self._ranges.get(key) or make_range(value, axis, start, stop, self.shapes)

    def _tile(
        self, op: ir.Operation, loop: Loop, first: int, last: int, totals: Sequence[ir.Value]
    ) -> ir.Operation:
        """`totals` are what a reduction has accumulated in the tiles before."""
        steps = walk(op)
        windows = {
            (number, place): make_window(
                steps[number].operands[place], span.axis, *span.between(first, last, loop.steps), self._range
            )
            for (number, place), span in loop.operands.items()
        }
        windows |= {(0, place): total for place, total in enumerate(totals, len(op.operands) - len(totals))}
        tile = op.clone().operation
        steps = walk(tile)
        for (number, place), window in windows.items():
            steps[number].operands[place] = window
        for result, span in zip(tile.results, loop.results, strict=False):
            start, stop = span.between(first, last, loop.steps)
            result.set_type(with_extent(result.type, span.axis, stop - start))
        tile = loop.adjust(tile, first, last)
        TILE.set(tile, True)
        return tile


def _outer_axes(value: ir.Value) -> list[int]:
    """The static ones that the host's array surely has. A last axis of 2 may be a complex number's parts."""
    shape = value.type.shape
    return [axis for axis, extent in enumerate(shape) if extent > 0 and shape[axis:] != [2]]


def _part_attributes(whole: ValueAttributes, cut: _Cut) -> Iterator[tuple[Part, ValueAttributes]]:
    """A part goes by a name that none of PyTorch's can be, so later passes take it for a whole tensor."""
    name = whole.weight or whole.state or whole.input or ""
    for start, stop in itertools.pairwise(cut.bounds):
        part, own = Part(cut.axis, start, stop), f"{name}..{start}"
        renamed = msgspec.structs.replace(whole, weight=whole.weight and own, state=whole.state and own)
        renamed.part = name, part
        if whole.shape:
            renamed.shape = (*whole.shape[: cut.axis], stop - start, *whole.shape[cut.axis + 1 :])
        yield part, renamed
