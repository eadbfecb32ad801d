"""GEMV with a quantized weight on the integer dpas, which takes the codes as they lie in memory.

Expanding a code costs three instructions, so it is the left operand that changes its form. Each group of it
becomes integers of 31 bits and a power of two, so an element is off by at most 2^-29 of its group's largest.
The integers' four bytes are the instruction's rows. Activations that are already int8 need only one.
"""

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.math import integers
from xpuc.compiler.codegen.schedules.common.gemm import Codes, Corner, Gemm
from xpuc.compiler.codegen.schedules.common.space import divides
from xpuc.compiler.codegen.schedules.gpu.epilogue import Epilogue
from xpuc.compiler.codegen.schedules.gpu.gemv import emit_gpu_gemv
from xpuc.compiler.codegen.schedules.intel.blocks import read_lanes
from xpuc.compiler.codegen.schedules.intel.xmx import XmxUnit
from xpuc.compiler.codegen.schedules.matrix.local_tiles import within
from xpuc.compiler.codegen.schedules.matrix.unit import Fragment
from xpuc.compiler.codegen.spirv.builder import Value, Variable, enum, vector
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.types import F32, I32
from xpuc.ir.expr import Expr, ceil_div
from xpuc.ir.layout import WORDS_PER_STEP
from xpuc.targets.matrices import LEFT

_DIGITS = 4
_RUN = 64
"""Steps of the depth in each turn: whole groups, and whole block reads, of either kind of code."""
_PANELS = (8, 4, 2)
"""Of a sub-group. With more, fewer sub-groups repeat the work on the left operand."""
_MOST_SUBGROUPS = 16
_FRACTION_BITS = 29
"""Of a group's largest element, so that adding `_BALANCE` cannot overflow."""
_BALANCE = 0x00808080
"""Added to an integer and then flipped, it makes the three low bytes signed digits."""


