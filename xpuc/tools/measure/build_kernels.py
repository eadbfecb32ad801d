"""Generating the kernels in `kernels/`, which measure a device's ceilings, with the compiler's builder.

`python -m xpuc.tools.measure.build_kernels` writes them again, after a change to code generation.
"""

import operator
from functools import reduce
from pathlib import Path

from torch_mlir import ir

from xpuc.compiler.codegen.spirv.builder import Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.expr import variable
from xpuc.ir.ops import new_context
from xpuc.targets.profiles import TARGETS
from xpuc.tools.measure.ceilings import COPIES, CPU_PEAKS, GPU_PEAKS, PEAK_STEPS, CeilingKernel

FOLDER = Path(__file__).with_name("kernels")
PEAK_FACTOR = 0.75

_GROUPS, _ROUNDS = variable("groups", 1, 2**16), variable("rounds", 1, 2**16)


def build_kernels() -> dict[str, bytes]:
    """The SPIR-V modules, by file name."""
    builders = {"peak": _peak, "copy": _copy}
    shapes = [*GPU_PEAKS.values(), *CPU_PEAKS.values(), *COPIES.values()]
    with new_context(), ir.Location.unknown():
        return {shape.file_name: builders[shape.job](shape).finish().spirv for shape in shapes}


def _peak(shape: CeilingKernel) -> Kernel:
    """Nothing but FMAs. It takes a buffer with a float for each work-item, and the number of rounds.

    Work-item `i` starts its accumulators at `i`, `i + 1` and so on, repeats `x = x * PEAK_FACTOR + 1` on
    each, and stores their sum.
    """
    kernel = Kernel(TARGETS[shape.target], ["f32"], scalars=1)
    k, (sums,) = kernel.k, kernel.buffers
    group, place = kernel.grid(_GROUPS, shape.group_size)
    item = group * shape.group_size + place
    first, vector = k.index(item).to("f32").spread(shape.lanes), F32.with_lanes(shape.lanes)
    accumulators = [
        Variable(first + k.constant(tuple(range(start, start + shape.lanes)), vector))
        for start in range(0, shape.vectors * shape.lanes, shape.lanes)
    ]
    with k.loop(k.define(_ROUNDS, kernel.scalars[0])):
        values = [each.get() for each in accumulators]
        for _ in range(PEAK_STEPS):
            values = [value.fma(PEAK_FACTOR, 1.0) for value in values]
        for accumulator, value in zip(accumulators, values, strict=True):
            accumulator.set(value)
    sums.store(item, reduce(operator.add, (each.get() for each in accumulators)).fold(operator.add))
    return kernel


def _copy(shape: CeilingKernel) -> Kernel:
    """It takes a source, a destination, and the number of work-groups.

    Neighbouring work-items take neighbouring vectors, so one's own vectors lie a whole grid apart. It loads
    them all before it stores any, so that their latencies overlap.
    """
    kernel = Kernel(TARGETS[shape.target], ["f32", "f32"], scalars=1)
    k, (source, destination) = kernel.k, kernel.buffers
    groups = k.define(_GROUPS, kernel.scalars[0])
    group, place = kernel.grid(groups, shape.group_size)
    offsets = [
        ((group + turn * groups) * shape.group_size + place) * shape.lanes + k.lane(shape.lanes)
        for turn in range(shape.vectors)
    ]
    for offset, vector in [(offset, source.load(offset)) for offset in offsets]:
        destination.store(offset, vector)
    return kernel


if __name__ == "__main__":
    for name, spirv in build_kernels().items():
        (FOLDER / name).write_bytes(spirv)
