"""A device in host memory whose kernels are Python functions. It holds the runtime to the driver protocol."""

from dataclasses import dataclass, field, replace

import numpy as np

from xpuc import XpucError
from xpuc.runtime.drivers.protocol import Barrier, Copy, DeviceInfo, Dispatch, Download, Upload

INFO = DeviceInfo(
    driver="level_zero",
    index=0,
    name="Fake GPU",
    kind="discrete",
    vendor_id=0x8086,
    device_id=1,
    driver_version="1",
    flavour="kernel",
    features=frozenset({"int8", "int16", "int64", "float16"}),
    subgroup_sizes=frozenset({16}),
    matrix_shapes=frozenset(),
    max_group_size=256,
    local_memory=2**16,
    max_allocation=2**20,
    memory=2**24,
)


def copy(source, result, nbytes):
    result[:nbytes] = source[:nbytes]


def add(left, right, result, n):
    result.view("f4")[:n] = left.view("f4")[:n] + right.view("f4")[:n]


def gather(table, indices, result, fault, rows, n):
    indices = indices.view("i8")[:n]
    if ((indices < 0) | (indices >= rows)).any():
        fault.view("i4")[0] = 1
    result.view("f4")[:n] = table.view("f4")[indices.clip(0, rows - 1)]


KERNELS = {"copy": copy, "add": add, "gather": gather}


class FakeBuffer:
    def __init__(self, nbytes):
        self.data = np.full(nbytes, 0xFF, np.uint8)

    def write(self, data):
        assert data.size and data.dtype == np.uint8 and data.flags.c_contiguous
        self.data[: data.size] = data

    def read(self, into):
        into[:] = self.data[: into.size]

    def close(self):
        assert self.data is not None
        self.data = None


class FakeRecording:
    def __init__(self, device, commands):
        assert commands
        for command in commands:
            if not isinstance(command, Barrier):
                assert min(command.groups) > 0 if isinstance(command, Dispatch) else command.nbytes > 0
        self.device, self.commands, self.closed = device, commands, False

    def run(self, uploads, downloads):
        assert not self.closed and not self.device.closed
        self.device.submissions += 1
        transfers = {Upload: list(uploads), Download: list(downloads)}
        stages = [[]]
        for command in self.commands:
            if isinstance(command, Barrier):
                stages.append([])
            else:
                stages[-1].append(
                    (command, transfers[type(command)].pop(0) if type(command) in transfers else None)
                )
        assert not any(transfers.values())
        # Backwards between barriers, so that a missing one gives a wrong result.
        for stage in stages:
            for command, host in reversed(stage):
                execute(command, host)

    def close(self):
        self.closed = True


def execute(command, host):
    if isinstance(command, Dispatch):
        command.kernel(*(buffer.data for buffer in command.buffers), *command.scalars[:-1])
    elif isinstance(command, Copy):
        copy(command.source.data, command.destination.data, command.nbytes)
    else:
        assert host.shape == (command.nbytes,)
        (command.buffer.write if isinstance(command, Upload) else command.buffer.read)(host)


@dataclass
class FakeDevice:
    info: DeviceInfo
    buffers: list = field(default_factory=list)
    recordings: list = field(default_factory=list)
    submissions: int = 0
    peak: int = 0
    closed: bool = False

    @property
    def used(self):
        return sum(buffer.data.size for buffer in self.buffers if buffer.data is not None)

    def allocate(self, nbytes):
        assert 0 < nbytes <= self.info.max_allocation
        if self.used + nbytes > self.info.memory:
            raise XpucError("out of device memory")
        self.buffers.append(FakeBuffer(nbytes))
        self.peak = max(self.peak, self.used)
        return self.buffers[-1]

    def build(self, sources):
        return [KERNELS[source.entry] for source in sources]

    def record(self, commands):
        self.recordings.append(FakeRecording(self, commands))
        return self.recordings[-1]

    def close(self):
        assert not self.closed
        self.closed = True


class FakeMachine:
    """Stands in for all the drivers."""

    def __init__(self):
        self.infos = [INFO]
        self.opened = []

    @property
    def device(self):
        return self.opened[-1]

    def install(self, *devices):
        """Each device is the fields in which it differs from `INFO`."""
        self.infos = []
        for changes in devices:
            info = replace(INFO, **changes)
            index = sum(other.driver == info.driver for other in self.infos)
            flavour = "shader" if info.driver == "vulkan" else "kernel"
            self.infos.append(replace(info, index=index, flavour=flavour))

    def load_driver(self, name):
        return FakeDriver(self, name)


@dataclass
class FakeDriver:
    machine: FakeMachine
    name: str

    def devices(self):
        infos = [info for info in self.machine.infos if info.driver == self.name]
        if not infos:
            raise XpucError(f"the {self.name} library is missing", "install it")
        return infos

    def open(self, info):
        self.machine.opened.append(FakeDevice(info))
        return self.machine.device
