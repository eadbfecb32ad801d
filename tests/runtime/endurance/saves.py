"""`python -m tests.runtime.endurance.saves FOLDER` saves files on a full disk, and is killed saving them.

Limits and forks are for a process without drivers.
"""

import itertools
import os
import resource
import signal
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import xpuc
from tests.runtime.models import affine
from xpuc.format.arrays import write_arrays
from xpuc.format.artifact import gather_weights
from xpuc.pipelines.training.model import write_checkpoint
from xpuc.targets.tuning import write_tuning


def with_bias(value):
    artifact = affine()
    return replace(artifact, weights={**artifact.weights, "bias": np.full(4, value, "f4")})


WRITERS = {
    "model.xpu": lambda path, n: with_bias(n).save(path),
    "pair.xpu": lambda path, n: with_bias(n).save(path, external_weights=True),
    "checkpoint": lambda path, n: write_checkpoint(path, "SGD", {"w": np.full(3000, n)}),
    "tuning.json": lambda path, n: write_tuning(path, {"problem": {"cpu": str(n)}}),
    "result.npy": lambda path, n: write_arrays(path, {"y": np.full(3000, n)}),
    "results.npz": lambda path, n: write_arrays(path, {"y": np.full(3000, n)}),
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def read(path):
    if path.suffix == ".xpu":
        return gather_weights(xpuc.Artifact.load(path))["bias"].tobytes()
    return path.read_bytes()


def check_full_disk(path, write):
    """Past the limit a write fails in the kernel, after a short one, as on a full disk."""
    write(path, 1)
    before, limits = contents(path.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (0, len(before[path.name]) // 2, len(before[path.name]) - 9):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            write(path, 2)
            message = ""
        except xpuc.XpucError as error:
            message = error.message
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert "cannot write" in message and contents(path.parent) == before, (path, room)


def is_killed_at(step, work):
    """Whether `work` came to that many steps that change the disk."""
    if not (pid := os.fork()):
        steps = itertools.count()

        def watch(event, _):
            if event in ("open", "os.link", "os.rename", "os.remove") and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        work()
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def check_kills(path, write):
    old, new, newer = [(write(path, n), read(path))[1] for n in (1, 2, 3)]
    for step in itertools.count():
        write(path, 1)
        assert not list(path.parent.glob("xpuc-*"))
        if not is_killed_at(step, partial(write, path, 2)):
            break
        assert (found := read(path)) in (old, new), (path, step)
        assert not list(path.parent.glob(".*"))
        if list(path.parent.glob("*.new")):
            # What one kill left must survive the next.
            is_killed_at(step - 1, partial(write, path, 3))
            assert read(path) in (found, newer), (path, step)
    assert step > 2 and read(path) == new


def check_kill_while_writing(path, write):
    """The limit on a file's size sends a signal in the middle of a write."""
    before = contents(path.parent)
    if not (pid := os.fork()):
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))
        write(path, 4)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    assert contents(path.parent) == before, path


if __name__ == "__main__":
    paths = {Path(sys.argv[1], name): write for name, write in WRITERS.items()}
    for path, write in paths.items():
        check_full_disk(path, write)
        check_kills(path, write)
        check_kill_while_writing(path, write)
    # As on a file system where every file has a name.
    with mock.patch("xpuc.support.files._open_unnamed", return_value=None):
        for path, write in paths.items():
            check_full_disk(path, write)
            check_kills(path, write)
