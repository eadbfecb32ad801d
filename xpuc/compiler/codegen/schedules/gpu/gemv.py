"""GEMV on a GPU: a few rows times packed weights, as in decoding. Memory sets the pace.

A work-group streams one panel, or one of each weight of a pair. Its work-items lie four columns apart, and
the rest share the depth.
"""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import islice, product
from operator import add

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.gemm import Codes, Gemm, add_run
from xpuc.compiler.codegen.schedules.gpu.epilogue import Epilogue
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.expr import ZERO, Expr, ceil_div
from xpuc.ir.views import confine

_LANES = 4
_ROW_REGISTERS = 128
"""With so many for each row, a work-item takes two words of codes at a time."""
_GROUP_SIZES = (128, 256, 512)
_PORTABLE_GROUP_SIZE = 256
_RESIDENT_WORK_ITEMS = 1024
"""Of a compute unit. Work-groups are as large as lets them all run at once."""
_PIECES = 8
"""The work-items' accumulators are added in two stages, and the first leaves this many."""


def emit_gpu_gemv(kernel: Kernel, evaluator: Evaluator) -> str:
    k, gemms = kernel.k, [Gemm(evaluator, number) for number in range(len(evaluator.dispatch.products))]
    gemm = gemms[0]
    rows, width, depth, run = gemm.most_rows, gemm.panel, gemm.depth.size.offset, _run_of(gemms)
    across, panels = width // _LANES, ceil_div(gemm.columns.size, width)
    room = k.target.compute_units * _RESIDENT_WORK_ITEMS // max((gemm.batch.size * panels).typical, 1)
    room = min(room, k.target.local_memory // (2 * rows * F32.with_lanes(_LANES).nbytes))
    most = min(room // len(gemms), max(k.target.max_group_size, _PORTABLE_GROUP_SIZE))
    items = max((size for size in _GROUP_SIZES if size <= most), default=_GROUP_SIZES[0])
    turns = -(-depth * across // (run * items))
    parts = -(-depth // (run * turns * _PIECES)) * _PIECES

    group, item = kernel.grid(gemm.batch.size * panels, parts * across)
    corner = batch, _, first_column = group // panels, ZERO, group % panels * width
    gemm.enter(batch)
    part, lanes = item // across, item % across * _LANES + k.lane(_LANES)
    strips = [_Strip(each, batch, first_column + lanes, run) for each in gemms]
    _multiply(strips, part * run, parts * run, turns)

    totals = [total for strip in strips for total in strip.totals]
    partial = LocalMemory(k, F32.with_lanes(_LANES), len(totals) * parts * width)
    for line, total in enumerate(totals):
        partial.store((line * parts + part) * width + lanes, total.get())
    epilogue = Epilogue(gemm, rows, width, _PIECES)
    epilogue.prefetch(corner, item, parts * across)
    k.barrier()
    with k.when(k.below(part, _PIECES)):
        for line, (number, row) in enumerate(product(range(len(gemms)), range(rows))):
            others = range(line * parts, (line + 1) * parts, _PIECES)
            joined = reduce(add, (partial.load((other + part) * width + lanes) for other in others))
            epilogue.memory.store(epilogue.offset(number * _PIECES + part, Expr.of(row), lanes), joined)
    epilogue.write(corner, item, parts * across)
    return f"GEMV {rows}x{width}, split-K {parts}" + ", a pair" * (len(gemms) > 1)


def _run_of(gemms: list[Gemm]) -> int:
    """The steps of the depth that a work-item takes together: a vector of a row, or whole words of codes."""
    gemm = gemms[0]
    words = 1 + (gemm.most_rows * _ROW_REGISTERS <= gemm.evaluator.k.target.registers)
    steps = max(words * codes.per_word if (codes := each.codes[1]) else _LANES for each in gemms)
    return math.gcd(gemm.depth.size.offset, steps)


def _multiply(strips: list["_Strip"], first: Expr, stride: int, turns: int) -> None:
    """Each run is loaded while the one before it is multiplied. Only the last may lie past the depth."""
    k, depth = strips[0].k, strips[0].gemm.depth.size

    def load(turn: Expr) -> list[Value]:
        return [each for strip in strips for each in strip.load(confine(first + turn * stride, depth)[0])]

    def accumulate(loaded: Iterator[Value], exists: Value | None) -> None:
        for strip in strips:
            strip.accumulate(loaded, exists)

    loaded = load(ZERO)
    if turns > 1:
        held = [(Variable(_as_words(each)), each.type.element) for each in loaded]
        with k.loop(turns - 1, is_rolled=strips[0].has_nibbles and k.target.flavour == "shader") as turn:
            present = [own.get().reinterpret(element) for own, element in held]
            for (own, _), each in zip(held, load(turn + 1), strict=True):
                own.set(_as_words(each))
            accumulate(iter(present), None)
        loaded = [own.get().reinterpret(element) for own, element in held]
    accumulate(iter(loaded), k.below(first + (turns - 1) * stride, depth))


class _Strip:
    """A work-item's accumulators: a vector of columns for each row. Spare rows repeat the last real one."""

    def __init__(self, gemm: Gemm, batch: Expr, columns: Expr, run: int) -> None:
        self.gemm, self.k, self.batch, self.columns, self.run = gemm, gemm.evaluator.k, batch, columns, run
        words, self.lanes = gemm.words, min(run, _LANES)
        self.words = words if words and run % words.per_word == 0 else None
        self.has_nibbles = bool(self.words and self.words.bits == 4)
        """Then instructions set the pace as much as memory, and a rolled loop overlaps the two best."""
        self.steps = range(0, run, self.words.per_word if self.words else 1)
        self.rows = [confine(Expr.of(row), gemm.rows.size)[0] for row in range(gemm.most_rows)]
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
        depths = [first + at + self.k.lane(self.lanes) for at in range(0, self.run, self.lanes)]
        lefts = [gemm.load(0, self.batch, row, depth) for row in self.rows for depth in depths]
        # Conversions at the end of a turn make NVIDIA's driver issue a pair's loads at its start.
        is_widened = self.has_nibbles and len(gemm.dispatch.products) > 1
        return loaded + [each.to("f32") if is_widened else each for each in lefts]

    def accumulate(self, loaded: Iterator[Value], exists: Value | None) -> None:
        """It takes as much of `loaded` as `load` gave."""
        words = self.words
        stored = islice(loaded, len(self.steps))
        rights = [each for value in stored for each in (words.unpack(value) if words else [value.to("f32")])]
        scale = next(loaded).to("f32") if isinstance(words, Codes) else None
        offset = next(loaded) if isinstance(words, Codes) and words.coding.is_shifted else None
        for total in self.totals:
            vectors = [each.to("f32") for each in islice(loaded, self.run // self.lanes)]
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
