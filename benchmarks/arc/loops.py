"""What a kernel's loop issues and loads, and the share of peak that this allows."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

from benchmarks.arc.jobs import Job
from xpuc.compiler.native.zebin import NativeKernel
from xpuc.format.artifact import Artifact
from xpuc.format.sizes import evaluate
from xpuc.tools.emulator.decoder import Gpu, decode, disassemble
from xpuc.tools.emulator.executor import machine
from xpuc.tools.emulator.hot_loops import hot_loops

# What one Xe core does in a clock. The rates are an A770's, and are assumed for Arc B too.
_MATRIX_FLOPS = 2048
_L1_BYTES = 128
_LOCAL_BYTES = 196
_MEMORY_BYTES = 8.4
_INSTRUCTIONS = {"dg2": 16, "bmg": 8}
_DPAS_ROWS = {"dg2": 8, "bmg": 4}


@dataclass(frozen=True)
class Loop:
    instructions: float
    dpas: float
    dpas_rows: float
    cached_bytes: float
    """Loaded from global and from scratch memory."""
    local_bytes: float
    weights: float
    """How many it multiplies, in decoding."""
    spill_bytes: int
    flops: float = 0
    """Needed only without dpas."""

    def bound(self, job: Job, family: str) -> float:
        """On the share of the memory's bandwidth in decoding, and else of the matrix unit's peak."""
        matrix = self.dpas_rows / _DPAS_ROWS[family] or self.flops / _MATRIX_FLOPS
        useful = self.weights * job.bits / 8 / _MEMORY_BYTES if job.is_decoding else matrix
        others = (
            self.instructions / _INSTRUCTIONS[family],
            self.cached_bytes / _L1_BYTES,
            self.local_bytes / _LOCAL_BYTES,
        )
        return useful / max(useful, matrix, *others)


def xpuc_loop(job: Job, artifact: Artifact, family: str) -> Loop:
    """That of the launch with the most arithmetic, as the emulator runs it."""
    sizes = {symbol.name: job.shapes[0][-2] for symbol in artifact.manifest.signatures["main"].symbols}
    loop = max(hot_loops(artifact, family, sizes), key=lambda each: evaluate(each.launch.flops, sizes))
    return Loop(
        loop.instructions,
        loop.dpas,
        loop.dpas_rows,
        loop.global_bytes + loop.scratch_bytes,
        loop.local_bytes,
        weights=math.prod(job.weight_shape),
        spill_bytes=loop.spill_bytes,
        flops=job.flops,
    )


def peer_loop(job: Job, kernel: NativeKernel, gpu: Gpu) -> Loop | None:
    """From the text alone, with each instruction once, since only OpenVINO can launch its kernels.

    It is the first of the innermost loops with the most dpas, since those for ragged edges come later. In
    attention it is the outermost, which has the softmax too. None if no loop has a dpas.
    """
    lines = disassemble(kernel.code, gpu)
    code = decode(lines, gpu, defaultdict(int))
    dpas = set(code.by_kind.get("dpas", ()))
    spans = [span for span in _loops(lines) if dpas.intersection(span)]
    if job.operation != "attention":
        spans = [a for a in spans if not any(a != b and b[0] in a and b[-1] in a for b in spans)]
    if not spans:
        return None
    span = max(spans, key=lambda each: len(dpas.intersection(each)))

    loaded: dict[bool, int] = defaultdict(int)
    for number in span:
        record, text = code.records[number], code.texts[number]
        assert record.opcode != machine.UNKNOWN or not re.search("load|dpas", text), f"cannot count {text}"
        if record.opcode == machine.LOAD:
            message = record.message
            loaded[message.space == machine.LOCAL] += record.lanes * message.elements * message.element_bytes
        elif record.opcode == machine.LOAD_2D:
            # The field for the number of registers ends at 31, which stands for 32 too.
            registers = int(re.findall(r" r\d+:(\d+) ", text)[0])
            loaded[False] += (registers + (registers == 31)) * gpu.register_bytes

    products = [code.records[number] for number in dpas.intersection(span)]
    depths = [256 // max(each.left_bits, each.right_bits) for each in products]
    as_right = sum(each.lanes * depth for each, depth in zip(products, depths, strict=True))
    as_left = sum(each.rows * depth for each, depth in zip(products, depths, strict=True))
    return Loop(
        len(span),
        len(products),
        sum(each.rows for each in products),
        loaded[False],
        loaded[True],
        # The weights are the right operand, unless the loop loads too little for that.
        weights=as_right if as_right * job.bits / 8 <= loaded[False] else as_left,
        spill_bytes=kernel.spill_bytes,
    )


def _loops(lines: list[str]) -> list[range]:
    """The numbers of the instructions from each label to a branch back to it."""
    labels: dict[str, int] = {}
    loops, number = [], 0
    for line in lines:
        if line.endswith(":"):
            labels[line[:-1]] = number
            continue
        number += 1
        loops += [range(labels[name], number) for name in set(re.findall(r"\bL\d+", line)) if name in labels]
    return loops
