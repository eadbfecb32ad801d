"""A disk that fills up, a process that is killed, and a cache that cannot be written."""

import contextlib
import os
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import xpuc
from tests.helpers.level_zero import ROOT
from tests.runtime.endurance.saves import contents
from xpuc.cli import main
from xpuc.support import files as drafts
from xpuc.support.files import replacing


def test_a_full_disk_or_a_kill_at_any_step_leaves_the_old_version_or_the_new(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.runtime.endurance.saves", tmp_path], cwd=ROOT, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


def test_a_save_removes_the_drafts_of_dead_processes_only(tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "_open_unnamed", lambda _: None)
    draft = f"xpuc-{'0' * 16}.tmp"
    for name in draft, f".{draft}", f"my-{draft}", "xpuc-notes.tmp":
        (tmp_path / name).touch()
    with replacing(tmp_path / "slow") as slow, replacing(tmp_path / "fast") as fast:
        slow.write(b"1")
        fast.write(b"2")
    assert contents(tmp_path) == {"slow": b"1", "fast": b"2", f"my-{draft}": b"", "xpuc-notes.tmp": b""}


def test_a_full_disk_keeps_an_earlier_trace(small, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    small.save(tmp_path / "model.xpu")
    (tmp_path / "trace.json").write_text("earlier")
    before = contents(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    result = CliRunner().invoke(main, "profile model.xpu --device cpu --calls 1 --trace trace.json")
    assert "cannot write trace.json: No space" in result.stderr and contents(tmp_path) == before


@contextlib.contextmanager
def read_only(folder):
    """Permissions do not bind root, so that becomes another user meanwhile."""
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        with pytest.raises(PermissionError):
            (folder / "probe").touch()
        yield
    finally:
        os.seteuid(user)
        for path in [folder, *folder.rglob("*")]:
            path.chmod(0o700)


@pytest.mark.parametrize("device", ["vulkan", "cpu"], indirect=True)
def test_a_damaged_cache_that_cannot_be_mended_costs_only_time(small, device, empty_cache):
    x = np.ones((3, 4), np.float32)
    with xpuc.load_compiled(small, device) as first:
        damaged = {entry: entry.read_bytes()[::-1] for entry in empty_cache.glob("*/*")}
        for entry, content in damaged.items():
            entry.write_bytes(content)
        with read_only(empty_cache), xpuc.load_compiled(small, first) as run:
            assert np.array_equal(run(-x), -x / 2)
    assert damaged and {path: path.read_bytes() for path in empty_cache.glob("*/*")} == damaged
