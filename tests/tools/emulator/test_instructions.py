"""Short kernels in assembly, for what compiled models seldom reach. Results follow Intel's vISA manual."""

from dataclasses import replace

import numpy as np
import pytest

from tests.helpers.emulator import EMULATED, assemble
from xpuc.compiler.native.zebin import NativeKernel
from xpuc.tools.emulator import executor
from xpuc.tools.emulator.driver import describe_fault
from xpuc.tools.emulator.executor import Memory
from xpuc.tools.emulator.loader import LoadedKernel

DESCRIPTION = {
    "execution_env": {"simd_size": 16, "inline_data_payload_size": 32, "slm_size": 64},
    "payload_arguments": [{"arg_type": "arg_bypointer", "offset": 0, "size": 8, "arg_index": 0}],
}
END = "(W) send.gtwy (1|M0) null r127 null:0 0x0 0x02000010 {EOT}"
STORE = "(W) store.ugm.d32x16t.a64 (1|M0) [r1:1] r10:1"
BARRIER = "(W) sync.bar 0x0"
NAN, INF = np.nan, np.inf


def run(body, values=(), dtype=np.int32, threads=1):
    """r9 starts with `values`, and r10 is stored over them. Gives those, and what went wrong in words."""
    lines = ["(W) load.ugm.d32x16t.a64 (1|M0) r9:1 [r1:1]", *body.split(";\n"), STORE, END]
    kernel = LoadedKernel(
        NativeKernel(assemble(lines, "bmg"), DESCRIPTION, b""), 16 * threads, EMULATED["bmg"]
    )
    buffer = replace(Memory.holding(np.array(values, dtype).tobytes().ljust(64, b"\0")), writable=64)
    report = executor.run(kernel.launch([buffer], (), (1, 1, 1)))
    problem = report.fault or report.stray_load
    return buffer.data[: 4 * len(values)], problem and describe_fault(problem, "k", kernel.code, None)


