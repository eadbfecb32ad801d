"""A device or a host that runs out of memory, and a device that is lost."""

import contextlib
import itertools
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import xpuc
from tests.helpers import level_zero
from tests.runtime.endurance.ledger import check_scale, count_of, ids
from tests.runtime.fixtures import machine
from tests.runtime.models import dynamic_echo
from xpuc.runtime.drivers.level_zero.abi import Result
from xpuc.runtime.drivers.level_zero.loader import Loader
from xpuc.runtime.drivers.opencl import api as cl
from xpuc.runtime.drivers.vulkan import api as vk

__all__ = ["machine"]

X, Y = np.ones((3, 4), np.float32), np.ones((3, 2), np.float32)
TAKES_MEMORY = re.compile("ze.*(Create|Alloc)|vk(Create(?!Instance)|Allocate|Map)|clCreate")


@contextlib.contextmanager
def out_of_memory(first):
    """From the `first` on, every call that makes a native object fails."""
    clock = itertools.count()

    def failing(function, fail):
        def call(api, name, *arguments):
            fails = TAKES_MEMORY.match(name) and next(clock) >= first
            return fail(name) if fails else function(api, name, *arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for kind, method, fail in [
            (Loader, "attempt", lambda _: Result.ERROR_OUT_OF_DEVICE_MEMORY),
            (vk.Api, "call", lambda name: vk.check(vk.Result.VK_ERROR_OUT_OF_DEVICE_MEMORY, name)),
            (cl.Api, "create", lambda name: cl.check(cl.Status.CL_OUT_OF_HOST_MEMORY, name)),
        ]:
            patch.setattr(kind, method, failing(getattr(kind, method), fail))
        yield


def shortages(work):
    """Run `work` with memory for one more object each time, until it succeeds. Yields after each failure."""
    for first in itertools.count():
        try:
            with out_of_memory(first):
                work()
        except xpuc.XpucError as error:
            assert "memory" in error.message.lower() and error.hint
            yield
        else:
            assert first
            return


def test_a_load_without_memory_leaves_nothing(small, device):
    for _ in shortages(lambda: xpuc.load_compiled(small, device).close()):
        pass
    with xpuc.load_compiled(small, device) as run:
        assert np.array_equal(run(-X), -X / 2)


def test_a_host_without_memory_to_read_the_file(small, tmp_path, monkeypatch):
    def exhaust(*_):
        raise MemoryError

    small.save(tmp_path / "model.xpu")
    monkeypatch.setattr(zipfile.ZipExtFile, "read", exhaust)
    with pytest.raises(xpuc.XpucError, match="the host is out of memory"):
        xpuc.load_compiled(tmp_path / "model.xpu")


def test_a_new_shape_without_memory_keeps_the_model_and_its_state(ledger, device):
    with xpuc.load_compiled(ledger, device) as run:
        for count, _ in enumerate(shortages(lambda: run(ids(2**17 + 1))), 1):
            assert run(ids())[0] == count
        assert count_of(run) == count + 1
        for _ in shortages(lambda: run.entry("scale", on_device=True)(np.ones((1000, 4), np.float32))):
            check_scale(run.entry("scale"))


def test_a_shape_that_fits_only_without_the_others_runs(machine):
    machine.install({"memory": 2**20})
    run = xpuc.load_compiled(dynamic_echo())
    for n in (120_000, 130_000):
        assert run(np.ones(n, "f4")).sum() == n
    with pytest.raises(xpuc.XpucError, match="out of device memory"):
        run(np.ones(140_000, "f4"))
    assert machine.device.used == 0


def test_a_checkpoint_without_memory_says_so_until_it_is_loaded(trainer, tmp_path):
    with xpuc.load_compiled(trainer, "cpu") as step:
        step.save_checkpoint(tmp_path / "saved")
        wanted, saved = step(X, Y), (tmp_path / "saved").read_bytes()
        for _ in shortages(lambda: step.load_checkpoint(tmp_path / "saved")):
            with pytest.raises(xpuc.XpucError, match="half written"):
                step.save_checkpoint(tmp_path / "saved")
        assert step(X, Y) == wanted and (tmp_path / "saved").read_bytes() == saved


@contextlib.contextmanager
def failing_run(run, where, *, lost):
    """The driver fails where a call is submitted, or where it is waited for."""
    with pytest.MonkeyPatch.context() as patch:
        if run.device.startswith("level_zero"):
            name = b"zeCommandQueueExecuteCommandLists" if where == "submit" else b"zeFenceHostSynchronize"
            result = Result.ERROR_DEVICE_LOST if lost else Result.ERROR_OUT_OF_DEVICE_MEMORY
            level_zero.controls().test_driver_fail_once(name, result)
        elif run.device.startswith("vulkan"):
            result = vk.Result.VK_ERROR_DEVICE_LOST if lost else vk.Result.VK_ERROR_OUT_OF_DEVICE_MEMORY
            patch.setattr(
                run._shared.device.queue, "_submit" if where == "submit" else "_poll", lambda *_: result
            )
        else:
            status = cl.Status.CL_OUT_OF_RESOURCES if lost else cl.Status.CL_MEM_OBJECT_ALLOCATION_FAILURE
            [recording] = next(reversed(run._executor.recorder._plans.values())).first.submissions._recordings
            calls = list(recording._calls)
            place = 0 if where == "submit" else -1
            calls[place] = type(calls[place])(lambda: status)
            patch.setattr(recording, "_calls", calls)
        yield


@pytest.mark.parametrize("where", ["submit", "wait"])
def test_a_call_without_memory_leaves_the_state_whole_or_says_that_it_is_not(ledger, device, where):
    with xpuc.load_compiled(ledger, device) as run:
        run(ids())
        with failing_run(run, where, lost=False), pytest.raises(xpuc.XpucError, match="memory"):
            run(ids())
        if where == "submit" or device == "vulkan":
            assert count_of(run) == (1 if where == "submit" else 2)
        else:
            with pytest.raises(xpuc.XpucError, match="half written"):
                run.state_dict()
        run.reset()
        assert run(ids())[0] == 1


@pytest.mark.parametrize("where", ["submit", "wait"])
def test_a_lost_device_stays_lost_and_a_fresh_load_works(small, device, where):
    with xpuc.load_compiled(small, device) as run:
        kept = run.entry(on_device=True)(X)
        run(X)
        with failing_run(run, where, lost=True), pytest.raises(xpuc.XpucError, match="load the model again"):
            run(X)
        # OpenCL has no code that says that a device is lost for good.
        for use in () if device == "cpu" else (lambda: run(X), kept.numpy, run.state_dict):
            with pytest.raises(xpuc.XpucError, match="DEVICE_LOST"):
                use()
        with xpuc.load_compiled(small, device) as fresh:
            assert np.array_equal(fresh(-X), -X / 2)


UNDER_A_CAP = """
import resource, sys
import numpy as np, pytest, xpuc
from tests.runtime.endurance.ledger import check_scale, ids

for device in ("level_zero", "vulkan", "cpu"):
    with xpuc.load_compiled(sys.argv[1], device) as run:
        run(ids())
        scale, huge = run.entry("scale"), np.broadcast_to(np.float32(1), (2**22, 4))
        check_scale(scale)
        for room in (32, 160):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + room * 2**20, -1))
            with pytest.raises(xpuc.XpucError, match="(?i)memory"):
                scale(huge)
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
            check_scale(scale)
        assert run(ids())[0] == 2
"""


@pytest.mark.slow
def test_a_host_that_really_runs_out_of_memory(ledger, tmp_path):
    ledger.save(tmp_path / "model.xpu")
    command = [sys.executable, "-c", UNDER_A_CAP, tmp_path / "model.xpu"]
    done = subprocess.run(command, cwd=level_zero.ROOT, env=level_zero.environment(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
