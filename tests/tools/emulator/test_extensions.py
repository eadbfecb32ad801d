"""Intel's OpenCL extensions, built from OpenCL C and held to NumPy and to the extensions' own rules."""

import functools
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.emulator import EMULATED
from xpuc.compiler.native.zebin import read_kernels
from xpuc.support.errors import XpucError
from xpuc.tools.emulator import executor
from xpuc.tools.emulator.driver import describe_fault
from xpuc.tools.emulator.executor import Memory
from xpuc.tools.emulator.loader import LoadedKernel

LANES = {"dg2": 8, "bmg": 16}
ROWS = (1, 2, 4, 8)
PRODUCTS = [(left, right) for left in ("i8", "u8") for right in ("i8", "i4", "u4")]
PRODUCTS += [("f16", "f16"), ("bf16", "bf16")]
# Each with its element's bytes, rows, columns and blocks.
READS = {
    "16b_32r16x2c": (2, 32, 16, 2),
    "16b_8r16x1c": (2, 8, 16, 1),
    "16b_2r16x2c": (2, 2, 16, 2),
    "16b_1r16x2c": (2, 1, 16, 2),
    "8b_8r32x1c": (1, 8, 32, 1),
    "8b_8r32x2c": (1, 8, 32, 2),
    "32b_16r16x1c": (4, 16, 16, 1),
    "32b_8r8x2c": (4, 8, 8, 2),
    "transform_16b_16r16x1c": (2, 16, 16, 1),
    "transform_16b_32r16x2c": (2, 32, 16, 2),
    "transform_8b_32r16x2c": (1, 32, 16, 2),
    "transpose_32b_16r8x1c": (4, 16, 8, 1),
}
WRITES = {"16b_8r16x1c": (2, 8), "32b_4r16x1c": (4, 4), "8b_2r16x1c": (1, 2)}
SURFACE = "(global char *)a + p[0], p[1], p[2], p[3], (int2)(p[4], p[5])"

PRELUDE = """
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define KERNEL __attribute__((intel_reqd_sub_group_size(LANES))) kernel void
#define LANE get_sub_group_local_id()
#define THREAD get_sub_group_id()
#define I get_local_id(0)
"""
COMMON = """
KERNEL exchange(global uint *a, global int *p) {
    local uint shared[1024] __attribute__((aligned(16)));
    uint8 own = intel_sub_group_block_read8(a + THREAD * LANES * 8);
    intel_sub_group_block_write8(shared + p[0] + THREAD * LANES * 8, own);
    if (p[2]) barrier(CLK_LOCAL_MEM_FENCE);
    uint8 other = intel_sub_group_block_read8(shared + p[1] + (THREAD ^ 1) * LANES * 8);
    intel_sub_group_block_write8(a + p[3] + THREAD * LANES * 8, other);
}

KERNEL across(global uint *a, global uint *out) {
    uint v = a[I];
    prefetch(a + 99999 + I, 1);
    out[I] = intel_sub_group_shuffle(v, v % LANES);
    out[I + LANES] = intel_sub_group_shuffle_xor(v, 5);
    out[I + LANES * 2] = intel_sub_group_shuffle_down(v, ~v, a[0] % LANES);
    out[I + LANES * 3] = sub_group_broadcast(v, a[1] % LANES);
    out[I + LANES * 4] = sub_group_reduce_max(v);
    out[I + LANES * 5] = sub_group_scan_inclusive_add(v);
    out[I + LANES * 6] = dot_4x8packed_su_int(v, a[2]);
    out[I + LANES * 7] = as_uint(fma(as_half2(v & 0x000F000F | 0x64006400), (half2)0.5h, (half2)-516.h));
}

__attribute__((annotate("num-thread-per-eu 4"))) KERNEL crowded(global uint *a) {
    uint kept[200];
    #pragma unroll
    for (int i = 0; i < 200; i++) kept[i] = a[I + i * LANES];
    barrier(CLK_GLOBAL_MEM_FENCE);
    #pragma unroll
    for (int i = 0; i < 200; i++) a[I + i * LANES] = kept[199 - i];
}
"""
DIVERGENT = """KERNEL divergent(global float8 *c, global int *p) {
    for (int i = 0; i < p[THREAD]; i++)
        c[I] = intel_sub_group_f16_f16_split_matrix_mad_k16((int4)i, (int8)i, c[I]);
}"""


def vector(scalar, length):
    return f"{scalar}{length}".removesuffix("1")


