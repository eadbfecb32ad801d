import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers.vulkan import matrix_lavapipe_environment, own_instance, require_vulkan, validated
from tests.runtime.drivers import kernels
from tests.runtime.drivers.conformance import (
    Conformance,
    as_bytes,
    from_device,
    launch,
    random_words,
    to_device,
)
from xpuc.runtime.drivers.protocol import Barrier, Dispatch, Download, Upload
from xpuc.runtime.drivers.vulkan import api, queue
from xpuc.runtime.drivers.vulkan.driver import VulkanDriver
from xpuc.support.errors import XpucError


def spy(monkeypatch, functions, name):
    """The arguments of each call of a Vulkan function from now on."""
    calls, function = [], functions[name]

    def record(*arguments):
        calls.append(arguments)
        return function(*arguments)

    monkeypatch.setitem(functions, name, record)
    return calls


class TestVulkan(Conformance):
    """The layers also report each object that outlives its device."""

    @pytest.fixture
    def driver(self):
        with validated():
            yield VulkanDriver()

    def test_kernel_gets_its_subgroup_size(self, device):
        assert device.info.subgroup_sizes
        for size in device.info.subgroup_sizes:
            for group_size in (1, 2 * size):
                buffer = to_device(device, np.zeros(2 * size, np.uint32))
                source = replace(kernels.affine("shader", group_size), subgroup_size=size)
                launch(device, source, [buffer, buffer], (0, 1))
                assert from_device(buffer, 2 * size).sum() == group_size

    def test_an_interrupt_after_the_writes_leaves_the_staging_area_usable(self, device):
        class Interrupted(dict):
            def clear(self):
                super().clear()
                raise KeyboardInterrupt

        words = random_words(2**21, 0)
        first, transfers = to_device(device, words), device.transfers
        transfers._pending = Interrupted(transfers._pending)
        with pytest.raises(KeyboardInterrupt):
            transfers.finish()
        transfers._pending = {}
        second = to_device(device, words)
        assert all(np.array_equal(from_device(each, words.size), words) for each in (first, second))

    def test_small_buffers_share_allocations_and_submissions(self, device, monkeypatch):
        allocations = spy(monkeypatch, device.context.api, "vkAllocateMemory")
        recordings = spy(monkeypatch, device.context.api, "vkBeginCommandBuffer")
        buffers = [to_device(device, random_words(n + 1, n)) for n in range(1500)]
        assert np.array_equal(from_device(buffers[700], 701), random_words(701, 700))
        assert (len(allocations), len(recordings)) == (1, 2)
        assert all(buffer.span.address % 64 == 0 for buffer in buffers)

    def test_memory_comes_back(self, device):
        staging = list(device.host_memory.blocks)
        buffers = [device.allocate(nbytes) for nbytes in (0, 100, 2**20, 40 * 2**20)]
        [kernel] = device.build([kernels.gather_arguments("shader", 40, 9)])
        spilled = Dispatch(kernel, (buffers[2],) * 40, (0,) * 9, (1, 1, 1))
        device.record([Upload(buffers[3], 40 * 2**20), spilled]).close()
        for buffer in buffers:
            buffer.close()
        assert (device.memory.blocks, device.host_memory.blocks) == ([], staging)

    def test_device_survives_running_out_of_memory(self, device, monkeypatch):
        with monkeypatch.context() as patch:
            failure = api.Result.VK_ERROR_OUT_OF_DEVICE_MEMORY
            patch.setitem(device.context.api, "vkAllocateMemory", lambda *_: failure)
            with pytest.raises(XpucError, match=r"OUT_OF_DEVICE_MEMORY\nhint: free some"):
                device.allocate(4)
        assert np.array_equal(from_device(to_device(device, random_words(4)), 4), random_words(4))

    def test_barriers_name_only_the_stages_beside_them(self, device, monkeypatch):
        barriers = spy(monkeypatch, device.context.api, "vkCmdPipelineBarrier")
        [kernel] = device.build([kernels.affine("shader")])
        buffer = device.allocate(4)
        dispatch = Dispatch(kernel, (buffer, buffer), (1, 1), (1, 1, 1))
        steps = [Barrier(), Upload(buffer, 4), dispatch, dispatch, Download(buffer, 4)]
        device.record([command for step in steps for command in (step, Barrier())])
        assert [call[1:3] for call in barriers] == [
            (queue.TRANSFER, queue.COMPUTE),
            (queue.COMPUTE, queue.COMPUTE),
            (queue.COMPUTE, queue.TRANSFER),
            (queue.TRANSFER, queue.HOST),
        ]

    def test_too_large_a_grid_is_refused(self, device):
        buffer = device.allocate(4)
        with pytest.raises(XpucError, match="work-groups"):
            launch(device, kernels.affine("shader"), [buffer, buffer], (1, 1), (1, 1, 2**32))

    @pytest.mark.parametrize("poll_seconds", [0, 1])
    def test_run_after_an_interrupted_run(self, device, monkeypatch, poll_seconds):
        def interrupt():
            raise KeyboardInterrupt

        monkeypatch.setattr(device.queue, "_poll_seconds", poll_seconds)
        buffer, result = device.allocate(2**20), np.empty(2**18, np.uint32)
        recording = device.record([Upload(buffer, 2**20), Barrier(), Download(buffer, 2**20)])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(device.queue, "_poll", interrupt)
            recording.run([as_bytes(random_words(2**18))], [as_bytes(result)])
        recording.run([as_bytes(random_words(2**18, seed=1))], [as_bytes(result)])
        assert np.array_equal(result, random_words(2**18, seed=1))


MISSING_BARRIER = """
from xpuc.runtime.drivers.protocol import Download, Upload
from xpuc.runtime.drivers.vulkan.driver import VulkanDriver
device = VulkanDriver().open(VulkanDriver().devices()[0])
buffer = device.allocate(8)
device.record([Upload(buffer, 8), Download(buffer, 8)])
"""


def test_validation_notices_a_missing_barrier():
    with pytest.raises(AssertionError, match="READ-AFTER-WRITE"), validated():
        exec(MISSING_BARRIER, {})


def test_validation_reaches_a_child_process():
    with pytest.raises(AssertionError, match="READ-AFTER-WRITE"), validated():
        subprocess.run([sys.executable, "-c", MISSING_BARRIER], check=True)


def test_validation_reaches_the_device_with_matrices():
    script = MISSING_BARRIER + "assert (8, 8, 8) in device.info.matrix_shapes"
    with pytest.raises(AssertionError, match=r"^1 validation.*\n.*READ-AFTER-WRITE"), validated():
        subprocess.run([sys.executable, "-c", script], env=matrix_lavapipe_environment(), check=True)


def test_normal_use_is_silent_and_leaves_the_environment(capfd, monkeypatch):
    require_vulkan()
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    before = dict(os.environ)
    with own_instance():
        driver = VulkanDriver()
        device = driver.open(driver.devices()[0])
        launch(device, kernels.affine("shader"), [device.allocate(4)] * 2, (1, 1))
        assert dict(os.environ) == before
    assert capfd.readouterr() == ("", "")


def test_no_driver_is_a_clear_error(tmp_path):
    absent = str(tmp_path / "absent.json")
    with own_instance(VK_ICD_FILENAMES=absent, VK_DRIVER_FILES=absent), pytest.raises(XpucError) as error:
        VulkanDriver().devices()
    assert "install" in error.value.hint


def test_unknown_device_is_a_clear_error():
    require_vulkan()
    driver = VulkanDriver()
    with pytest.raises(XpucError, match="no device 99"):
        driver.open(replace(driver.devices()[0], index=99))