INTEGERS, FLOATS = [0, 1, -2, 0x50000], [-1.25, 2.5, NAN, 3e9]
CASES = [
    ("fbl (16|M0) r10.0<1>:ud r9.0<1;1,0>:ud", INTEGERS, [-1, 0, 1, 16]),
    ("(W) add (1|M0) null<1>:uw null<0;1,0>:uw 0:uw;\nmov (16|M0) r10.0<1>:d 3:w", INTEGERS, [3] * 4),
    ("lzd (16|M0) r10.0<1>:ud r9.0<1;1,0>:ud", INTEGERS, [32, 31, 0, 13]),
    ("cbit (16|M0) r10.0<1>:ud r9.0<1;1,0>:ud", INTEGERS, [0, 1, 31, 2]),
    *(
        (f"mov (16|M0) r11.0<1>:d 4:w;\nmov (16|M0) r12.0<1>:d 16:w;\n{body}", INTEGERS, wanted)
        for body, wanted in [
            ("bfe (16|M0) r10.0<1>:d r11.0<1;0>:d r12.0<1;0>:d r9.0<1>:d", [0, 0, -1, 5]),
            ("bfe (16|M0) r10.0<1>:ud r11.0<1;0>:ud r12.0<1;0>:ud r9.0<1>:ud", [0, 0, 15, 5]),
            (
                "bfi1 (16|M0) r13.0<1>:d r11.0<1;1,0>:d r12.0<1;1,0>:d;\n"
                "bfi2 (16|M0) r10.0<1>:d r13.0<1;0>:d r9.0<1;0>:d r11.0<1>:d",
                [4, 0x10004, 0xE0004, 4],
            ),
            ("csel (16|M0) (lt)f0.0 r10.0<1>:d r11.0<1;0>:d r12.0<1;0>:d r9.0<1>:d", [16, 16, 4, 16]),
            ("avg (16|M0) r10.0<1>:d r9.0<1;1,0>:d r11.0<1;1,0>:d", [2, 3, 1, 0x28002]),
        ]
    ),
    (
        "(W) mov (1|M0) r2.0<1>:q r1.0<0;1,0>:q;\n(W) mov (4|M0) r2.2<1>:d 63:w;\n"
        "(W) mov (1|M0) r2.3<1>:d 0:w;\n(W) mov (2|M0) r2.5<1>:d 3:w;\n(W) mov (1|M0) r2.7<1>:d 15:w;\n"
        "load_block2d.ugm.d32.a64 (1|M0) r10:1 [r2:1+(-2,-3)]",
        INTEGERS,
        [1, -2, 0x50000, 0],
    ),
    ("rol (16|M0) r10.0<1>:ud r9.0<1;1,0>:ud 16:ud", INTEGERS, [0, 0x10000, -0x10001, 5]),
    ("ror (16|M0) r10.0<1>:ud r9.0<1;1,0>:ud 1:ud", INTEGERS, [0, -(2**31), 2**31 - 1, 0x28000]),
    ("and (16|M0) r10.0<1>:d ~r9.0<1;1,0>:d 3:w", INTEGERS, [3, 2, 1, 3]),
    ("mov (16|M0) (sat)r10.0<1>:ud r9.0<1;1,0>:d", INTEGERS, [0, 1, 0, 0x50000]),
    ("mov (16|M0) r10.0<1>:d r9.0<2;2,0>:d", INTEGERS, [0, 0, -2, -2]),
    ("(W) mov (1|M0) a0.1<1>:uw 0x240:uw;\nmov (16|M0) r10.0<1>:d r[a0.1,8]<0;1,0>:d", INTEGERS, [-2] * 4),
    (
        "mov (16|M0) a0.0<1>:uw r9.0<2;1,0>:uw;\nmov (16|M0) r10.0<1>:d r[a0.0]<1,0>:d",
        [580, 576] * 8,
        [576, 580] * 8,
    ),
    (
        "(W) mov (1|M0) a0.0<1>:uw 0x284:uw;\nmov (16|M0) r10.0<1>:d 0:w;\n(W) mov (1|M0) r[a0.0]<1>:d 5:w",
        INTEGERS,
        [0, 5, 0, 0],
    ),
    ("mov (16|M0) r10.0<1>:f r9.0<1;1,0>:f", [0x7F800001], [0x7F800001]),
    ("mov (16|M0) r10.0<1>:d 0:w;\n(W) mov (4|M0) r10.0<1>:f 0x7FC80030:vf", FLOATS, [1.0, 0.0, -3.0, 31.0]),
    ("mov (16|M0) r10.0<1>:d r9.0<1;1,0>:f", FLOATS, [-1, 2, 0, 2**31 - 1]),
    ("mov (16|M0) (sat)r10.0<1>:f r9.0<1;1,0>:f", FLOATS, [0.0, 1.0, 0.0, 1.0]),
    ("frc (16|M0) r10.0<1>:f r9.0<1;1,0>:f", FLOATS, [0.75, 0.5, NAN, 0.0]),
    ("rnde (16|M0) r10.0<1>:f r9.0<1;1,0>:f", [-0.5, 2.5, 3.5, INF], [-0.0, 2.0, 4.0, INF]),
    ("math.sqt (16|M0) r10.0<1>:f r9.0<1;1,0>:f", [2.25, -1.0], [1.5, NAN]),
    ("sel (16|M0) (ge)f0.0 r10.0<1>:f r9.0<1;1,0>:f 1.0:f", FLOATS, [1.0, 2.5, 1.0, 3e9]),
    ("mov (16|M0) r10.0<1>:f r9.0<1;1,0>:d", [2**24 + 3], [2.0**24 + 4]),
    (
        "(W) or (1|M0) cr0.0<1>:ud cr0.0<0;1,0>:ud 0x30:uw;\nmov (16|M0) r10.0<1>:f r9.0<1;1,0>:d",
        [2**24 + 3],
        [2.0**24 + 2],
    ),
    *(
        (
            "cmp (16|M0) (lt)f0.0 null<1>:d r9.0<1;1,0>:d 0:w;\nmov (16|M0) r10.0<1>:d 0:w;\n"
            f"(f0.0.{group}) mov (16|M0) r10.0<1>:d 7:w",
            INTEGERS,
            [result] * 4,
        )
        for group, result in [("any", 7), ("all", 0)]
    ),
]


def dtype_of(values):
    return np.float32 if isinstance(values[0], float) else np.int32


@pytest.mark.parametrize(("body", "given", "wanted"), CASES)
def test_an_instruction_gives(body, given, wanted):
    found, problem = run(body, given, dtype_of(given))
    assert problem is None
    np.testing.assert_array_equal(found.view(dtype_of(wanted)), np.array(wanted, dtype_of(wanted)))


