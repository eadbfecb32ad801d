"""A kernel of nothing but multiply-adds.

Work-item `i` starts chain `n` of each lane `l` at `i + n * lanes + l`, repeats `x = x * FACTOR + 1`, and
stores the sum of them all. Its arguments are the buffer of sums and the number of rounds, at least one.
"""

from dataclasses import dataclass
from functools import reduce

from xpuc.format.spirv import Op
from xpuc.runtime.drivers.protocol import DeviceInfo, KernelSource
from xpuc.tools.measure.assembler import Assembler

FACTOR = 0.75
STEPS = 8
"""Of each chain in a round, so that the loop's own instructions hardly count."""

_GPU_SHAPE = (128, 4, 3)
"""The work-group's size, the lanes of a vector, and the chains."""
_CPU_CHAINS = 12
"""Enough to keep two pipelines full, and few enough for sixteen registers."""


@dataclass(frozen=True)
class PeakKernel:
    source: KernelSource
    flops: int
    """Of one work-item in one round."""


def peak_kernel(info: DeviceInfo) -> PeakKernel:
    is_processor = info.flavour == "kernel" and info.kind == "cpu" and info.vector_lanes in (4, 8, 16)
    group_size, lanes, chains = (1, info.vector_lanes, _CPU_CHAINS) if is_processor else _GPU_SHAPE
    k = Assembler(info.flavour, lanes)
    sums, rounds = k.begin(k.float32, buffers=1, scalars=1)
    item = k.item()
    first = k.value(Op.CompositeConstruct, k.vector, *[k.value(Op.ConvertUToF, k.float32, item)] * lanes)
    offsets = [k.floats(range(n * lanes, (n + 1) * lanes)) for n in range(chains)]
    ends = _repeat(k, [k.value(Op.FAdd, k.vector, first, each) for each in offsets], rounds, lanes)
    joined = reduce(lambda a, b: k.value(Op.FAdd, k.vector, a, b), ends)
    parts = [k.value(Op.CompositeExtract, k.float32, joined, lane) for lane in range(lanes)]
    k.store(k.advance(sums, item), reduce(lambda a, b: k.value(Op.FAdd, k.float32, a, b), parts))
    return PeakKernel(k.finish("peak", group_size), 2 * STEPS * lanes * chains)


def _repeat(k: Assembler, starts: list[int], rounds: int, lanes: int) -> list[int]:
    """A loop of one block. Its phis name values that come later, so they get their operands last."""
    loop, after = k.new_id(), k.new_id()
    factor, term = k.floats([FACTOR] * lanes), k.floats([1] * lanes)
    k.do(Op.Branch, loop)
    k.do(Op.Label, loop)
    done = k.value(Op.Phi, k.int32, k.integer(0), k.entry_block)
    values = [k.value(Op.Phi, k.vector, start, k.entry_block) for start in starts]
    phis = k.code[-1 - len(starts) :]
    for _ in range(STEPS):
        values = [k.fma(x, factor, term) for x in values]
    done = k.value(Op.IAdd, k.int32, done, k.integer(1))
    for phi, value in zip(phis, [done, *values], strict=True):
        phi.operands.extend((value, loop))
    again = k.value(Op.ULessThan, k.type(Op.TypeBool), done, rounds)
    k.do(Op.LoopMerge, after, loop, 0)
    k.do(Op.BranchConditional, again, loop, after)
    k.do(Op.Label, after)
    return values
