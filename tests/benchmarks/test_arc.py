from dataclasses import replace

import pytest

from benchmarks.arc import counts, openvino_graphs, times
from benchmarks.arc.jobs import all_jobs
from benchmarks.arc.loops import Loop, peer_loop
from tests.helpers.emulator import EMULATED, assemble, require_emulator
from xpuc.compiler.native.zebin import NativeKernel

JOBS = {job.name: job for job in all_jobs(128)}
GEMM, DECODING = JOBS["fp16 GEMM"], JOBS["w4a8 decoding"]


def rows_of(text):
    lines = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]
    return [dict(zip(lines[0], line, strict=True)) for line in lines[1:]]


def test_the_scarcest_resource_sets_the_bound():
    loop = Loop(instructions=4, dpas=1, dpas_rows=8, cached_bytes=64, local_bytes=0, weights=0, spill_bytes=0)
    assert loop.bound(GEMM, "dg2") == 1
    assert replace(loop, cached_bytes=512).bound(GEMM, "dg2") == 0.25
    assert replace(loop, cached_bytes=512).bound(GEMM, "bmg") == 0.5
    assert replace(loop, local_bytes=392).bound(GEMM, "dg2") == 0.5
    assert replace(loop, instructions=64).bound(GEMM, "dg2") == 0.25
    assert replace(loop, weights=1024, instructions=975).bound(DECODING, "bmg") == pytest.approx(0.5, 1e-3)


def test_a_peers_inner_loop_is_counted_without_its_prefetches():
    require_emulator()
    dpas = "dpas.8x1 (16|M0) r2:d r2:d r10:s4 r43.0:b"
    lines = [
        *("OUTER:", dpas, dpas, "INNER:"),
        "(W) load_block2d.ugm.d32.a64 (1|M0) r10:31 [r1:1]",
        "(W) load_block2d.ugm.d32.a64 (1|M0) null:0 [r1:1]",
        "(W) load.slm.d32x8t.a32 (1|M0) r43:1 [r3:1]",
        *(dpas, "(W&f0.0) jmpi INNER", "(W&f0.1) jmpi OUTER"),
    ]
    kernel = NativeKernel(assemble(lines, "bmg"), {"execution_env": {}}, b"")
    assert peer_loop(DECODING, kernel, EMULATED["bmg"]) == Loop(5, 1, 1, 2048, 32, 16 * 32, 0)


@pytest.mark.slow
def test_both_tables_do_without_openvino(monkeypatch, capsys):
    require_emulator()
    monkeypatch.setattr(openvino_graphs, "import_openvino", lambda: None)
    counts.run([GEMM])
    printed = capsys.readouterr().out
    [row] = rows_of(printed)
    assert openvino_graphs.MISSING in printed and len(row) == 5
    assert all(float(each) > 1 for each in row["Instructions"].split(" / "))
    times.run([GEMM], "cpu")
    [row] = rows_of(capsys.readouterr().out)
    assert float(row["Error"]) < 1e-3 and row["Rate"].endswith("TFLOP/s") and len(row) == 4


@pytest.mark.slow
def test_openvino_gives_the_same_results_and_shows_its_loops(capsys):
    require_emulator()
    if not openvino_graphs.import_openvino():
        pytest.skip(openvino_graphs.MISSING)
    times.run(list(JOBS.values()), "cpu")
    assert [float(row["OpenVINO's error"]) < 2e-2 for row in rows_of(capsys.readouterr().out)] == [
        True
    ] * len(JOBS)
    counts.run(all_jobs(1024)[:1])
    [row] = rows_of(capsys.readouterr().out)
    assert all(1 < float(each) < 20 for each in row["OpenVINO's instructions"].split(" / "))
