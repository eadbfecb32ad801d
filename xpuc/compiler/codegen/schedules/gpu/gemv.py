"""GEMV on a GPU: a few rows times packed weights, as in decoding. Memory sets the pace.

A work-group streams one panel. Its work-items lie four columns apart, and the rest share the depth.
"""

from functools import reduce
from operator import add

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.gemm import Codes, Gemm, add_run
from xpuc.compiler.codegen.schedules.common.space import divides, next_power_of_two
from xpuc.compiler.codegen.schedules.gpu.epilogue import Epilogue
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.expr import ZERO, Expr, ceil_div, minimum
from xpuc.ir.views import confine

_LANES = 4
_RUN = 4
"""Steps of the depth that a work-item takes together: one scale, and one vector of the left operand."""
_RUN_IN_WORDS = 8
_GROUP_SIZE = 256
"""The least, and what any GPU allows."""
_RESIDENT_WORK_ITEMS = 2048
"""Of a compute unit. It takes about so many to keep the memory busy."""
_PIECES = 8
"""The work-items' accumulators are added in two stages, and the first leaves this many."""
_MOST_UNROLLED = 4
"""Runs whose loads are on their way together, where there are too few work-items."""


def emit_gpu_gemv(kernel: Kernel, evaluator: Evaluator) -> str:
    k, gemm = kernel.k, Gemm(evaluator)
    rows, width, words = gemm.most_rows, gemm.panel, gemm.words
    run = _RUN_IN_WORDS if words and divides(_RUN_IN_WORDS, gemm.depth.size) else _RUN
    across, panels = width // _LANES, ceil_div(gemm.columns.size, width)
    runs = ceil_div(gemm.depth.size, run).offset
    wanted = k.target.compute_units * _RESIDENT_WORK_ITEMS // max((gemm.batch.size * panels).typical, 1)
    most_items = max(min(next_power_of_two(wanted), k.target.max_group_size), _GROUP_SIZE)
    turns = -(-runs // (most_items // across))
    parts = -(-runs // (turns * _PIECES)) * _PIECES

    group, item = kernel.grid(gemm.batch.size * panels, parts * across)
    batch, first_column = group // panels, group % panels * width
    gemm.enter(batch)
    part, column = item // across, item % across * _LANES
    strip = _Strip(gemm, batch, first_column + column, run, is_ragged=turns * parts * run != gemm.depth.size)
    unrolled = 1 if parts * across >= wanted else min(turns, _MOST_UNROLLED // rows)
    for first, count in k.strips(Expr.of(turns), -(-turns // -(-turns // unrolled))):
        strip.accumulate([((first + turn) * parts + part) * run for turn in range(count)])

    partial, epilogue = (
        LocalMemory(k, F32.with_lanes(_LANES), rows * parts * width),
        Epilogue(gemm, rows, width, _PIECES),
    )
    lanes = column + k.lane(_LANES)
    for row, total in enumerate(strip.totals):
        partial.store((row * parts + part) * width + lanes, total.get())
    k.barrier()
    with k.when(k.below(part, _PIECES)):
        for row in range(rows):
            others = range(row * parts, (row + 1) * parts, _PIECES)
            joined = reduce(add, (partial.load((other + part) * width + lanes) for other in others))
            epilogue.memory.store(epilogue.offset(part, Expr.of(row), lanes), joined)
    epilogue.write((batch, ZERO, first_column), item, parts * across)
    return f"GEMV {rows}x{width}, split-K {parts}"


class _Strip:
    """A work-item's accumulators: a vector of columns for each row. Spare rows repeat the last real one."""

    def __init__(self, gemm: Gemm, batch: Expr, column: Expr, run: int, *, is_ragged: bool) -> None:
        self.gemm, self.k, self.batch, self.run, self.is_ragged = (
            gemm,
            gemm.evaluator.k,
            batch,
            run,
            is_ragged,
        )
        self.columns = column + self.k.lane(_LANES)
        self.words = gemm.words if run == _RUN_IN_WORDS else None
        self.rows = [confine(Expr.of(row), gemm.rows.size)[0] for row in range(gemm.most_rows)]
        self.totals = [Variable(self.k.constant(0, F32.with_lanes(_LANES))) for _ in self.rows]

    def accumulate(self, firsts: list[Expr]) -> None:
        """Add the products of some runs. Past the end of the depth it rereads the last, and adds nothing."""
        size, k = self.gemm.depth.size, self.k
        if divides(self.run, size):
            runs = [confine(first, size) if self.is_ragged else (first, ()) for first in firsts]
            steps = self.run
        else:
            places = [first + step for first in firsts for step in range(self.run)]
            runs, steps = [(minimum(at, size - 1), (size - 1 - at,)) for at in places], 1
        loaded = [self._load(first, steps) for first, _ in runs]
        for (first, conditions), values in zip(runs, loaded, strict=True):
            self._add(first, steps, values, k.holds(conditions))

    def _load(self, first: Expr, steps: int) -> list[Value]:
        """Of the weight, as it is stored."""
        if self.words:
            depths = range(0, steps, self.words.per_word)
            return [self.words.words(self.batch, self.columns, first + at) for at in depths]
        return [self.gemm.load(1, self.batch, self.columns, first + step) for step in range(steps)]

    def _add(self, first: Expr, steps: int, loaded: list[Value], exists: Value | None) -> None:
        words, lanes = self.words, min(steps, _LANES)
        rights = [each for value in loaded for each in (words.unpack(value) if words else [value.to("f32")])]
        scale = words.scales(self.batch, self.columns, first) if isinstance(words, Codes) else None
        for row, total in zip(self.rows, self.totals, strict=True):
            lefts = [
                self.gemm.load(0, self.batch, row, first + at + self.k.lane(lanes))
                for at in range(0, steps, lanes)
            ]
            before = total.get()
            after = add_run(
                before, [each.to("f32").lane(n) for each in lefts for n in range(lanes)], rights, scale
            )
            total.set(exists.select(after, before) if exists else after)
