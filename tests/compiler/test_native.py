import os
import subprocess
import zipfile
from dataclasses import replace

import pytest
import torch

import xpuc
from tests.helpers.eager import assert_matches_eager, compile_checked
from tests.helpers.tools import require_program
from xpuc.compiler.native import builder as native
from xpuc.compiler.native import ocloc
from xpuc.compiler.native.zebin import NativeKernel, read_kernels

pytestmark = pytest.mark.usefixtures("empty_cache")


def model(a, b):
    return (a @ b).softmax(-1)


INPUTS = (torch.ones(64, 32), torch.ones(32, 128))


def compile_for(*targets, **options):
    return compile_checked(model, *INPUTS, targets=targets, **options)


@pytest.fixture
def wrap_ocloc(tmp_path, monkeypatch):
    """Puts a script in ocloc's place, which runs some shell code first. Returns the log of its commands."""
    real, script, log = require_program("ocloc"), tmp_path / "ocloc", tmp_path / "log"
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def wrap(code=""):
        script.write_text(f'#!/bin/sh\necho "$1" >>{log}\n{code}\nexec {real} "$@"\n')
        script.chmod(0o755)
        log.write_text("")
        return log

    return wrap


def test_the_artifact_carries_binaries_beside_the_spirv(tmp_path):
    require_program("ocloc")
    compile_for("intel-gpu", "dg2").save(tmp_path / "model.xpu")
    artifact = xpuc.Artifact.load(tmp_path / "model.xpu")
    portable, dg2 = artifact.manifest.variants
    assert not any(kernel.native for kernel in portable.kernels)
    assert (portable.notes, dg2.notes) == ((), ())
    assert artifact.manifest.tools["ocloc"][0].isdigit()
    members = zipfile.ZipFile(tmp_path / "model.xpu").namelist()
    for kernel in dg2.kernels:
        assert kernel.module.startswith("dg2/") and {kernel.module, kernel.native.member} <= set(members)
        assert (kernel.native.chip, kernel.native.local_memory) == ("acm-g10", kernel.local_memory)
        assert kernel.native.simd_width in (8, 16, 32)
        assert b"\x03\x02\x23\x07" not in artifact.modules[kernel.native.member]


def test_a_binary_that_is_missing_or_foreign_is_refused():
    require_program("ocloc")
    artifact = compile_for("dg2")
    member = artifact.manifest.variants[0].kernels[0].native.member
    others = {name: data for name, data in artifact.modules.items() if name != member}
    for modules in (others, others | {member: b"text"}):
        with pytest.raises(xpuc.XpucError, match=f"{member} is not a binary"):
            replace(artifact, modules=modules)


def test_kernels_with_dpas_have_binaries_of_their_own():
    require_program("ocloc")
    [variant] = compile_for("dg2", precision="fp16").manifest.variants
    with_dpas, others = (
        {kernel.native.member for kernel in variant.kernels if ("matrix unit" in kernel.schedule) == wanted}
        for wanted in (True, False)
    )
    assert with_dpas and others and not with_dpas & others


def test_a_dpasw_between_unfused_threads_is_refused(monkeypatch):
    require_program("ocloc")
    monkeypatch.setattr(native, "_DPASW", native._DPAS)
    monkeypatch.setattr(NativeKernel, "is_unfused", True)
    with pytest.raises(xpuc.XpucError, match="needs them fused"):
        compile_for("dg2", precision="fp16")


def test_the_spirv_runs_where_the_binary_cannot():
    require_program("ocloc")
    assert_matches_eager(model, torch.randn(64, 32), torch.randn(32, 128), targets=["dg2"])


def test_the_bytes_depend_on_neither_the_cores_nor_the_cache(wrap_ocloc, tmp_path, monkeypatch):
    def saved():
        compile_for("dg2").save(tmp_path / "model.xpu")
        return (tmp_path / "model.xpu").read_bytes()

    monkeypatch.setattr(native, "_BATCH_BYTES", 1024)
    log = wrap_ocloc()
    cold = saved()
    assert log.read_text().split().count("compile") > 1
    log = wrap_ocloc()
    assert saved() == cold
    assert set(log.read_text().split()) == {"query"}
    monkeypatch.setenv("XPUC_CACHE_DIR", "off")
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    assert saved() == cold


def test_another_version_builds_anew(wrap_ocloc):
    wrap_ocloc()
    compile_for("dg2")
    log = wrap_ocloc('[ "$1" = query ] && echo 99.1 && exit')
    assert compile_for("dg2").manifest.tools["ocloc"] == "99.1"
    assert "compile" in log.read_text()


