"""What the Level Zero driver does beyond the protocol's conformance suite, on the test driver."""

import signal
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from tests.runtime.drivers import kernels
from tests.runtime.drivers.conformance import as_bytes, from_device, launch, random_words, to_device
from tests.runtime.drivers.level_zero.modules import square
from xpuc.runtime.drivers.level_zero.abi import Result
from xpuc.runtime.drivers.level_zero.discovery import find_gpus
from xpuc.runtime.drivers.level_zero.driver import LevelZeroDevice, LevelZeroDriver
from xpuc.runtime.drivers.level_zero.kernel import Module
from xpuc.runtime.drivers.level_zero.loader import Loader
from xpuc.runtime.drivers.protocol import Barrier, Dispatch, Download, Upload
from xpuc.support import interrupts
from xpuc.support.errors import XpucError


def record_round_trip(device):
    buffer = device.allocate(4)
    [kernel] = device.build([kernels.affine("kernel")])
    dispatch = Dispatch(kernel, (buffer, buffer), (2, 1), (1, 1, 1))
    return device.record([Upload(buffer, 4), Barrier(), dispatch, Barrier(), Download(buffer, 4)])


def run_round_trip(recording, value):
    result = np.zeros(1, np.uint32)
    recording.run([as_bytes(np.array([value], np.uint32))], [as_bytes(result)])
    return result[0]


def test_properties_become_device_info(device):
    info = device.info
    assert (info.driver, info.kind, info.flavour) == ("level_zero", "discrete", "kernel")
    assert (info.vendor_id, info.device_id, info.driver_version) == (0x8086, 0x56A0, "1.3.39122")
    assert info.features == {"float16", "int8", "int16", "int64"}
    assert (info.max_group_size, info.local_memory, info.subgroup_sizes) == (1024, 2**16, {8, 16, 32})
    assert (info.max_allocation, info.memory) == (2**32 - 2**13, 2**33)


def test_unknown_device_is_refused(device):
    with pytest.raises(XpucError, match="no device level_zero:3"):
        LevelZeroDriver().open(replace(device.info, index=3))


def test_a_run_makes_the_same_calls_for_any_number_of_kernels(device, monkeypatch):
    buffer = to_device(device, np.zeros(1, np.uint32))
    [kernel] = device.build([kernels.affine("kernel")])
    recording = device.record([Dispatch(kernel, (buffer, buffer), (1, 1), (1, 1, 1)), Barrier()] * 100)
    calls, attempt = [], Loader.attempt

    def logged(loader, function, *arguments):
        calls.append(function)
        return attempt(loader, function, *arguments)

    monkeypatch.setattr(Loader, "attempt", logged)
    recording.run([], [])
    assert calls == ["zeFenceReset", "zeCommandQueueExecuteCommandLists", "zeFenceHostSynchronize"]
    assert from_device(buffer, 1) == 100


def test_division_and_square_root_are_correctly_rounded(device):
    left, right = np.random.default_rng(0).uniform(0.1, 100, (2, 4096)).astype(np.float32)
    buffers = [to_device(device, left), to_device(device, right)]
    launch(device, kernels.divide_and_root("kernel", 256), buffers, groups=(16, 1, 1))
    results = [from_device(buffer, left.size, np.float32) for buffer in buffers]
    assert np.array_equal(results, [left / right, np.sqrt(right)])


def test_largest_work_group_runs(device):
    data = random_words(1024)
    buffer = to_device(device, data)
    launch(device, kernels.reverse_groups("kernel", 1024), [buffer])
    assert np.array_equal(from_device(buffer, data.size), data[::-1])


@pytest.mark.parametrize("subgroup_size", [8, 16, 32])
def test_float16_runs_at_each_subgroup_size(device, subgroup_size):
    buffer = to_device(device, np.array([1.5], np.float16))
    launch(device, square(16, subgroup_size=subgroup_size), [buffer])
    assert from_device(buffer, 1, np.float16) == 2.25