@pytest.mark.parametrize(
    ("body", "depends"),
    [
        ("add (16|M0) r10.0<1>:d r9.0<1;1,0>:d r50.0<1;1,0>:d", True),
        ("mul (16|M0) r10.0<1>:f r50.0<1;1,0>:f 0.0:f", True),
        ("cmp (16|M0) (eq)f0.0 r10.0<1>:d r50.0<0;1,0>:d r50.0<0;1,0>:d", False),
        ("and (16|M0) r10.0<1>:d r50.0<1;1,0>:d 0:w", False),
        ("mov (16|M0) r50.0<2>:w 1:w;\nand (16|M0) r10.0<1>:d r50.0<1;1,0>:d 0xFFFF:uw", False),
        ("mov (16|M0) r50.0<2>:w 1:w;\nshl (16|M0) r10.0<1>:d r50.0<1;1,0>:d 16:w", False),
        ("mov (16|M0) r50.0<2>:w 1:w;\nshl (16|M0) r10.0<1>:d r50.0<1;1,0>:d 15:w", True),
        ("(W) mov (1|M0) f0.0<1>:uw 0:uw;\n(f0.0) sel (16|M0) r10.0<1>:d r50.0<1;1,0>:d 1:w", False),
        ("(f0.0) sel (16|M0) r10.0<1>:d r9.0<1;1,0>:d 1:w", True),
        ("mov (16|M0) r10.0<1>:d 0:w;\n(~f0.0) mov (16|M0) r10.0<1>:d 1:w", True),
        *(
            (
                f"mov (16|M0) r10.0<1>:d 0:w;\n(f0.0) goto (16|M0) A A;\nmov (16|M0) {written}.0<1>:d 1:w;\n"
                "A:;\njoin (16|M0) B;\nB:;\nadd (16|M0) r10.0<1>:d r10.0<1;1,0>:d 1:w",
                written == "r10",
            )
            for written in ("r10", "r11")
        ),
    ],
)
def test_what_was_never_written_is_followed_bit_by_bit(body, depends):
    _, problem = run(body)
    assert "depends on unwritten memory" in problem if depends else problem is None


SETUP = "(W) mov (16|M0) r10.0<1>:d 0:w;\n(W) mov (1|M0) r11.0<1>:d r0.8<0;1,0>:ub"
WRITE, READ = "(W) store.slm.d32.a32 (1|M0) [r10:1] r11:1", "(W) load.slm.d32.a32 (1|M0) r12:1 [r10:1]"
FIRST, SECOND = (f"(W) cmp (1|M0) (eq)f0.0 null<1>:d r11.0<0;1,0>:d {n}:w;\n(W&f0.0)" for n in (0, 1))


@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        ([WRITE], "race: thread 0 used bytes 0 to 3 of local memory"),
        ([FIRST + WRITE[3:], READ], "race: thread 0"),
        ([READ, SECOND + WRITE[3:]], "race: other threads"),
        ([FIRST + WRITE[3:], BARRIER, READ], None),
        ([WRITE.replace("r11", "r10")], None),
        ([WRITE.replace("r11", "r10"), SECOND + WRITE[3:]], "race: thread 0"),
        ([WRITE.replace("r11", "r10"), BARRIER, FIRST + WRITE[3:], READ], None),
        (["(W&f1.0) bfrev (1|M0) r12.0<1>:ud r10.0<0;1,0>:ud"], "does not know, bfrev"),
        (["(W&f1.0) jmpi A", "A:"], "depends on unwritten memory"),
        ([FIRST + " jmpi A", BARRIER, "A:"], "waits at a barrier that other threads never reach"),
        ([WRITE.replace("r10:1", "r10:1+0x40")], "stores out of bounds, to bytes 64 to 67 of local memory"),
        ([STORE.replace("r1:1", "r1:1-0x40")], "stores out of bounds, to bytes -64 to -1 of a buffer"),
        (["(W) load.ugm.d32x32t.a64 (1|M0) r20:2 [r1:1]"], "loads out of bounds, from bytes 0 to 127"),
        (
            ["(W) add (1|M0) r2.0<1>:q r1.0<0;1,0>:q 2:w", "(W) load.ugm.d32x4t.a64 (1|M0) r20:1 [r2:1]"],
            "must start at a multiple of 4",
        ),
    ],
)
def test_two_threads_and_their_memory(steps, problem):
    _, found = run(";\n".join([SETUP, *steps]), threads=2)
    assert problem in found if problem else found is None