def product_kernel(family, left, right, rows, split=""):
    is_float = "f" in left
    sign = {kind: "u" * kind.startswith("u") for kind in (left, right)}
    a = vector(sign[left] + ("int" if family == "dg2" else "short"), rows // 2 if split else rows)
    b = vector(sign[right] + "int", 4 if right.endswith("4") else 8)
    c = vector("float" if is_float else "int", rows)
    mad = f"intel_sub_group_{left}_{right}_{split}matrix_mad_k{16 if is_float else 32}"
    return f"""KERNEL {split}{left}_{right}_{rows}(global {a} *a, global {b} *b, global {c} *c) {{
        c[I] = {mad}(a[I], b[I], {mad}(a[I], b[I], c[I]));
    }}"""


def register_type(name):
    return "uint" if "32b" in name or "transform" in name else "ushort"


def block_kernels():
    for name, (size, rows, columns, blocks) in READS.items():
        count = size * rows * columns * blocks // (64 if register_type(name) == "uint" else 32)
        yield f"""KERNEL read_{name}(global char *a, global {register_type(name)} *out, global int *p) {{
            {register_type(name)} values[{count}];
            intel_sub_group_2d_block_read_{name}({SURFACE}, values);
            for (int i = 0; i < {count}; i++) out[i * 16 + LANE] = values[i];
        }}"""
    for name, (size, rows) in WRITES.items():
        scalar = {1: "uchar", 2: "ushort", 4: "uint"}[size]
        yield f"""KERNEL write_{name}(global char *a, global {scalar} *in, global int *p) {{
            {scalar} values[{rows}];
            for (int i = 0; i < {rows}; i++) values[i] = in[i * 16 + LANE];
            intel_sub_group_2d_block_write_{name}({SURFACE}, values);
        }}"""
    yield f"""KERNEL fetch(global char *a, global int *unused, global int *p) {{
        intel_sub_group_2d_block_prefetch_16b_8r16x2c({SURFACE});
    }}"""


@functools.cache
def kernels(family):
    sources = [COMMON, *(product_kernel(family, *pair, rows) for pair in PRODUCTS for rows in ROWS)]
    if family == "dg2":
        sources += [
            product_kernel(family, t, t, rows, "split_") for t in ("f16", "bf16") for rows in ROWS[1:]
        ]
    else:
        sources += block_kernels()
    # One dpas under a branch would unfuse the threads of all the kernels in its binary.
    return build(family, sources) | (build(family, [DIVERGENT]) if family == "dg2" else {})


def build(family, sources):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cl").write_text("\n".join([PRELUDE, *sources]))
        options = f"-cl-std=CL3.0 -DLANES={LANES[family]}"
        command = ["ocloc", "-file", "k.cl", "-device", family, "-options", options, "-output", "k"]
        done = subprocess.run([*command, "-output_no_suffix"], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return read_kernels(Path(folder, "k.bin").read_bytes())


def run(family, name, *arrays, threads=1, lanes=None):
    """Changes the arrays as the kernel does. Gives what went wrong in words, or None."""
    kernel = LoadedKernel(kernels(family)[name], lanes or threads * LANES[family], EMULATED[family])
    buffers = [replace(Memory.holding(array.tobytes()), writable=array.nbytes) for array in arrays]
    report = executor.run(kernel.launch(buffers, (), (1, 1, 1)))
    for array, buffer in zip(arrays, buffers, strict=True):
        array[...] = buffer.data.view(array.dtype).reshape(array.shape)
    problem = report.fault or report.stray_load
    return problem and describe_fault(problem, name, kernel.code, None)


def random_words(*shape):
    return np.random.default_rng(0).integers(0, 2**32, shape, np.uint32)


def integers(*values):
    return np.array(values, np.int32)


def factor(kind, shape, random):
    """Integers, which floats hold exactly too, and their bytes packed along the last axis."""
    bits = 8 if "f" in kind else int(kind[1:])
    values = random.integers(0, 2**bits, shape) - (0 if kind[0] == "u" else 2 ** (bits - 1))
    if kind == "f16":
        packed = values.astype(np.float16)
    elif kind == "bf16":
        packed = (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    else:
        packed = (values if bits == 8 else values[..., ::2] & 15 | values[..., 1::2] << 4).astype(np.uint8)
    return values, packed.view(np.uint8)


def multiply(family, left, right, rows, split="", threads=4):
    """If `split`, two threads share each left operand. Gives the problem, the result and NumPy's."""
    random, lanes, depth = np.random.default_rng(rows), LANES[family], 16 if "f" in left else 32
    a, a_bytes = factor(left, (2 if split else 4, rows, depth), random)
    b, b_bytes = factor(right, (4, lanes, depth), random)
    c = random.integers(-99, 99, (4, lanes, rows)).astype(np.float32 if "f" in left else np.int32)
    wanted = c + 2 * b @ a.repeat(4 // len(a), 0).transpose(0, 2, 1)
    by_lane = a_bytes.reshape(4, -1, lanes, 32 // lanes).transpose(0, 2, 1, 3).copy()
    name = f"{split}{left}_{right}_{rows}"
    return run(family, name, by_lane, b_bytes, c, threads=threads), c, wanted


@pytest.mark.parametrize("family", LANES)
@pytest.mark.parametrize(("left", "right"), PRODUCTS)
def test_dpas_of_every_type_and_height(family, left, right):
    for rows in ROWS:
        problem, found, wanted = multiply(family, left, right, rows)
        assert problem is None
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("kind", ["f16", "bf16"])
@pytest.mark.parametrize("rows", ROWS[1:])
def test_dpasw_takes_half_its_rows_from_each_thread(kind, rows):
    problem, found, wanted = multiply("dg2", kind, kind, rows, "split_")
    assert problem is None
    np.testing.assert_array_equal(found, wanted)


def test_dpasw_needs_both_threads():
    unpaired = "other thread of its pair does not reach"
    assert unpaired in multiply("dg2", "f16", "f16", 8, "split_", threads=3)[0]
    with pytest.raises(XpucError, match="needs fused threads"):
        run("dg2", "divergent")
    del kernels("dg2")["divergent"].description["execution_env"]["require_disable_eufusion"]
    for rounds in (1, 2), (2, 1):
        assert unpaired in run("dg2", "divergent", random_words(16, 8), integers(*rounds), threads=2)


@pytest.mark.parametrize("name", READS)
def test_a_2d_read_gives_zeros_outside_its_surface(name):
    size, rows, columns, blocks = READS[name]
    memory = random_words(40, 32).view(f"u{size}")
    padded = np.pad(memory[:37, : 100 // size], 128)
    for x, y in (4, 1), (-4, -1), (100 // size - 4, 36), (-64, 0), (0, 40):
        block = padded[128 + y :, 128 + x :][:rows, : blocks * columns].reshape(rows, blocks, columns)
        wanted = block.transpose(1, 2, 0) if "transpose" in name else block.transpose(1, 0, 2)
        if "transform" in name:
            wanted = wanted.reshape(blocks, -1, 4 // size, columns).transpose(0, 1, 3, 2)
        found = np.ones(wanted.shape, wanted.dtype)
        assert run("bmg", f"read_{name}", memory, found, integers(0, 100, 37, 128, x, y)) is None
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize(("x", "y"), [(4, 1), (-4, -1), (12, 9)])
def test_a_2d_write_keeps_to_its_surface(name, x, y):
    size, rows = WRITES[name]
    values, memory = random_words(rows, 4 * size).view(f"u{size}"), np.zeros((12, 80 // size), f"u{size}")
    padded, wanted = np.pad(memory, 32), memory.copy()
    padded[32 + y :, 32 + x :][:rows, :16] = values
    wanted[:10, : 68 // size] = padded[32:, 32:][:10, : 68 // size]
    assert run("bmg", f"write_{name}", memory, values, integers(0, 68, 10, 80, x, y)) is None
    np.testing.assert_array_equal(memory, wanted)


@pytest.mark.parametrize("name", ["read_16b_8r16x1c", "write_16b_8r16x1c", "fetch"])
def test_each_rule_of_2d_blocks_is_enforced(name):
    def problem(base=0, width=64, height=8, pitch=64, x=0, lanes=16):
        arrays = random_words(512), random_words(64), integers(base, width, height, pitch, x, 0)
        return run("bmg", name, *arrays, lanes=lanes)

    assert problem() is None
    assert "32 bytes past a multiple of 64" in problem(base=32)
    assert "60 bytes wide" in problem(width=60)
    assert "66 bytes wide" in problem(width=66, pitch=80)
    assert "0 rows" in problem(height=0)
    assert "pitch of 72" in problem(pitch=72)
    assert "pitch of 64" in problem(width=80)
    assert "column 1," in problem(x=1)
    assert "whole sub-group" in problem(lanes=12)
    assert (problem(base=2048) is None) == (name == "fetch")


@pytest.mark.parametrize("family", LANES)
def test_blocks_in_local_memory(family):
    def exchange(write=0, read=0, barrier=1, result=0):
        values = random_words(3, 8 * LANES[family])
        return run(family, "exchange", values, integers(write, read, barrier, result), threads=2), values

    problem, values = exchange(write=4, read=4)
    assert problem is None
    np.testing.assert_array_equal(values, random_words(*values.shape)[[1, 0, 2]])
    assert exchange(barrier=0)[0] is not None
    for misaligned in exchange(write=2), exchange(read=2), exchange(result=2):
        assert "must start at a multiple of 16" in misaligned[0]


@pytest.mark.parametrize("family", LANES)
def test_shuffles_reductions_and_packed_arithmetic(family):
    lanes = LANES[family]
    v, lane, found = random_words(lanes), np.arange(lanes), np.zeros((8, lanes), np.uint32)
    assert run(family, "across", v, found) is None
    wanted = [
        v[v % lanes],
        v[lane ^ 5],
        np.concatenate([v, ~v])[lane + v[0] % lanes],
        v[v[1] % lanes],
        v.max(),
        v.cumsum(dtype=np.uint32),
        (v.view(np.int8).reshape(-1, 4) @ v[2:3].view(np.uint8).astype(np.int32)).view(np.uint32),
        ((v.view(np.uint16) & 15) / 2 - 4).astype(np.float16).view(np.uint32),
    ]
    np.testing.assert_array_equal(found, np.broadcast_arrays(*wanted))


@pytest.mark.parametrize("family", LANES)
def test_a_thread_may_have_256_registers(family):
    values = random_words(200, LANES[family])
    assert kernels(family)["crowded"].setting("grf_count") == 256
    assert run(family, "crowded", values) is None
    np.testing.assert_array_equal(values, random_words(*values.shape)[::-1])