def test_subgroup_size_must_be_the_one_built(device):
    with pytest.raises(XpucError, match="sub-groups of 8, and was built with 32"):
        device.build([replace(square(subgroup_size=32), subgroup_size=8)])


def test_build_failure_carries_the_log(device):
    with pytest.raises(
        XpucError, match=r"kernel square.*MODULE_BUILD_FAILURE.*\nDouble type is not supported"
    ):
        device.build([square(32), square(64)])


def test_failure_that_only_the_log_reports_is_raised(device, monkeypatch):
    take_log = Module._take_log
    complaint = "error: backend compiler failed build."
    monkeypatch.setattr(Module, "_take_log", lambda *arguments: take_log(*arguments) + complaint)
    with pytest.raises(XpucError, match=complaint):
        device.build([square()])


def test_newer_spirv_never_reaches_the_driver(device):
    with pytest.raises(XpucError, match=r"SPIR-V 1\.5, and the driver reads up to 1\.2"):
        device.build([square(version="1.5")])


@pytest.mark.parametrize(
    ("scalars", "groups", "message"),
    [
        ((1,), (1, 1, 1), "takes 4 arguments, not 3"),
        ((1, 2**31), (1, 1, 1), "does not fit in 32 bits"),
        ((1, 1), (1, 2**32 + 1, 1), "work-groups and the limit is"),
    ],
)
def test_bad_dispatch_is_refused(device, scalars, groups, message):
    buffer = device.allocate(4)
    with pytest.raises(XpucError, match=message):
        launch(device, kernels.affine("kernel"), [buffer, buffer], scalars, groups)


def test_buffer_of_another_device_is_refused(device):
    other = LevelZeroDriver().open(device.info)
    with pytest.raises(XpucError, match="belongs to another device"):
        device.record([Upload(other.allocate(4), 4)])
    other.close()


@pytest.mark.parametrize("closed", ["buffer", "kernel"])
def test_recording_does_not_outlive_what_it_uses(device, closed):
    buffer, [kernel] = device.allocate(4), device.build([square()])
    recording = device.record([Dispatch(kernel, (buffer,), (), (1, 1, 1))])
    (buffer if closed == "buffer" else kernel).close()
    with pytest.raises(XpucError, match="closed"):
        recording.run([], [])


@pytest.mark.usefixtures("device")
def test_memory_is_not_overcommitted():
    loader = Loader()
    [gpu] = find_gpus(loader)
    small = LevelZeroDevice(loader, replace(gpu, info=replace(gpu.info, memory=1000)))
    first = small.allocate(600)
    with pytest.raises(XpucError, match=r"out of memory: 1,200 bytes are needed, and .* has 1,000"):
        small.allocate(600)
    second = LevelZeroDevice(loader, replace(gpu, info=small.info))
    with pytest.raises(XpucError, match="1,100 bytes are needed"):
        second.allocate(500)
    second.close()
    first.close()
    small.allocate(1000)
    small.close()


@pytest.mark.parametrize(
    ("function", "result", "message"),
    [
        ("zeMemAllocDevice", Result.ERROR_OUT_OF_DEVICE_MEMORY, "the GPU is out of memory"),
        ("zeContextMakeMemoryResident", Result.ERROR_OUT_OF_DEVICE_MEMORY, "the GPU is out of memory"),
        ("zeCommandQueueExecuteCommandLists", Result.ERROR_OUT_OF_DEVICE_MEMORY, "the GPU is out of memory"),
        ("zeMemAllocHost", Result.ERROR_OUT_OF_HOST_MEMORY, "the host is out of memory"),
        ("zeModuleCreate", Result.ERROR_DEPENDENCY_UNAVAILABLE, "a part of the GPU driver is missing"),
        ("zeKernelCreate", Result.ERROR_INVALID_MODULE_UNLINKED, "ZE_RESULT_ERROR_INVALID_MODULE_UNLINKED"),
        ("zeCommandListCreate", Result.ERROR_UNKNOWN, "ZE_RESULT_ERROR_UNKNOWN"),
        ("zeCommandListAppendLaunchKernel", 0x7ABCDEF0, "0x7abcdef0"),
    ],
)
def test_failure_is_explained_and_the_device_goes_on(device, controls, function, result, message):
    controls.test_driver_fail_once(function.encode(), result)
    with pytest.raises(XpucError, match=message) as raised:
        run_round_trip(record_round_trip(device), 1)
    assert function in raised.value.message and raised.value.hint
    assert run_round_trip(record_round_trip(device), 20) == 41


