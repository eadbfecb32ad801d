"""What every driver must do. A driver's tests derive a class from `Conformance` and give it `driver`."""

import time
from dataclasses import replace

import numpy as np
import pytest

from tests.runtime.drivers import kernels
from xpuc.runtime.drivers.protocol import Barrier, Copy, Dispatch, Download, Upload
from xpuc.support.errors import XpucError


def random_words(count, seed=0):
    return np.random.default_rng(seed).integers(2**32, size=count, dtype=np.uint32)


def as_bytes(array):
    return array.view(np.uint8)


def to_device(device, array):
    buffer = device.allocate(array.nbytes)
    buffer.write(as_bytes(array))
    return buffer


def from_device(buffer, count, dtype=np.uint32):
    array = np.empty(count, dtype)
    buffer.read(as_bytes(array))
    return array


def launch(device, source, buffers, scalars=(), groups=(1, 1, 1)):
    [kernel] = device.build([source])
    device.record([Dispatch(kernel, tuple(buffers), tuple(scalars), groups)]).run([], [])


class Conformance:
    @pytest.fixture
    def driver(self):
        raise NotImplementedError

    @pytest.fixture
    def device(self, driver):
        device = driver.open(driver.devices()[0])
        yield device
        device.close()

    @pytest.fixture
    def flavour(self, device):
        return device.info.flavour

    def test_devices_are_described(self, driver, device):
        devices = driver.devices()
        assert [info.index for info in devices] == list(range(len(devices)))
        assert device.info == devices[0]
        for info in devices:
            assert info.name and info.driver_version
            assert info.max_group_size >= 128 and info.local_memory >= 2**14
            assert 0 < info.max_allocation <= info.memory

    @pytest.mark.parametrize("nbytes", [0, 1, 7, 4096, 70 * 2**20 + 3])
    def test_buffer_keeps_its_bytes(self, device, nbytes):
        data = as_bytes(random_words(nbytes // 4 + 2))[1 : nbytes + 1]
        data.flags.writeable = False
        assert np.array_equal(from_device(to_device(device, data), nbytes, np.uint8), data)

    def test_short_write_keeps_the_rest(self, device):
        buffer = to_device(device, np.arange(8, dtype=np.uint8))
        buffer.write(np.full(3, 9, np.uint8))
        assert from_device(buffer, 5, np.uint8).tolist() == [9, 9, 9, 3, 4]

    def test_buffers_never_overlap(self, device):
        sizes = np.random.default_rng(0).integers(1, 3000, size=600)
        held = {}
        for seed, size in enumerate(sizes):
            held[seed] = to_device(device, random_words(size, seed))
            if seed % 3 == 2:
                held.pop(seed - 1).close()
        for seed, buffer in held.items():
            assert np.array_equal(from_device(buffer, sizes[seed]), random_words(sizes[seed], seed))

    @pytest.mark.parametrize("group_size", [1, 4])
    def test_grid_has_three_dimensions(self, device, flavour, group_size):
        width = 5 * group_size
        buffer = device.allocate(4 * 2 * 3 * width)
        launch(device, kernels.coordinates(flavour, group_size), [buffer], (width, 3), (5, 3, 2))
        z, y, x = np.indices((2, 3, width))
        assert np.array_equal(from_device(buffer, x.size), (10000 * z + 100 * y + x).ravel())

    # Vulkan's push constants end at 128 bytes: the second case fills them and the third spills.
    @pytest.mark.parametrize(("buffers", "scalars"), [(2, 1), (15, 2), (15, 3), (40, 9)])
    def test_arguments_arrive_in_order(self, device, flavour, buffers, scalars):
        [kernel] = device.build([kernels.gather_arguments(flavour, buffers, scalars)])
        count = buffers - 1 + scalars
        rows = random_words(2 * count).view(np.int32).reshape(2, count)
        results = [device.allocate(4 * count) for _ in rows]
        commands = []
        for result, row in zip(results, rows, strict=True):
            inputs = [to_device(device, row[n : n + 1]) for n in range(buffers - 1)]
            commands.append(Dispatch(kernel, (result, *inputs), tuple(row[-scalars:].tolist()), (1, 1, 1)))
        device.record(commands).run([], [])
        assert np.array_equal([from_device(result, count, np.int32) for result in results], rows)

    def test_timestamps_follow_the_dispatches(self, device, flavour):
        [kernel] = device.build([kernels.affine(flavour)])
        data = random_words(1000)
        buffers = (to_device(device, data), device.allocate(data.nbytes))
        there, back = (Dispatch(kernel, each, (1, 5), (1000, 1, 1)) for each in (buffers, buffers[::-1]))
        recording = device.record_timed([there, Barrier(), back])
        for _ in range(2):
            start = time.perf_counter_ns()
            recording.run([], [])
            elapsed = time.perf_counter_ns() - start
            first, second = recording.spans()
            assert 0 == first[0] < first[1] <= second[0] < second[1] <= elapsed
        recording.close()
        assert np.array_equal(from_device(buffers[0], 1000), data + 20)

    def test_work_group_shares_local_memory(self, device, flavour):
        data = random_words(3 * 256)
        buffer = to_device(device, data)
        launch(device, kernels.reverse_groups(flavour, 256), [buffer], groups=(3, 1, 1))
        assert np.array_equal(from_device(buffer, data.size), data.reshape(3, 256)[:, ::-1].ravel())

    def test_recording_replays_with_new_arrays(self, device, flavour):
        [kernel] = device.build([kernels.affine(flavour, 64)])
        count = 64 * 500
        first, second, third = (device.allocate(4 * count) for _ in range(3))
        commands = [Upload(first, 4 * count), Barrier()]
        for step in range(4):
            commands += [Dispatch(kernel, (first, second), (3, step), (500, 1, 1)), Barrier()]
            first, second = second, first
        commands += [Copy(first, third, 4 * count), Barrier(), Download(third, 4 * count)]
        recording = device.record(commands)
        inputs = [random_words(count, seed) for seed in range(3)]
        outputs = [np.empty(count, np.uint32) for _ in inputs]
        for data, result in zip(inputs, outputs, strict=True):
            recording.run([as_bytes(data)], [as_bytes(result)])
        assert np.array_equal(outputs, np.array(inputs) * 81 + 18)

    def test_transfers_keep_their_order_and_odd_sizes(self, device):
        inputs = [as_bytes(random_words(size, size))[:size] for size in (1, 1023, 6)]
        buffers = [device.allocate(2048) for _ in inputs]
        pairs = [(buffer, data.nbytes) for buffer, data in zip(buffers, inputs, strict=True)]
        commands = [*(Upload(*pair) for pair in pairs), Barrier(), *(Download(*pair) for pair in pairs[::-1])]
        outputs = [np.empty_like(data) for data in inputs]
        device.record(commands).run(inputs, outputs[::-1])
        assert [result.tolist() for result in outputs] == [data.tolist() for data in inputs]

    def test_a_large_transfer_arrives_whole(self, device):
        data = np.random.default_rng(0).integers(256, size=13 * 2**20 + 5, dtype=np.uint8)
        buffer, result = device.allocate(data.nbytes), np.empty_like(data)
        device.record([Upload(buffer, data.nbytes), Barrier(), Download(buffer, data.nbytes)]).run(
            [data], [result]
        )
        assert np.array_equal(result, data)

    def test_transfers_happen_where_they_stand(self, device, flavour):
        [kernel] = device.build([kernels.affine(flavour)])
        buffer = to_device(device, np.array([5], np.uint32))
        double = Dispatch(kernel, (buffer, buffer), (2, 0), (1, 1, 1))
        steps = [
            Download(buffer, 4),
            double,
            Download(buffer, 4),
            Upload(buffer, 4),
            double,
            Download(buffer, 4),
        ]
        recording = device.record([command for step in steps for command in (step, Barrier())])
        results = np.zeros((3, 1), np.uint32)
        recording.run([as_bytes(np.array([7], np.uint32))], list(as_bytes(results)))
        assert results.ravel().tolist() == [5, 10, 14]

    def test_runs_see_earlier_runs_and_writes(self, device, flavour):
        [kernel] = device.build([kernels.affine(flavour)])
        state, spare = device.allocate(4), device.allocate(4)
        count = device.record([Dispatch(kernel, (state, state), (1, 1), (1, 1, 1))])
        save = device.record([Copy(state, spare, 4)])
        for start in (10, 20):
            state.write(as_bytes(np.array([start], np.uint32)))
            for recording in (count, count, save, save, count):
                recording.run([], [])
            assert (from_device(spare, 1)[0], from_device(state, 1)[0]) == (start + 2, start + 3)

    def test_recording_may_do_nothing(self, device):
        buffer = to_device(device, random_words(4))
        for commands in ([], [Barrier(), Barrier()]):
            device.record(commands).run([], [])
        assert np.array_equal(from_device(buffer, 4), random_words(4))

    def test_kernels_come_back_in_order(self, device, flavour):
        assert device.build([]) == []
        sizes = (1, 2, 4, 8)
        for size, kernel in zip(
            sizes, device.build([kernels.affine(flavour, n) for n in sizes]), strict=True
        ):
            buffer = to_device(device, np.zeros(8, np.uint32))
            device.record([Dispatch(kernel, (buffer, buffer), (0, 1), (1, 1, 1))]).run([], [])
            assert from_device(buffer, 8).sum() == size

    def test_bad_kernels_are_refused(self, device, flavour):
        good = kernels.affine(flavour)
        for bad in (
            replace(good, spirv=b""),
            replace(good, spirv=b"this is not a SPIR-V module, no."),
            replace(good, spirv=good.spirv[:-8]),
            replace(good, entry="absent"),
            replace(good, group_size=2**20),
            replace(good, subgroup_size=3),
            kernels.affine("shader" if flavour == "kernel" else "kernel"),
        ):
            with pytest.raises(XpucError, match=r"^cannot build kernel cpu/bad\.spv: "):
                device.build([good, replace(bad, module="cpu/bad.spv")])
        assert len(device.build([good])) == 1

    def test_too_large_an_allocation_is_refused(self, device):
        with pytest.raises(XpucError, match="cannot allocate"):
            device.allocate(device.info.max_allocation + 1)

    def test_copies_stay_in_bounds(self, device):
        small, large = device.allocate(8), device.allocate(16)
        host = np.zeros(9, np.uint8)
        for transfer in (small.write, small.read):
            with pytest.raises(XpucError, match="9 bytes"):
                transfer(host)
        for command in (Upload(small, 9), Download(small, 9), Copy(small, large, 9), Copy(large, small, 9)):
            with pytest.raises(XpucError, match="9 bytes"):
                device.record([command])

    def test_run_checks_its_arrays(self, device):
        recording = device.record([Download(device.allocate(8), 8)])
        for downloads in ([], [np.zeros(4, np.uint8)]):
            with pytest.raises(XpucError):
                recording.run([], downloads)

    def test_close_is_idempotent_and_final(self, device, flavour):
        buffer = device.allocate(4)
        [kernel] = device.build([kernels.affine(flavour)])
        recording = device.record([Dispatch(kernel, (buffer, buffer), (1, 1), (1, 1, 1))])
        for resource in (device, device, recording, kernel, buffer):
            resource.close()
        with pytest.raises(XpucError, match="closed"):
            recording.run([], [])
        with pytest.raises(XpucError, match="closed"):
            buffer.write(np.zeros(4, np.uint8))
        with pytest.raises(XpucError, match="closed"):
            device.allocate(4)

    def test_closed_buffer_cannot_be_recorded(self, device):
        buffer = device.allocate(4)
        buffer.close()
        with pytest.raises(XpucError, match="closed"):
            device.record([Upload(buffer, 4)])

    def test_two_openings_are_independent(self, driver, device):
        other = driver.open(device.info)
        buffer = to_device(device, random_words(4))
        to_device(other, random_words(4, seed=1))
        other.close()
        assert np.array_equal(from_device(buffer, 4), random_words(4))
