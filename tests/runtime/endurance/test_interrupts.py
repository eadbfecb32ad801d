import contextlib
import gc
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xpuc
from tests.helpers import level_zero
from tests.runtime.endurance.ledger import BAD_IDS, check_scale, count_of, ids
from xpuc.runtime.drivers.vulkan import api as vk
from xpuc.runtime.execution import submissions
from xpuc.support import interrupts, open_files

X, Y = np.ones((3, 4), np.float32), np.ones((3, 2), np.float32)


def pressing(work, *moments):
    """Send Ctrl-C at these of the moments where Python looks for signals. Gives how many there were."""
    clock = itertools.count()

    def watch(frame, event, _):
        if event in ("call", "c_return") and not _in_finalizer(frame) and next(clock) in moments:
            signal.raise_signal(signal.SIGINT)

    was_raised = False
    try:
        sys.setprofile(watch)
        work()
    except KeyboardInterrupt:
        was_raised = True
    finally:
        sys.setprofile(None)
    count = next(clock)
    assert was_raised == any(moment < count for moment in moments)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return count


def _in_finalizer(frame):
    """Python prints and drops an exception in a weak reference's callback."""
    return "weakref" in frame.f_code.co_filename


def sweep(work, check, most):
    """Interrupt `work` at every moment, or at `most` that are spread over it."""
    work()
    count = pressing(work)
    for moment in range(0, count, -(-count // most)):
        pressing(work, moment)
        check()


@pytest.fixture(autouse=True)
def _without_collections():
    """They would move the moments."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def run(ledger, device):
    with xpuc.load_compiled(ledger, device) as run:
        yield run


@pytest.fixture
def split(monkeypatch):
    """Every kernel is a submission."""
    for kind in submissions.BUDGETS:
        monkeypatch.setitem(submissions.BUDGETS, kind, submissions.Budget(2**40, 1))


def goes_on(run):
    before = count_of(run)
    assert run(ids())[0] == before + 1


def faulting(run):
    with contextlib.suppress(xpuc.XpucError):
        run(BAD_IDS)


def test_a_call_happens_whole_or_not_at_all(run):
    sweep(lambda: run(ids()), lambda: goes_on(run), most=200)


def test_a_call_that_faults_changes_nothing(run):
    sweep(lambda: faulting(run), lambda: count_of(run) == 0 or pytest.fail("the state changed"), most=60)


def test_a_call_with_a_new_shape(run):
    lengths = (int(1.05**n) + n for n in itertools.count(60))
    sweep(lambda: run(ids(next(lengths))), lambda: goes_on(run), most=40)


def test_a_call_with_tensors_on_the_device(run):
    scale = run.entry("scale", on_device=True)
    sweep(lambda: scale(scale(X)).numpy(), lambda: check_scale(scale), most=40)


def test_a_reset_and_reading_the_state(run):
    sweep(lambda: (run.reset(), run.state_dict()), lambda: goes_on(run), most=40)


@pytest.mark.parametrize("joins", [False, True])
def test_a_load_and_a_close_leave_nothing(small, run, joins):
    threads, loaded = threading.active_count(), []

    def work():
        loaded.append(xpuc.load_compiled(small, run if joins else run.device))
        loaded[0].close()

    def check():
        while loaded:
            loaded.pop().close()
        assert threading.active_count() == threads

    sweep(lambda: (check(), work()), check, most=8)
    gc.collect(0)
    assert run._shared.leases == {run._lease}
    goes_on(run)


def test_loading_a_checkpoint_gives_the_old_state_or_the_new(trainer, device, tmp_path):
    def work():
        step(X, Y)
        step.load_checkpoint(tmp_path / "saved")

    def check():
        assert float(step(X, Y)) in losses[:2]
        step.reset()

    with xpuc.load_compiled(trainer, device) as step:
        step(X, Y)
        step.save_checkpoint(tmp_path / "saved")
        kept, wanted = step.entry("evaluate", on_device=True)(X), step.evaluate(X)
        losses = [float(step(X, Y)) for _ in range(2)]
        sweep(work, check, most=25)
        assert np.array_equal(kept.numpy(), wanted)


@pytest.mark.usefixtures("split")
def test_a_long_call_that_writes_state_is_finished(run, caplog):
    sweep(lambda: run(ids()), lambda: goes_on(run), most=30)
    assert "a second Ctrl-C stops it" in caplog.text
    before = count_of(run)
    sweep(lambda: faulting(run), lambda: count_of(run) == before or pytest.fail("the state changed"), most=20)


@pytest.mark.usefixtures("split")
def test_a_second_ctrl_c_stops_it_and_the_model_says_so(run):
    run(ids())
    count, state = pressing(lambda: run(ids())), run._open_executor().state
    for moment in range(count // 3, count):  # The first ones may come before any kernel has run.
        if not state.torn_by:
            pressing(lambda: run(ids()), moment, moment + 1)
    for use in (lambda: run(ids()), lambda: run(ids(9)), run.state_dict):
        with pytest.raises(xpuc.XpucError, match="half written, because a call did not finish"):
            use()
    run.reset()
    assert run(ids())[0] == 1


@pytest.mark.usefixtures("split")
def test_a_long_call_without_state_stops_at_the_next_submission(ledger):
    ran = []

    class Pressing:
        def run(self, uploads, downloads):
            ran.append(self)
            signal.raise_signal(signal.SIGINT)

    with xpuc.load_compiled(ledger, "cpu") as run:
        scale = run.entry("scale", on_device=True)
        scale(X)
        [plan] = run._executor.recorder._plans.values()
        plan.first.submissions._recordings = [Pressing(), Pressing()]
        with pytest.raises(KeyboardInterrupt):
            scale(X)
    assert len(ran) == 1


@pytest.mark.parametrize("device", ["level_zero", "vulkan"], indirect=True)
@pytest.mark.parametrize("on_device", [False, True])
def test_the_wait_for_a_busy_device_ends(run, device, on_device, monkeypatch):
    """The device never finishes while the call waits, so only an interrupt that gets through ends it."""
    call = run.entry(on_device=on_device)
    call(ids())
    with contextlib.ExitStack() as stalled, pytest.raises(KeyboardInterrupt):
        if device == "level_zero":
            level_zero.controls().test_driver_stall(True)
            stalled.callback(level_zero.controls().test_driver_stall, False)
        else:
            patch = stalled.enter_context(monkeypatch.context())
            for wait in ("_poll", "_sleep"):
                patch.setattr(run._shared.device.queue, wait, lambda: vk.Result.VK_TIMEOUT)
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        call(ids())
        threading.Event().wait()
    goes_on(run)


def test_a_timer_whose_handler_raises_at_random_moments(run):
    def expire(*_):
        raise TimeoutError

    random, scale = np.random.default_rng(0), run.entry("scale")
    before = signal.signal(signal.SIGALRM, expire)
    try:
        for delay in random.uniform(1e-5, 2e-3, 60):
            with pytest.raises(TimeoutError):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for rows in itertools.cycle(range(1, 50)):
                    run(ids())
                    scale(np.ones((rows, 4), np.float32))
            goes_on(run)
    finally:
        signal.signal(signal.SIGALRM, before)


def test_a_handler_that_uses_the_model_during_a_call_gets_an_error_and_no_deadlock(ledger):
    with xpuc.load_compiled(ledger, "cpu") as run:
        signal.signal(signal.SIGINT, lambda *_: run.state_dict())
        with pytest.raises(xpuc.XpucError, match="from a signal handler"):
            run._shared.take_turn(signal.raise_signal, signal.SIGINT)
        goes_on(run)


def test_reading_a_file_whose_weights_are_checked_on_other_threads(ledger, tmp_path, monkeypatch):
    def check():
        assert threading.active_count() == threads

    ledger.save(tmp_path / "model.xpu")
    threads = threading.active_count()
    monkeypatch.setattr(open_files, "PIECE_BYTES", 100)
    sweep(lambda: xpuc.Artifact.load(tmp_path / "model.xpu"), check, most=10)

    def only_the_crc():
        with watched.scanning(range(300), ()):
            pass

    with (tmp_path / "model.xpu").open("rb") as file:
        watched = open_files.WatchedFile(file, "model.xpu")
    sweep(only_the_crc, check, most=400)


def test_a_handler_that_had_to_wait_gets_a_frame():
    frames = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame.f_code))
    with interrupts.held():
        signal.raise_signal(signal.SIGINT)
        assert not frames
    assert len(frames) == 1


def test_a_thread_that_only_passes_for_the_main_one(small, monkeypatch):
    """Before Python 3.13, that is whichever thread first imports `threading`, as in an embedding server."""

    def use():
        with xpuc.load_compiled(small, "cpu") as run:
            return run(-X)

    monkeypatch.setattr(threading, "main_thread", threading.current_thread)
    with ThreadPoolExecutor(1) as pool:
        assert np.array_equal(pool.submit(use).result(), -X / 2)
