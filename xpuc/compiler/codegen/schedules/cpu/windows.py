"""Depthwise convolutions and pooling on a CPU: lanes along the channels, and a strip of pixels in registers.

Neighbouring pixels share their loads and the weights', and only the strip's ends can meet the padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xpuc.compiler.codegen.evaluator import Body, Evaluator
from xpuc.compiler.codegen.math.arithmetic import OPERATIONS
from xpuc.compiler.codegen.schedules.common.rows import BLOCK_STEPS, Walk
from xpuc.compiler.codegen.schedules.common.space import Place, Space, loops_at
from xpuc.compiler.codegen.schedules.common.windows import Axis, axes_of
from xpuc.compiler.codegen.schedules.cpu.vectors import LANES, VECTOR, chunk, share, vectors, widest_in
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import private_memory
from xpuc.compiler.codegen.spirv.types import F32, Type
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import Expr, ceil_div, delinearize, product
from xpuc.ir.generics import neutral_of

_MOST_UNROLLED = 56
"""Pixels times taps. It bounds the kernel's size."""
_ITEM_TERMS = 2**16


@dataclass(frozen=True)
class Windows:
    axis: Axis
    """The innermost, along which the strips lie."""
    channels: Space
    lines: Space
    """The other parallel loops."""
    taps: Space
    """The other reduced loops."""

    @staticmethod
    def of(dispatch: Dispatch, walk: Walk) -> "Windows | None":
        """If it folds small windows of floats, in an image whose channels lie side by side."""
        if len(dispatch.reductions) != 1 or not (axes := axes_of(dispatch)):
            return None
        fold, axis, depth = dispatch.reductions[0].fold, axes[-1], walk.steps.size.constant
        if fold is None or Type.of(fold.term.type) != F32 or not depth or depth > BLOCK_STEPS:
            return None
        channels, loads = Space(dispatch, walk.rows.dims[-1:]), dispatch.operand_loads(0)
        if not (loads and channels.is_contiguous(loads[0].offset)) or 4 * axis.taps > _MOST_UNROLLED:
            return None
        is_narrow = widest_in(channels.size) == 1 and channels.size.typical < LANES
        if is_narrow or any(each.pixel in channels.dims for each in axes):
            return None
        lines = Space(dispatch, tuple(dim for dim in walk.rows.dims[:-1] if dim != axis.pixel))
        return Windows(
            axis, channels, lines, Space(dispatch, tuple(n for n in walk.steps.dims if n != axis.tap))
        )


def emit_cpu_windows(kernel: Kernel, evaluator: Evaluator, windows: Windows) -> str:
    k, pixel = kernel.k, windows.axis.pixel
    width = evaluator.dispatch.extents[pixel]
    strip = _strip_for(width, windows.axis)
    terms = (windows.channels.size * windows.taps.size).typical * windows.axis.taps * strip
    strips = ceil_div(width, strip)
    run = share(max(strips.typical, 1), -(-max(strips.typical * terms, 1) // _ITEM_TERMS), 1)
    blocks = (windows.lines.size, ceil_div(strips, run))
    line, part = delinearize(kernel.grid(product(blocks))[0], blocks)
    place = {
        dim: k.bind(k.index(at), evaluator.dispatch.extents[dim] - 1)
        for dim, at in windows.lines.at(line).items()
    }
    accumulators = private_memory(k, VECTOR, strip * LANES)
    with k.loop(chunk(strips, part * run, run)) as number:
        number += part * run
        count = chunk(width, number * strip, strip)
        is_whole = None if count == strip else k.below(number, width // strip)
        for start, lanes in vectors(k, windows.channels.size, windows.channels.size):
            own, lane = place | windows.channels.at(start + k.lane(lanes)), k.lane(lanes)
            with k.when(is_whole):
                first = k.bind(k.index(number), width // strip - 1) * strip
                places = [own | {pixel: first + each} for each in range(strip)]
                for each, total in enumerate(_fold(evaluator, windows, places, lanes)):
                    accumulators.store(each * LANES + lane, total)
            if is_whole is not None:
                with k.when(~is_whole), k.loop(count) as at:
                    (total,) = _fold(evaluator, windows, [own | {pixel: number * strip + at}], lanes)
                    accumulators.store(at * LANES + lane, total)
            with k.loop(count) as at:
                _finish(evaluator, accumulators.load(at * LANES + lane), own | {pixel: number * strip + at})
    return f"windows, {strip} pixels in registers"


def _strip_for(width: Expr, axis: Axis) -> int:
    """What the strips leave goes pixel by pixel, at about three times the cost."""
    pixels = max(width.typical, 1)
    if width.constant is None:
        return min(4, pixels)
    longest = min(8, _MOST_UNROLLED // axis.taps, pixels)
    return min(range(longest, 0, -1), key=lambda strip: pixels // strip * (strip + 2) + pixels % strip * 3)


def _fold(evaluator: Evaluator, windows: Windows, places: Sequence[Place], lanes: int) -> list[Value]:
    k, (generic,) = evaluator.k, evaluator.dispatch.reductions
    assert generic.fold
    neutral = k.constant(neutral_of(generic.fold.combiner, F32.bits), F32.with_lanes(lanes))
    totals = [Variable(neutral) for _ in places]
    with k.loop(windows.taps.size) as step:
        for place, total in zip(places, totals, strict=True):
            value = total.get()
            for tap in range(windows.axis.taps):
                loops = loops_at(
                    evaluator.dispatch, place, windows.taps.at(step), {windows.axis.tap: Expr.of(tap)}
                )
                if generic.is_product:
                    left, right = (evaluator.operand(generic, side, loops).to("f32") for side in range(2))
                    value = left.fma(right, value)
                else:
                    value = OPERATIONS[generic.fold.combiner](
                        value, Body(evaluator, generic, loops).value(generic.fold.term)
                    )
            total.set(value)
    return [total.get() for total in totals]


def _finish(evaluator: Evaluator, total: Value, place: Place) -> None:
    (generic,), loops = evaluator.dispatch.reductions, loops_at(evaluator.dispatch, place)
    assert generic.fold
    start = evaluator.operand(generic, generic.inputs, loops)
    evaluator.totals[generic.op.result] = OPERATIONS[generic.fold.combiner](start, total)
    evaluator.store(evaluator.dispatch.results, loops)