@pytest.mark.parametrize("version", ["22.43.24595", ""])
def test_an_old_ocloc_builds_no_xmx_code_for_arc_a(wrap_ocloc, empty_cache, version):
    log = wrap_ocloc(f'[ "$1" = query ] && echo {version} && exit')
    artifact = compile_for("dg2", precision="fp16")
    [variant] = artifact.manifest.variants
    assert variant.matrix and not any(kernel.native for kernel in variant.kernels)
    assert f"23.26 or later, and ocloc is {version or 'of an unknown version'}" in variant.notes[0]
    assert set(log.read_text().split()) == {"query"} and not empty_cache.exists()
    assert all(kernel.native for kernel in compile_for("dg2").manifest.variants[0].kernels)


def test_other_targets_do_not_start_ocloc(wrap_ocloc):
    log = wrap_ocloc()
    assert "ocloc" not in compile_for("intel-gpu", "cpu").manifest.tools
    assert log.read_text() == ""


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ('[ "$1" = compile ] && kill -KILL $$', "ocloc crashed with signal 9"),
        ('[ "$1" = link ] && echo "error: $PWD/0.spv" && exit 3', "status 3 (error: /0.spv)"),
        ('[ "$1" = compile ] && exit 0', "ocloc wrote no binary"),
        ('[ "$1" = compile ] && printf "\\177ELF" >native && exit 0', "ocloc wrote no binary"),
        ('[ "$1" = compile ] && set -- "$@" -device unheard-of', "does not know the family"),
    ],
    ids=["crash", "failure", "no output", "cut output", "unknown family"],
)
def test_a_failing_ocloc_costs_a_note(wrap_ocloc, empty_cache, code, problem):
    wrap_ocloc(code)
    [variant] = compile_for("dg2").manifest.variants
    [note] = variant.notes
    assert problem in note and note.endswith("builds its kernels at the first load")
    assert not any(kernel.native for kernel in variant.kernels)
    assert not empty_cache.exists()


def test_an_ocloc_that_hangs_or_cannot_start_costs_a_note(wrap_ocloc, tmp_path, monkeypatch):
    wrap_ocloc("exec sleep 1000")
    monkeypatch.setattr(ocloc, "_TIMEOUT_SECONDS", 0.01)
    assert "did not finish" in compile_for("dg2").manifest.variants[0].notes[0]
    (tmp_path / "ocloc").write_text("no program")
    assert "could not be run" in compile_for("dg2").manifest.variants[0].notes[0]


def test_a_missing_ocloc_costs_a_note(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    artifact = xpuc.compile(torch.nn.ReLU(), (torch.ones(4),), targets=["dg2"])
    assert "ocloc is not on PATH" in artifact.manifest.variants[0].notes[0]


def test_one_failing_batch_leaves_the_others(wrap_ocloc, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "_BATCH_BYTES", 1)
    wrap_ocloc(f'[ "$1" = compile ] && mkdir {tmp_path}/once && exit 1')
    [variant] = compile_for("dg2").manifest.variants
    assert sum(kernel.native is None for kernel in variant.kernels) == 1
    assert f"builds 1 of its {len(variant.kernels)} kernels" in variant.notes[0]


def test_an_interrupted_compile_ends_ocloc(wrap_ocloc, tmp_path):
    def interrupt(stage):
        if stage == "native binaries":
            processes.append(int(started.read_text()))
            raise KeyboardInterrupt

    processes, started = [], tmp_path / "started"
    os.mkfifo(started)
    wrap_ocloc(f"echo $$ >{started}; exec sleep 1000")
    with pytest.raises(KeyboardInterrupt):
        compile_for("dg2", progress=interrupt)
    with pytest.raises(ProcessLookupError):
        os.kill(processes[0], 0)


GREEDY = """
__attribute__((intel_reqd_sub_group_size(32))) kernel void greedy(global float16 *a, int n) {
    int id = get_global_id(0);
    float16 x = a[id], y = a[id + 1], z = a[id + 2];
    for (int i = 0; i < n; i++) {
        x = x * y + z;
        y = y * z + x;
        z = z * x + y;
    }
    a[id] = x + y + z;
}

kernel void modest(global float *a) {
    a[get_global_id(0)] += 1;
}
"""


def test_spills_are_seen(tmp_path):
    (tmp_path / "greedy.cl").write_text(GREEDY)
    options = ["-file", "greedy.cl", "-device", "acm-g10", "--format", "zebin"]
    result = subprocess.run([require_program("ocloc"), *options], cwd=tmp_path, capture_output=True)
    assert b"spilled" in result.stdout
    kernels = read_kernels(next(tmp_path.glob("*.bin")).read_bytes())
    assert (kernels["greedy"].simd_width, kernels["modest"].spill_bytes) == (32, 0)
    assert kernels["greedy"].spill_bytes > 0
