import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import xpuc
from tests.helpers import level_zero
from tests.runtime.endurance.ledger import BAD_IDS, TABLE, check_scale, count_of, ids
from xpuc.runtime.arguments import flatten_arguments

THREADS = 8
X, Y = np.ones((3, 4), np.float32), np.ones((3, 2), np.float32)


def in_threads(work):
    """The result of `work(number)` from each thread. They start together, and switch as often as they can."""
    start, interval = threading.Barrier(THREADS), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda number: (start.wait(), work(number))[1], range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def test_each_call_sees_the_state_of_exactly_the_calls_before_it(ledger, device):
    def work(number):
        counts = []
        for turn in range(10):
            counts.append(int(run(ids(1 + number + THREADS * turn))[0]))
            check_scale(run.entry("scale"), rows=1 + number + turn, value=number)
            with pytest.raises(xpuc.XpucError, match="out of range"):
                run(BAD_IDS)
            count_of(run)
        return counts

    with xpuc.load_compiled(ledger, device) as run:
        assert sorted(np.ravel(in_threads(work))) == list(range(1, 10 * THREADS + 1))


def test_models_on_one_device_load_exchange_tensors_and_go(ledger, small, device):
    def work(number):
        own = xpuc.load_compiled(small, first)
        for _ in range(4):
            kept = first.entry("scale", on_device=True)(-number * X)
            assert np.array_equal(own.entry(on_device=True)(kept).numpy(), -number * X * TABLE.sum(0))
        if number % 2:
            own.close()

    with xpuc.load_compiled(ledger, device) as first:
        in_threads(work)
        assert first._shared.leases == {first._lease}


def test_reset_and_close_may_race_with_calls(ledger, device):
    def work(number):
        with pytest.raises(xpuc.XpucError, match="model is closed"):
            for turn in range(10**6):
                run(ids(1 + number))
                count_of(run)
                kept = run.entry("scale", on_device=True)(X)
                if number == 1:
                    run.reset()
                if (number, turn) == (0, 5):
                    run.close()
                assert np.array_equal(kept.numpy()[0], 2 * TABLE.sum(0))

    run = xpuc.load_compiled(ledger, device)
    in_threads(work)


def test_steps_from_many_threads_are_those_of_one(trainer, device, tmp_path):
    def work(number):
        losses = [float(step(X, Y)) for _ in range(5)]
        step.evaluate(X)
        step.save_checkpoint(tmp_path / "saved")
        return losses

    with xpuc.load_compiled(trainer, device) as step:
        wanted, state = [float(step(X, Y)) for _ in range(5 * THREADS)], step.state_dict()
        step.reset()
        assert sorted(np.ravel(in_threads(work))) == sorted(wanted)
        np.testing.assert_equal(step.state_dict(), state)
        step.load_checkpoint(tmp_path / "saved")


def test_a_reset_does_not_come_between_the_halves_of_a_step(monkeypatch):
    def reset_before_the_update(signature, args, kwargs):
        if signature is step.entries["update"]:
            resetting.start()
            resetting.join(0.2)
        return flatten_arguments(signature, args, kwargs)

    model = torch.nn.Linear(4, 2)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.1), map(torch.from_numpy, (X, Y))
    halves = xpuc.compile_training(
        model, torch.nn.MSELoss(), optimizer, *batch, {}, ["cpu"], data_parallel=True
    )
    monkeypatch.setattr("xpuc.runtime.model.flatten_arguments", reset_before_the_update)
    with xpuc.load_compiled(halves, "cpu") as step:
        start, resetting = step.state_dict(), threading.Thread(target=step.reset)
        step(X, Y)
        resetting.join()
        np.testing.assert_equal(step.state_dict(), start)


FIRST_LOADS = """
import sys, threading
import xpuc
import numpy as np

def work(device):
    threading.main_thread().join()
    with xpuc.load_compiled(sys.argv[1], device) as run:
        assert run(-np.ones((3, 4), np.float32)).sum() == -6
    sys.stdout.write("done\\n")

for device in ["level_zero", "vulkan", "cpu"] * 3:
    threading.Thread(target=work, args=[device]).start()
"""


def test_threads_that_outlive_the_main_one_start_the_drivers_at_once(small, tmp_path):
    small.save(tmp_path / "model.xpu")
    command = [sys.executable, "-c", FIRST_LOADS, tmp_path / "model.xpu"]
    done = subprocess.run(command, cwd=level_zero.ROOT, env=level_zero.environment(), capture_output=True)
    assert (done.returncode, done.stdout, done.stderr.decode()) == (0, b"done\n" * 9, "")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_call_is_refused_and_does_not_hang(ledger):
    def fork():
        if not (pid := os.fork()):
            try:
                run(ids())
            finally:
                os._exit("forked" not in str(sys.exc_info()[1]))
        return os.waitpid(pid, 0)[1]

    with xpuc.load_compiled(ledger, "cpu") as run, ThreadPoolExecutor(1) as pool:
        assert run._shared.take_turn(lambda: pool.submit(fork).result(timeout=60)) == 0