@pytest.mark.parametrize(
    "function",
    ["zeContextCreate", "zeCommandQueueCreate", "zeFenceCreate", "zeMemAllocHost", "zeCommandListCreate"],
)
def test_failed_opening_leaves_nothing(device, controls, function):
    before = controls.test_driver_live_objects()
    controls.test_driver_fail_once(function.encode(), Result.ERROR_OUT_OF_HOST_MEMORY)
    with pytest.raises(XpucError, match=function):
        LevelZeroDriver().open(device.info)
    assert controls.test_driver_live_objects() == before


@pytest.mark.parametrize("function", ["zeCommandQueueExecuteCommandLists", "zeFenceHostSynchronize"])
def test_lost_device_stays_lost(device, controls, function):
    recording, buffer = record_round_trip(device), device.allocate(4)
    controls.test_driver_fail_once(function.encode(), Result.ERROR_DEVICE_LOST)
    for _ in range(2):
        with pytest.raises(XpucError, match=r"the GPU was lost.*\nhint: a likely cause is .* watchdog"):
            run_round_trip(recording, 1)
    with pytest.raises(XpucError, match="the GPU was lost"):
        from_device(buffer, 1)
    with pytest.raises(XpucError, match="the GPU was lost"):
        device.allocate(4)


def interrupt_wait(recording, monkeypatch):
    """Leaves a submission that nobody has waited for."""
    attempt = Loader.attempt

    def interrupted(loader, function, *arguments):
        if function == "zeFenceHostSynchronize":
            raise KeyboardInterrupt
        return attempt(loader, function, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loader, "attempt", interrupted)
        run_round_trip(recording, 1)


def test_interrupted_run_leaves_the_device_idle(device, monkeypatch):
    recording = record_round_trip(device)
    interrupt_wait(recording, monkeypatch)
    assert run_round_trip(recording, 20) == 41


@pytest.mark.parametrize(
    ("first_to_wait", "function"),
    [
        ("run", "zeFenceHostSynchronize"),
        ("next run", "zeCommandQueueSynchronize"),
        ("close", "zeCommandQueueSynchronize"),
    ],
)
def test_every_wait_sees_a_hung_gpu(device, controls, monkeypatch, request, first_to_wait, function):
    recording, other = record_round_trip(device), device.allocate(4)
    rejections = controls.test_driver_rejections()
    controls.test_driver_hang(True)
    request.addfinalizer(lambda: controls.test_driver_hang(False))
    if first_to_wait != "run":
        interrupt_wait(recording, monkeypatch)
    if first_to_wait == "close":
        other.close()
    with pytest.raises(XpucError, match=rf"the GPU was lost \({function}"):
        run_round_trip(recording, 1)
    device.close()
    assert controls.test_driver_rejections() == rejections


def test_the_wait_for_an_interrupted_run_can_be_interrupted_too(device, controls, monkeypatch):
    recording = record_round_trip(device)
    interrupt_wait(recording, monkeypatch)
    with ExitStack() as stalled, pytest.raises(KeyboardInterrupt), interrupts.held():
        controls.test_driver_stall(True)
        stalled.callback(controls.test_driver_stall, False)
        signal.raise_signal(signal.SIGINT)
        try:
            recording.context.drain()
        finally:
            assert recording.context._busy
    assert run_round_trip(recording, 20) == 41
