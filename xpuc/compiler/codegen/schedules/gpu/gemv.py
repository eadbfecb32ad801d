"""GEMV on a GPU: a few rows times packed weights, as in decoding. Memory sets the pace.

A work-group streams one panel, or one of each weight of a pair. Its work-items lie four columns apart, and
the rest share the depth.
"""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from operator import add

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.gemm import Codes, Corner, Gemm, add_run
from xpuc.compiler.codegen.schedules.gpu.epilogue import Epilogue
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.expr import ZERO, Expr, ceil_div
from xpuc.ir.views import confine
from xpuc.targets.profiles import Target

_LANES = 4
_ROW_REGISTERS = 128
"""With so many for each row, a work-item takes two words of codes at a time."""
_GROUP_SIZES = (128, 256, 512)
_PORTABLE_GROUP_SIZE = 256
_RESIDENT_WORK_ITEMS = 1024
"""Of a compute unit. Work-groups are as large as lets them all run at once."""
_PIECES = 8
"""The work-items' accumulators are added in two stages, and the first leaves this many."""


def emit_gpu_gemv(kernel: Kernel, evaluator: Evaluator, strip: int | None) -> str:
    """With a `strip` of any height, the depth is shared out as for one row, so the sums have one order."""
    k, dispatch = kernel.k, evaluator.dispatch
    gemms = [Gemm(evaluator, number, strip) for number in range(len(dispatch.products))]
    gemm = gemms[0]
    rows, planned, width, depth = gemm.strip, 1 if strip else gemm.strip, gemm.panel, gemm.depth.size.offset
    run, across, panels = _run_of(gemms, planned), width // _LANES, ceil_div(gemm.columns.size, width)
    groups = dispatch.shapes.for_one_text(gemm.batch.size * panels).typical
    room = k.target.compute_units * _RESIDENT_WORK_ITEMS // max(groups, 1)
    room = min(room, _room_for_vectors(k.target) // planned)
    most = min(room // len(gemms), max(k.target.max_group_size, _PORTABLE_GROUP_SIZE))
    items = max((size for size in _GROUP_SIZES if size <= most), default=_GROUP_SIZES[0])
    turns = -(-depth * across // (run * items))
    parts = -(-depth // (run * turns * _PIECES)) * _PIECES

    group, item = kernel.grid(gemm.batch.size * panels * gemm.strips, parts * across)
    batch, first_row, panel = gemm.enter_strip(group, panels)
    corner = batch, first_row, panel * width
    part, lanes = item // across, item % across * _LANES + k.lane(_LANES)
    strips = [_Strip(each, corner, lanes, run, fetches_rows=rows == planned) for each in gemms]
    _multiply(strips, part * run, parts * run, turns)

    lines = [(number, *each) for number, own in enumerate(strips) for each in enumerate(own.totals)]
    together = min(max(_room_for_vectors(k.target) // (parts * across), 1), len(lines))
    partial = LocalMemory(k, F32.with_lanes(_LANES), together * parts * width)
    epilogue = Epilogue(gemm, rows, width, _PIECES)
    for first in range(0, len(lines), together):
        if first:
            k.barrier()
        for line, (_, _, total) in enumerate(lines[first : first + together]):
            partial.store((line * parts + part) * width + lanes, total.get())
        epilogue.prefetch(corner, item, parts * across)
        k.barrier()
        with k.when(k.below(part, _PIECES)):
            for line, (number, row, _) in enumerate(lines[first : first + together]):
                others = range(line * parts, (line + 1) * parts, _PIECES)
                joined = reduce(add, (partial.load((other + part) * width + lanes) for other in others))
                epilogue.memory.store(epilogue.offset(number * _PIECES + part, Expr.of(row), lanes), joined)
    epilogue.write(corner, item, parts * across)
    return f"GEMV {rows}x{width}, split-K {parts}" + ", a pair" * (len(gemms) > 1)


def _room_for_vectors(target: Target) -> int:
    """Of accumulators, in half of the local memory."""
    return target.local_memory // (2 * F32.with_lanes(_LANES).nbytes)


def _run_of(gemms: list[Gemm], rows: int) -> int:
    """The steps of the depth that a work-item takes together: a vector of a row, or whole words of codes."""
    gemm = gemms[0]
    words = 1 + (rows * _ROW_REGISTERS <= gemm.evaluator.k.target.registers)
    steps = max(words * codes.per_word if (codes := each.codes[1]) else _LANES for each in gemms)
    return math.gcd(gemm.depth.size.offset, steps)


def _multiply(strips: list["_Strip"], first: Expr, stride: int, turns: int) -> None:
    """Each run is loaded while the one before it is multiplied. Only the last may lie past the depth."""
    k, depth = strips[0].k, strips[0].gemm.depth.size

    def start(turn: Expr) -> Expr:
        return confine(first + turn * stride, depth)[0]

    def load(turn: Expr) -> list[Value]:
        return [each for strip in strips for each in strip.load(start(turn))]

    def accumulate(turn: Expr, loaded: Iterator[Value], exists: Value | None) -> None:
        for strip in strips:
            strip.accumulate(start(turn), loaded, exists)

    loaded = load(ZERO)
    if turns > 1:
        held = [(Variable(_as_words(each)), each.type.element) for each in loaded]
        # Intel's compiler would unroll a few turns of several rows, and spill.
        is_rolled = strips[0].has_nibbles if k.target.flavour == "shader" else not strips[0].fetches_rows
        with k.loop(turns - 1, is_rolled=is_rolled) as turn:
            present = [own.get().reinterpret(element) for own, element in held]
            for (own, _), each in zip(held, load(turn + 1), strict=True):
                own.set(_as_words(each))
            accumulate(turn, iter(present), None)
        loaded = [own.get().reinterpret(element) for own, element in held]
    accumulate(Expr.of(turns - 1), iter(loaded), k.below(first + (turns - 1) * stride, depth))


class _Strip:
    """A work-item's accumulators: a vector of columns for each row. Spare rows repeat the last real one."""

    def __init__(self, gemm: Gemm, corner: Corner, lanes: Expr, run: int, *, fetches_rows: bool) -> None:
        """If it `fetches_rows`, it has the registers to load those a turn ahead too."""
        self.gemm, self.k, self.run, self.fetches_rows = gemm, gemm.evaluator.k, run, fetches_rows
        self.batch, first_row, self.columns = *corner[:2], corner[2] + lanes
        words, self.lanes = gemm.words, min(run, _LANES)
        self.words = words if words and run % words.per_word == 0 else None
        self.has_nibbles = bool(self.words and self.words.bits == 4)
        """Then instructions set the pace as much as memory, and a rolled loop overlaps the two best."""
        self.steps = range(0, run, self.words.per_word if self.words else 1)
        self.rows = [confine(first_row + row, gemm.rows.size)[0] for row in range(gemm.strip)]
        self.totals = [Variable(self.k.constant(0, F32.with_lanes(_LANES))) for _ in self.rows]

    def load(self, first: Expr) -> list[Value]:
        """A run as it is stored: the weight, its scales and offsets if it has any, and then each row."""
        gemm, words, place = self.gemm, self.words, (self.batch, self.columns)
        loaded = [
            words.words(*place, first + at) if words else gemm.load(1, *place, first + at)
            for at in self.steps
        ]
        if isinstance(words, Codes):
            loaded += filter(None, (words.stored_scales(*place, first), words.offsets(*place, first)))
        lefts = [each for row in self.rows if self.fetches_rows for each in self._left(row, first)]
        # Conversions at the end of a turn make NVIDIA's driver issue a pair's loads at its start.
        is_widened = self.has_nibbles and len(gemm.dispatch.products) > 1
        return loaded + [each.to("f32") if is_widened else each for each in lefts]

    def _left(self, row: Expr, first: Expr) -> list[Value]:
        starts = range(0, self.run, self.lanes)
        return [self.gemm.load(0, self.batch, row, first + at + self.k.lane(self.lanes)) for at in starts]

    def accumulate(self, first: Expr, loaded: Iterator[Value], exists: Value | None) -> None:
        """It takes as much of `loaded` as `load` gave."""
        words = self.words
        stored = islice(loaded, len(self.steps))
        rights = [each for value in stored for each in (words.unpack(value) if words else [value.to("f32")])]
        scale = next(loaded).to("f32") if isinstance(words, Codes) else None
        offset = next(loaded) if isinstance(words, Codes) and words.coding.is_shifted else None
        for row, total in zip(self.rows, self.totals, strict=True):
            lefts = islice(loaded, self.run // self.lanes) if self.fetches_rows else self._left(row, first)
            vectors = [each.to("f32") for each in lefts]
            before = total.get()
            after = add_run(
                before, [each.lane(n) for each in vectors for n in range(self.lanes)], rights, scale
            )
            if offset:
                after = offset.fma(reduce(add, vectors).fold(add), after)
            total.set(exists.select(after, before) if exists else after)


def _as_words(value: Value) -> Value:
    """A driver would give each half a register, and wait for the load to fill them."""
    return value if value.type.nbytes % 4 else value.reinterpret("i32")
