"""The emulator as a driver."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

from xpuc.compiler.native.zebin import NativeKernel, read_kernels
from xpuc.format.dtypes import HostBytes
from xpuc.format.manifest import Launch
from xpuc.format.sizes import evaluate
from xpuc.runtime.drivers.native import (
    Resource,
    build_all,
    check_allocation,
    check_fits,
    check_transfers,
    expect,
)
from xpuc.runtime.drivers.protocol import (
    Command,
    Copy,
    DeviceInfo,
    Dispatch,
    Download,
    KernelSource,
    PartlyRun,
    TimedRecording,
    Upload,
    timing_error,
)
from xpuc.runtime.execution.memory import FAULT_BYTES
from xpuc.support import interrupts
from xpuc.support.errors import XpucError, warn_once
from xpuc.support.wording import list_some
from xpuc.targets.intel_gpus import LARGEST_BUFFER, VENDOR_ID, family_of, product_name
from xpuc.targets.profiles import Feature
from xpuc.tools.emulator import executor
from xpuc.tools.emulator.decoder import GPUS, Code, Gpu
from xpuc.tools.emulator.executor import Memory, machine
from xpuc.tools.emulator.loader import LoadedKernel
from xpuc.version import __version__

_NOT_YOUR_FAULT = (
    "this is a fault in xpuc, its emulator or Intel's compiler; please report it with the artifact"
)
_MEMORY = 16 * 2**30


class EmulatorDriver:
    def devices(self) -> list[DeviceInfo]:
        if shutil.which("iga64") is None:
            raise XpucError(
                "the emulator needs Intel's disassembler, and there is no iga64 on PATH",
                "it is in Debian's package libigc2-tools; docs/guide/emulator.md has other ways to get it",
            )
        return [_describe(index, gpu) for index, gpu in enumerate(GPUS)]

    def open(self, info: DeviceInfo) -> "EmulatedDevice":
        executor.load_executor()
        return EmulatedDevice(info)


def _describe(index: int, gpu: Gpu) -> DeviceInfo:
    family = family_of(VENDOR_ID, gpu.device_id)
    assert family and family.matrix
    features: set[Feature] = {"float16", "int8", "int16", "int64"}
    return DeviceInfo(
        driver="emulator",
        index=index,
        name=f"emulated {product_name(VENDOR_ID, gpu.device_id, '')}",
        kind="discrete",
        vendor_id=VENDOR_ID,
        device_id=gpu.device_id,
        driver_version=__version__,
        flavour="kernel",
        features=frozenset(features | {"float64"} if family.fp64 else features),
        subgroup_sizes=gpu.subgroup_sizes,
        matrix_shapes=frozenset({family.matrix}),
        max_group_size=family.max_group_size,
        local_memory=family.local_kib * 2**10,
        max_allocation=LARGEST_BUFFER,
        memory=_MEMORY,
        emulates=family.name,
    )


class EmulatedDevice(Resource):
    def __init__(self, info: DeviceInfo) -> None:
        super().__init__()
        self.info = info
        self.counted: list[tuple[Dispatch, Counter[str]]] | None = None

    def allocate(self, nbytes: int) -> "EmulatedBuffer":
        check_allocation(nbytes, self.info)
        return EmulatedBuffer(self, nbytes)

    def build(self, sources: Sequence[KernelSource]) -> list["EmulatedKernel"]:
        self.check_open()
        kernels_of = cache(read_kernels)

        def load(source: KernelSource) -> EmulatedKernel:
            native = source.native and kernels_of(bytes(source.native.binary)).get(source.native.entry)
            if not native:
                raise XpucError("its native binary is missing or damaged", "compile the model again")
            return EmulatedKernel(self, source, native)

        return list(build_all(load, sources, self.info))

    def record(self, commands: Sequence[Command]) -> "EmulatedRecording":
        return EmulatedRecording(self, commands)

    def record_timed(self, commands: Sequence[Command]) -> TimedRecording:
        raise timing_error()


class EmulatedBuffer(Resource):
    def __init__(self, device: EmulatedDevice, nbytes: int) -> None:
        self.memory = Memory.fresh(nbytes)
        self.last_user = "any kernel"
        super().__init__(device)
        self.on_close(partial(delattr, self, "memory"))

    def write(self, data: HostBytes) -> None:
        self.check_fits(data.size)
        self.memory.data[: data.size] = data
        self.memory.unknown[: data.size] = 0

    def read(self, into: HostBytes) -> None:
        self.check_fits(into.size)
        into[:] = self.memory.data[: into.size]

    def copy_from(self, source: "EmulatedBuffer", nbytes: int) -> None:
        self.memory.data[:nbytes] = source.memory.data[:nbytes]
        self.memory.unknown[:nbytes] = source.memory.unknown[:nbytes]
        self.last_user = source.last_user

    def check_fits(self, nbytes: int) -> None:
        self.check_open()
        check_fits(nbytes, self.memory.data.size)

    def check_written(self, nbytes: int) -> None:
        unknown = self.memory.unknown[:nbytes]
        if unknown.any():
            raise PartlyRun(
                f"a result is unwritten memory: {(unknown != 0).sum():,} of its {nbytes:,} bytes, "
                f"from byte {unknown.argmax():,}, were not written by {self.last_user}",
                _NOT_YOUR_FAULT,
            )


class EmulatedKernel(Resource):
    def __init__(self, device: EmulatedDevice, source: KernelSource, native: NativeKernel) -> None:
        self._name = source.name
        self._loaded = LoadedKernel(native, source.group_size, GPUS[device.info.index])
        super().__init__(device)

    def run(self, dispatch: Dispatch) -> Counter[str]:
        """Gives how many instructions ran, how many were dpas, and the bytes of each kind of message."""
        buffers, code = [expect(EmulatedBuffer, buffer) for buffer in dispatch.buffers], self._loaded.code
        with _confined(dispatch, [buffer.memory for buffer in buffers]) as memories:
            report = executor.run(self._loaded.launch(memories, dispatch.scalars, dispatch.groups))
        if report.fault:
            raise PartlyRun(describe_fault(report.fault, self._name, code, dispatch.launch), _NOT_YOUR_FAULT)
        if report.stray_load:
            warn_once(f"xpuc: {describe_fault(report.stray_load, self._name, code, dispatch.launch)}")
        for buffer in buffers:
            buffer.last_user = describe_kernel(self._name, dispatch.launch)

        counts = Counter(instructions=int(report.executions.sum()), dpas=0)
        for kind, numbers in code.by_kind.items():
            counts[kind] = int((report.executions if kind == "dpas" else report.nbytes)[numbers].sum())
        return counts


@contextmanager
def _confined(dispatch: Dispatch, memories: list[Memory]) -> Iterator[list[Memory]]:
    """The memories with only the launch's results writable, and those unwritten at its start.

    A buffer holds one temporary after another, so its size and its old contents would hide most faults.
    """
    launch = dispatch.launch
    if launch is None or not launch.writes:
        yield memories
        return
    by_index = dict(zip(launch.buffers, memories, strict=True))
    limits = {index: evaluate(size, dispatch.symbols) for index, size in launch.writes}
    fresh = [by_index[index] for index in limits if launch.buffers.count(index) == 1]
    for memory in fresh if dispatch.is_first_slice else ():
        memory.unknown[:] = 0xFF
    # What follows the results is the fault flag.
    has_flag = launch.buffers[-1] not in limits
    limits.setdefault(launch.buffers[-1], FAULT_BYTES)
    yield [
        replace(by_index[index], writable=min(limits.get(index, 0), by_index[index].writable))
        for index in launch.buffers
    ]
    # After a bad index a kernel need not write its results, since the call gives none.
    for memory in fresh if has_flag and memories[-1].data[:FAULT_BYTES].any() else ():
        memory.unknown[:] = 0


class EmulatedRecording(Resource):
    def __init__(self, device: EmulatedDevice, commands: Sequence[Command]) -> None:
        super().__init__(device)
        self._device, self._commands = device, list(commands)
        with self.closing_on_error():
            for command in commands:
                if isinstance(command, Dispatch):
                    self.depend_on(expect(EmulatedKernel, command.kernel))
                    for buffer in command.buffers:
                        self.depend_on(expect(EmulatedBuffer, buffer))
                elif isinstance(command, Upload | Download | Copy):
                    for buffer in (
                        (command.source, command.destination)
                        if isinstance(command, Copy)
                        else (command.buffer,)
                    ):
                        self.depend_on(own := expect(EmulatedBuffer, buffer))
                        own.check_fits(command.nbytes)

    def run(self, uploads: Sequence[HostBytes], downloads: Sequence[HostBytes]) -> None:
        self.check_open()
        for kind, arrays in (Upload, uploads), (Download, downloads):
            check_transfers(arrays, [each.nbytes for each in self._commands if isinstance(each, kind)])
        with interrupts.finishing("the emulator's submission"):
            try:
                self._replay(iter(uploads), iter(downloads))
            except KeyboardInterrupt as interrupt:
                raise PartlyRun("the emulator was stopped in the middle of a kernel") from interrupt

    def _replay(self, uploading: Iterator[HostBytes], downloading: Iterator[HostBytes]) -> None:
        for command in self._commands:
            match command:
                case Upload(buffer):
                    buffer.write(next(uploading))
                case Download(buffer, nbytes):
                    expect(EmulatedBuffer, buffer).check_written(nbytes)
                    buffer.read(next(downloading))
                case Copy(source, destination, nbytes):
                    expect(EmulatedBuffer, destination).copy_from(expect(EmulatedBuffer, source), nbytes)
                case Dispatch(kernel):
                    counts = expect(EmulatedKernel, kernel).run(command)
                    if self._device.counted is not None:
                        self._device.counted.append((command, counts))


# What the executor found wrong with a kernel, in words.

_MEMORIES = {
    machine.LOCAL: "local memory",
    machine.SCRATCH: "scratch memory",
    machine.PAYLOAD: "its arguments",
}
_SEVERAL_THREADS = 0xFF


def describe_fault(fault: Any, kernel: str, code: Code, launch: Launch | None) -> str:
    return (
        f"{describe_kernel(kernel, launch)} {_what(fault, code.texts[fault.instruction])}\n"
        f"  in thread {fault.thread} of work-group {fault.group}, "
        f"at instruction {fault.instruction}: {code.texts[fault.instruction]}"
    )


def describe_kernel(kernel: str, launch: Launch | None) -> str:
    """With the operators and the lines of the model that this launch of it computes."""
    operators, sources = (launch.operators, launch.sources) if launch else ((), ())
    origin = " at ".join(list_some(names) for names in (operators, sources) if names)
    return f"the kernel {kernel} ({origin})" if origin else f"the kernel {kernel}"


def _what(fault: Any, instruction: str) -> str:
    memory = _MEMORIES.get(fault.space, "a buffer")
    access = f"bytes {fault.offset:,} to {fault.end - 1:,} of {memory}"
    rival = "other threads" if fault.other_thread == _SEVERAL_THREADS else f"thread {fault.other_thread - 1}"
    name = next(word for word in instruction.split() if not word.startswith("("))
    surface = "has a 2D block whose surface"
    return {
        machine.UNKNOWN_INSTRUCTION: f"has an instruction that the emulator does not know, {name}",
        machine.STORE_OUT_OF_BOUNDS: f"stores out of bounds, to {access}, and may write {fault.size:,}",
        machine.LOAD_OUT_OF_BOUNDS: f"loads out of bounds, from {access}, which has {fault.size:,}",
        machine.MISALIGNED: f"reaches {access} with a message that must start at a multiple of {fault.size}",
        machine.SURFACE_BASE: f"{surface} starts {fault.offset} bytes past a multiple of 64",
        machine.SURFACE_WIDTH: f"{surface} is {fault.offset:,} bytes wide, not 64 to 2^24 in whole words",
        machine.SURFACE_HEIGHT: f"{surface} has {fault.offset:,} rows, not 1 to 2^24",
        machine.SURFACE_PITCH: (
            f"{surface} has a pitch of {fault.offset:,} bytes, not a multiple of 16 from its width to 2^24"
        ),
        machine.BLOCK_X: f"has a 2D block at the column {fault.offset:,}, which does not start a word",
        machine.BLOCK_SHAPE: "has a 2D block of a shape that the hardware lacks",
        machine.PARTIAL_SUBGROUP: "has a 2D block that is not for a whole sub-group of 16",
        machine.UNPAIRED: "waits at a dpasw that the other thread of its pair does not reach",
        machine.RACE: f"has a race: {rival} used {access} too, with no barrier between",
        machine.DEPENDS_ON_UNWRITTEN: "has a result that depends on unwritten memory",
        machine.BARRIER_SKIPPED: "waits at a barrier that other threads never reach",
        machine.ENDLESS: "does not end",
        machine.NO_HOST_MEMORY: "needs more memory than the host has",
    }[fault.kind]