def emit_xmx_gemv(kernel: Kernel, evaluator: Evaluator, strip: int | None) -> str:
    k, gemm = kernel.k, Gemm(evaluator, strip=strip)
    codes = gemm.codes[1]
    if (
        not (codes and (instruction := k.target.instruction("i8", f"i{codes.bits}")))
        or codes.coding.float_type
    ):
        return emit_gpu_gemv(kernel, evaluator, strip)
    rows, count = gemm.strip, gemm.dispatch.shapes.for_one_text(gemm.batch.size * gemm.columns.size).typical
    most = min(count // (instruction.width * k.target.compute_units), 2 * _PANELS[0] // rows)
    width = next((each for each in _PANELS if each <= most), _PANELS[-1]) * instruction.width
    runs = ceil_div(gemm.depth.size, _RUN).offset
    parts = -(-runs // -(-runs // _MOST_SUBGROUPS))
    across, group_size = ceil_div(gemm.columns.size, width), parts * instruction.width

    group, item = kernel.grid(gemm.batch.size * across * gemm.strips, group_size)
    batch, first_row, place = gemm.enter_strip(group, across)
    corner = batch, first_row, place * width
    unit = XmxUnit(kernel, instruction, item, parts)
    own = _Strip(unit, codes, corner, width)
    # All sub-groups take as many turns: a dpas under a branch that parts two of them halves Arc A's threads.
    with k.loop(-(-runs // parts), is_tight=True) as turn:
        own.accumulate((turn * parts + unit.team) * _RUN, parts * _RUN)

    epilogue = Epilogue(gemm, rows, width, parts)
    for (row, column), total in own.totals.items():
        epilogue.memory.store(epilogue.offset(unit.team, Expr.of(row), column + unit.item), total.get())
    epilogue.write(corner, item, group_size)
    return f"GEMV {rows}x{width}, split-K {parts}, matrix unit"


class _Strip:
    """A sub-group's accumulators: for each row, a work-item has one column of each panel."""

    def __init__(self, unit: XmxUnit, codes: Codes, corner: Corner, width: int) -> None:
        self.unit, self.k, self.codes, self.gemm = unit, unit.k, codes, codes.gemm
        self.batch, self.first_row, first_column = corner
        self.columns = {
            at: within(first_column + at + unit.item, width, self.gemm.readable(1))[0]
            for at in range(0, width, unit.n)
        }
        self.span = max(codes.group, unit.depth)
        """The steps of the left operand that share a scale: a group, or an instruction if that is longer."""
        zero = self.k.constant(0, F32)
        self.totals = {(row, at): Variable(zero) for row in range(self.gemm.strip) for at in self.columns}

    def accumulate(self, first: Expr, stride: int) -> None:
        """One run. Those of all sub-groups together are `stride` steps."""
        k, unit, codes, depth = self.k, self.unit, self.codes, self.gemm.depth.size
        groups, per_step = range(0, _RUN, codes.group), unit.depth // codes.per_word
        lefts = {
            (row, at): self._left(row, first + at, stride)
            for row in range(self.gemm.strip)
            for at in range(0, _RUN, self.span)
        }
        pairs = [
            (row, at, *lefts[row, at - at % self.span]) for row in range(self.gemm.strip) for at in groups
        ]
        sums = {}
        for row, at, steps, scale in pairs if codes.coding.is_shifted else ():
            ones = k.constant((2**32 - 1) // (2**codes.bits - 1), I32.with_lanes(per_step))
            sums[row, at] = self._joined(self._multiply(steps, [ones] * (_RUN // unit.depth), at)) * scale
        block = WORDS_PER_STEP * codes.per_word
        starts = [
            within(first + at, stride, ceil_div(depth, block) * block)[0] for at in range(0, _RUN, block)
        ]
        every_group, _ = within(first + k.lane(len(groups)) * codes.group, stride, codes.padded_depth)
        for place, column in self.columns.items():
            blocks = [self._block(column, at) for at in starts]
            rights = [
                each.shuffle(range(at, at + per_step))
                for each in blocks
                for at in range(0, WORDS_PER_STEP, per_step)
            ]
            scales, offsets = (
                self._scales(column, every_group),
                codes.offsets(self.batch, column, every_group),
            )
            for row, at, steps, scale in pairs:
                result = self._multiply(steps, rights, at)
                total, both = self.totals[row, place], scales.lane(at // codes.group).to("f32") * scale
                total.set(self._joined(result).fma(both, total.get()))
                if offsets:
                    total.set(offsets.lane(at // codes.group).fma(sums[row, at], total.get()))

    def _multiply(self, steps: list[Value], rights: list[Value], at: int) -> Value:
        """The sums of the group at `at`. If it is part of an instruction, the other words become zeros."""
        k, unit, codes = self.k, self.unit, self.codes
        result: Fragment = (k.constant(0, I32.with_lanes(steps[0].type.lanes)),)
        for left, right in zip(steps, rights[at // unit.depth :], strict=False):
            if codes.group < unit.depth:
                starts = range(at - at % unit.depth, _RUN, codes.per_word)[: right.type.lanes]
                right &= k.constant(tuple(-(at <= each < at + codes.group) for each in starts), right.type)
            result = unit.multiply((left,), (right,), result)
        return result[0]

    def _scales(self, column: Expr, depth: Expr) -> Value:
        if self.codes.coding.has_planes or self.codes.coding.has_long_scales:
            return self.codes.scales(self.batch, column, depth)
        access = self.codes.scale_access(self.batch, column, depth)
        return read_lanes(
            self.gemm.evaluator.buffers[access.tensor], access.offset, self.unit.item, self.unit.n
        )

    def _block(self, column: Expr, first: Expr) -> Value:
        codes, unit = self.codes, self.unit
        depth = first + self.k.lane(WORDS_PER_STEP) * codes.per_word
        if codes.coding.has_planes:
            words = vector(
                [codes.words(self.batch, column, first + at * codes.per_word) for at in range(WORDS_PER_STEP)]
            )
        else:
            words = read_lanes(codes.memory, codes.offset(self.batch, column, depth), unit.item, unit.n)
        is_whole = divides(WORDS_PER_STEP * codes.per_word, self.gemm.depth.size)
        return words if is_whole else codes.without_padding(words, depth)

    def _left(self, row: int, first: Expr, stride: int) -> tuple[list[Value], Value]:
        """A group's fragments and its scale. Past the end of the depth it is zero."""
        k, gemm, unit, own = self.k, self.gemm, self.unit, self.gemm.codes[LEFT]
        along, lanes = within(self.first_row + row, gemm.strip, gemm.rows.size)[0], unit.depth // unit.n
        steps = [first + at + unit.item * lanes + k.lane(lanes) for at in range(0, self.span, unit.depth)]
        values = []
        for step, conditions in (within(each, stride, gemm.depth.size) for each in steps):
            value = (
                own.bytes(self.batch, along, step)
                if self._is_int8 and own
                else gemm.load(LEFT, self.batch, along, step)
            )
            values.append(exists.select(value, 0) if (exists := k.holds(conditions)) else value)
        if not (self._is_int8 and own):
            return self._digits([each.to("f32") for each in values])
        group, _ = within(first, stride, own.padded_depth)
        return [each.reinterpret(unit.piece(LEFT)) for each in values], own.scales(self.batch, along, group)

    @property
    def _is_int8(self) -> bool:
        return self.gemm.is_in_integers and self.codes.group == self.span

    def _digits(self, values: list[Value]) -> tuple[list[Value], Value]:
        """An infinity or a NaN in the group makes its scale a NaN."""
        k, exponents = self.k, [each.bitcast("i32") & 0x7F800000 for each in values]
        own = exponents[0] if len(exponents) == 1 else integers.maximum(*exponents)
        k.capabilities.add("Groups")
        scope, operation = enum("scope", "Subgroup"), enum("group_operation", "Reduce")
        top = k.value(
            "GroupSMax", I32, own.fold(integers.maximum), execution_scope=scope, group_operation=operation
        )
        top = integers.maximum(top, top.like(_FRACTION_BITS + 1 << 23))
        inverse, power = ((2 * 127 + _FRACTION_BITS << 23) - top).bitcast("f32"), top.bitcast("f32")
        fragments = []
        for value in values:
            balanced = ((value * inverse).to("i32") + _BALANCE) ^ _BALANCE
            digits = [balanced.lane(lane).reinterpret("i8") for lane in range(value.type.lanes)]
            rows = vector([each.lane(digit) for digit in range(_DIGITS) for each in digits])
            fragments.append(rows.reinterpret(self.unit.piece(LEFT)))
        return fragments, power.fma(2.0**-_FRACTION_BITS, power - power)

    def _joined(self, sums: Value) -> Value:
        """Two digits' sums together still fit in an int32."""
        if sums.type.lanes == 1:
            return sums.to("f32")
        low, high = ((sums.lane(at + 1) * 2**8 + sums.lane(at)).to("f32") for at in (0, 2))
        return high.fma(2.0**16, low)
