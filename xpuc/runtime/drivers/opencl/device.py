"""An open OpenCL device: its buffers, kernels and recordings."""

import ctypes
import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from ctypes import byref, c_char_p, c_int32, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from functools import cached_property, partial
from operator import length_hint
from typing import Any

import numpy as np

from xpuc.format.dtypes import Array, HostBytes
from xpuc.format.spirv import Op, instructions
from xpuc.runtime.drivers.native import (
    Resource,
    address_of,
    build_all,
    check_allocation,
    check_fits,
    check_transfers,
    expect,
    spans_of,
)
from xpuc.runtime.drivers.opencl import api as cl
from xpuc.runtime.drivers.opencl import player
from xpuc.runtime.drivers.protocol import (
    Barrier,
    Command,
    Copy,
    DeviceBuffer,
    DeviceInfo,
    DeviceKernel,
    Dispatch,
    Download,
    KernelSource,
    Loan,
    PartlyRun,
    Recording,
    TimedRecording,
    Upload,
)
from xpuc.support.cache import CacheEntry
from xpuc.support.errors import XpucError


class ProgramBuilder:
    def __init__(
        self, api: cl.Api, context: c_void_p, device: c_void_p, info: DeviceInfo, options: bytes
    ) -> None:
        self._api = api
        self._context = context
        self._device = device
        self._info, self._options = info, options
        self._identity = (*info.identity, *_processor_settings(api, device))

    def build(self, spirv: bytes, owner: Resource, *, as_function: bool = False) -> c_void_p:
        """A built program, which is released with `owner`."""
        options = self._options + _safe_options(spirv, self._info)
        entry = CacheEntry(*self._identity, options, spirv, *[player.CONVENTION] * as_function)
        if binary := entry.read():
            with suppress(XpucError):
                return self._from_binary(owner, options, binary)
        if as_function:
            # Intel's CPU runtime keeps megabytes of its compiler's state with a program that it has compiled.
            with closing(Resource()) as brief:
                binary = self._binary_of(self._from_spirv(brief, options, player.as_function(spirv)))
            entry.write(binary)
            return self._from_binary(owner, options, binary)
        program = self._from_spirv(owner, options, spirv)
        with suppress(XpucError):
            entry.write(self._binary_of(program))
        return program

    def _from_spirv(self, owner: Resource, options: bytes, spirv: bytes) -> c_void_p:
        return self._create(owner, options, "clCreateProgramWithIL", spirv, len(spirv))

    def _from_binary(self, owner: Resource, options: bytes, binary: bytes) -> c_void_p:
        code = (byref(c_size_t(len(binary))), byref(c_char_p(binary)))
        return self._create(owner, options, "clCreateProgramWithBinary", 1, byref(self._device), *code, None)

    def _create(self, owner: Resource, options: bytes, function: str, *arguments: object) -> c_void_p:
        program = self._api.create(function, self._context, *arguments)
        owner.on_close(partial(self._api.functions[cl.RELEASES[function]], program))
        try:
            self._api.call("clBuildProgram", program, 0, None, options, None, None)
        except XpucError as error:
            log = self._api.query_text(
                "clGetProgramBuildInfo", program, self._device, cl.CL_PROGRAM_BUILD_LOG
            )
            raise XpucError(f"{error.message}\n{log}".strip(), error.hint) from None
        return program

    def _binary_of(self, program: c_void_p) -> bytes:
        size = c_size_t()
        self._api.call(
            "clGetProgramInfo", program, cl.CL_PROGRAM_BINARY_SIZES, sizeof(size), byref(size), None
        )
        binary = ctypes.create_string_buffer(size.value)
        place = c_void_p(ctypes.addressof(binary))
        self._api.call("clGetProgramInfo", program, cl.CL_PROGRAM_BINARIES, sizeof(place), byref(place), None)
        return binary.raw


def _processor_settings(api: cl.Api, device: c_void_p) -> list[bytes | str]:
    """Virtual machines give one name to processors with different vectors, and variables steer the build."""
    width = api.query("clGetDeviceInfo", device, cl.CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT)
    variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("CL_CONFIG_")]
    return [width, *sorted(variables)]


def _safe_options(spirv: bytes, info: DeviceInfo) -> bytes:
    """What to add to a module's build options. The kernels of the target `cpu` have no barriers.

    Intel's CPU runtime takes the negation of a float to be the same in all work-items, and so keeps only one
    of its values across a barrier. Kernels hold no negation, but its optimizer makes them out of `x * -1`.
    """
    is_exposed = info.kind == "cpu" and any(each.opcode == Op.ControlBarrier for each in instructions(spirv))
    return b" -cl-opt-disable" if is_exposed else b""


_NO_EVENTS = (0, None, None)
_FIRST_LOAN = -(2**62)
"""Until a script is finished, it names each loan by a number from here down, which no other word can be."""
_BRIEF = 2**23
"""Multiply-adds that the calling thread does in about the time that it takes to wake others and wait."""
_SMALL_TRANSFER = 2**18
_memmove = ctypes.cast(ctypes.memmove, ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_size_t))
"""Without a result, which a recording would take for an error."""


class OpenCLDevice(Resource):
    def __init__(self, api: cl.Api, handle: c_void_p, info: DeviceInfo, build_options: bytes) -> None:
        super().__init__()
        self.api = api
        self.handle = handle
        self.info = info
        self._player: c_void_p | None = None
        with self.closing_on_error():
            self.context = self.create(self, "clCreateContext", None, 1, byref(handle), None, None)
            self.queue = self.create_queue(self)
            self.programs = ProgramBuilder(api, self.context, handle, info, build_options)

    def allocate(self, nbytes: int) -> DeviceBuffer:
        check_allocation(nbytes, self.info)
        return OpenCLBuffer(self, nbytes)

    def build(self, sources: Sequence[KernelSource]) -> list[DeviceKernel]:
        self.check_open()
        return list(build_all(partial(OpenCLKernel, self), sources, self.info))

    def record(self, commands: Sequence[Command]) -> Recording:
        return OpenCLRecording(self, commands)

    def record_timed(self, commands: Sequence[Command]) -> TimedRecording:
        return OpenCLTimedRecording(self, commands)

    def create(self, owner: Resource, function: str, *arguments: object) -> c_void_p:
        """A new OpenCL object, which is released with `owner`."""
        handle = self.api.create(function, *arguments)
        owner.on_close(partial(self.api.functions[cl.RELEASES[function]], handle))
        return handle

    @cached_property
    def local_queue(self) -> c_void_p:
        """On Intel's CPU runtime: one whose commands run on the calling thread."""
        return self.create_queue(self, cl.CL_QUEUE_THREAD_LOCAL_EXEC_ENABLE_INTEL)

    def create_queue(self, owner: Resource, properties: int = 0) -> c_void_p:
        if self.info.threads == 1:
            # Otherwise a second thread would spin beside the one that works.
            properties |= cl.CL_QUEUE_THREAD_LOCAL_EXEC_ENABLE_INTEL
        listed = (c_uint64 * 3)(cl.CL_QUEUE_PROPERTIES, properties)
        return self.create(owner, "clCreateCommandQueueWithProperties", self.context, self.handle, listed)

    def instantiate(self, owner: Resource, program: c_void_p, entry: bytes, *arguments: Any) -> c_void_p:
        """A kernel object of its own, since arguments are the object's state."""
        instance = self.create(owner, "clCreateKernel", program, entry)
        for index, argument in enumerate(arguments):
            self.api.call("clSetKernelArg", instance, index, sizeof(argument), byref(argument))
        return instance

    @cached_property
    def player_function(self) -> Callable[..., Any]:
        """For the calling thread to run by itself, which saves a small model most of a call's time."""
        kernel = OpenCLKernel(self, KernelSource(player.read_module(), player.ENTRY.decode(), 1))
        return ctypes.CFUNCTYPE(None, c_void_p, c_int64)(kernel.address)

    def player_program(self) -> c_void_p:
        self._player = self._player or self.programs.build(player.read_module(), self)
        return self._player


class OpenCLBuffer(Resource):
    def __init__(self, device: OpenCLDevice, nbytes: int) -> None:
        super().__init__(device)
        self.nbytes = nbytes
        self._device = device
        with self.closing_on_error():
            # OpenCL has no empty buffers.
            size = max(nbytes, 1)
            self.handle = device.create(
                self, "clCreateBuffer", device.context, cl.CL_MEM_READ_WRITE, size, None
            )

    @cached_property
    def address(self) -> int:
        """On Intel's CPU runtime, whose kernels and mappings see the same memory."""
        api, queue, span = self._device.api, self._device.queue, (0, 1)
        mapping = api.create(
            "clEnqueueMapBuffer", queue, self.handle, cl.CL_TRUE, cl.CL_MAP_READ, *span, *_NO_EVENTS
        )
        api.call("clEnqueueUnmapMemObject", queue, self.handle, mapping, *_NO_EVENTS)
        return mapping.value or 0

    def write(self, data: HostBytes) -> None:
        self._transfer("clEnqueueWriteBuffer", data)
        # A blocking write has only taken the data when it returns, and a recording may use another queue.
        self._device.api.call("clFinish", self._device.queue)

    def read(self, into: HostBytes) -> None:
        self._transfer("clEnqueueReadBuffer", into)

    def _transfer(self, function: str, host: HostBytes) -> None:
        self.check_open()
        check_fits(host.nbytes, self.nbytes)
        if host.nbytes:
            span = (0, host.nbytes, address_of(host))
            self._device.api.call(function, self._device.queue, self.handle, cl.CL_TRUE, *span, *_NO_EVENTS)


class OpenCLKernel(Resource):
    def __init__(self, device: OpenCLDevice, source: KernelSource) -> None:
        super().__init__(device)
        self.group_size = source.group_size
        self.entry = source.entry.encode()
        self.borrows = self.is_function = device.info.threads is not None and player.is_playable(source.spirv)
        self._device = device
        with self.closing_on_error():
            self.program = device.programs.build(source.spirv, self, as_function=self.is_function)

    @cached_property
    def address(self) -> int:
        """Of a kernel that was built as a function."""
        device, address, one = self._device, np.zeros(1, np.int64), byref(c_size_t(1))
        with closing(OpenCLBuffer(device, address.nbytes)) as buffer:
            instance = device.instantiate(buffer, self.program, self.entry, buffer.handle)
            device.api.call("clEnqueueNDRangeKernel", device.queue, instance, 1, None, one, one, *_NO_EVENTS)
            buffer.read(address.view(np.uint8))
        return int(address[0])


class OpenCLRecording(Resource):
    """Calls with their arguments bound. The queue is in order, so a barrier needs no call.

    Kernels that were built as functions are gathered in a script, and launched together by the player.
    Replaying a `cl_khr_command_buffer` would cost as much as launching each.
    """

    def __init__(self, device: OpenCLDevice, commands: Sequence[Command]) -> None:
        super().__init__(device)
        self._device = device
        self._calls: list[partial[int]] = []
        self._upload_sizes = [command.nbytes for command in commands if isinstance(command, Upload)]
        self._download_sizes = [command.nbytes for command in commands if isinstance(command, Download)]
        self._upload_addresses: list[c_void_p] = []
        self._download_addresses: list[c_void_p] = []
        self._script = player.Script()
        self._played: list[tuple[Array, Array]] = []
        self._loans: dict[Loan, int] = {}
        self._lent: list[tuple[c_int64, Loan, int]] = []
        """A word of a script, the loan whose address it holds, and the address of that loan's own buffer."""
        is_brief = sum(each.work for each in commands if isinstance(each, Dispatch)) < _BRIEF
        self._threads = device.info.threads and (1 if is_brief else device.info.threads)
        with self.closing_on_error():
            self._queue = self._choose_queue()
            self._needs_no_queue = (
                is_brief
                and self._threads == 1
                and self._queue is device.local_queue
                and all(map(_runs_on_host, commands))
            )
            self._finish = partial(device.api.functions["clFinish"], self._queue)
            for command in commands:
                self._add(command)
            self._play()

    def run(self, uploads: Sequence[HostBytes], downloads: Sequence[HostBytes]) -> None:
        self.check_open()
        check_transfers(uploads, self._upload_sizes)
        check_transfers(downloads, self._download_sizes)
        for address, host in zip(self._upload_addresses, uploads, strict=True):
            address.value = address_of(host)
        for address, host in zip(self._download_addresses, downloads, strict=True):
            address.value = address_of(host)
        for _, counts in self._played:
            counts.fill(0)
        for word, loan, own in self._lent:
            word.value = loan.address or own
        calls = iter(self._calls)
        try:
            # The loop is in C, where Ctrl-C cannot strike between two commands. It ends at the first error.
            status = next(filter(None, map(partial.__call__, calls)), 0)
        finally:
            # Also after an error or an interrupt: the queue holds addresses in the caller's arrays.
            outcome = self._finish()
        if status:
            place = len(self._calls) - length_hint(calls) - 1
            error = cl.failure(status, self._calls[place].func.__name__)
            raise PartlyRun(error.message, error.hint) if place else error
        if outcome:
            error = cl.failure(outcome, "clFinish")
            raise PartlyRun(error.message, error.hint)

    def _choose_queue(self) -> c_void_p:
        return self._device.local_queue if self._threads == 1 else self._device.queue

    def _next_event(self) -> object:
        """Where a dispatch leaves its event."""
        return None

    def _add(self, command: Command) -> None:
        if isinstance(command, Dispatch):
            self._add_dispatch(command)
        elif isinstance(command, Barrier):
            self._script.barrier()
        elif isinstance(command, Upload):
            self._upload_addresses.append(self._add_transfer("clEnqueueWriteBuffer", command))
        elif isinstance(command, Download):
            self._download_addresses.append(self._add_transfer("clEnqueueReadBuffer", command))
        elif isinstance(command, Copy):
            source = self._use(command.source, command.nbytes)
            destination = self._use(command.destination, command.nbytes)
            if self._needs_no_queue:
                self._move(destination.address, source.address, command.nbytes)
            else:
                self._enqueue("clEnqueueCopyBuffer", source.handle, destination.handle, 0, 0, command.nbytes)

    def _add_dispatch(self, dispatch: Dispatch) -> None:
        kernel = self.use(OpenCLKernel, dispatch.kernel)
        if kernel.is_function:
            addresses = map(self._address_of, dispatch.buffers)
            self._script.add(kernel.address, [*addresses, *dispatch.scalars], dispatch.groups)
        else:
            arguments = [
                *(self._use(each).handle for each in dispatch.buffers),
                *map(c_int32, dispatch.scalars),
            ]
            instance = self._device.instantiate(self, kernel.program, kernel.entry, *arguments)
            self._launch(instance, dispatch.groups, kernel.group_size)

    def _address_of(self, buffer: DeviceBuffer | Loan) -> int:
        if isinstance(buffer, Loan):
            return self._loans.setdefault(buffer, _FIRST_LOAN - len(self._loans))
        return self.use(OpenCLBuffer, buffer).address

    def _play(self) -> None:
        """Launch the dispatches that the script has gathered."""
        if not self._script.widest:
            return
        device, script, self._script = self._device, self._script, player.Script()
        threads = min(self._threads or 1, script.widest)
        words, counts = script.finish(), player.make_counts(threads)
        self._played.append((words, counts))
        loans = list(self._loans)
        for place in np.flatnonzero(words <= _FIRST_LOAN):
            loan = loans[_FIRST_LOAN - words[place]]
            self._lent.append(
                (c_int64.from_address(words[place:].ctypes.data), loan, self._use(loan.buffer).address)
            )
        arguments = (words.ctypes.data, counts.ctypes.data, player.yield_address(), threads)
        if self._needs_no_queue:
            self._calls.append(partial(device.player_function, (c_int64 * 6)(*arguments), 0))
            return
        instance = device.instantiate(self, device.player_program(), player.ENTRY, *map(c_int64, arguments))
        self._launch(instance, (threads, 1, 1), 1)

    def _launch(self, instance: c_void_p, groups: tuple[int, int, int], group_size: int) -> None:
        x, y, z = groups
        items, group = (c_size_t * 3)(x * group_size, y, z), (c_size_t * 3)(group_size, 1, 1)
        self._enqueue("clEnqueueNDRangeKernel", instance, 3, None, items, group, event=self._next_event())

    def _add_transfer(self, function: str, transfer: Upload | Download) -> c_void_p:
        """Returns the host address, for each run to set."""
        address = c_void_p()
        buffer = self._use(transfer.buffer, transfer.nbytes)
        if not self._needs_no_queue:
            self._enqueue(function, buffer.handle, cl.CL_FALSE, 0, transfer.nbytes, address)
        elif isinstance(transfer, Upload):
            self._move(buffer.address, address, transfer.nbytes)
        else:
            self._move(address, buffer.address, transfer.nbytes)
        return address

    def _move(self, destination: int | c_void_p, source: int | c_void_p, nbytes: int) -> None:
        self._play()
        self._calls.append(partial(_memmove, destination, source, nbytes))

    def _enqueue(self, function: str, *arguments: object, event: object = None) -> None:
        self._play()
        call = self._device.api.functions[function]
        self._calls.append(partial(call, self._queue, *arguments, 0, None, event))

    def _use(self, value: DeviceBuffer | Loan, nbytes: int = 0) -> OpenCLBuffer:
        buffer = self.use(OpenCLBuffer, value)
        check_fits(nbytes, buffer.nbytes)
        return buffer


def _runs_on_host(command: Command) -> bool:
    """Whether the calling thread can do it by itself, and would do so about as fast as a queue."""
    if isinstance(command, Dispatch):
        return expect(OpenCLKernel, command.kernel).is_function
    return isinstance(command, Barrier) or command.nbytes <= _SMALL_TRANSFER


class OpenCLTimedRecording(OpenCLRecording):
    """Profiling is a property of a queue, and slows it, so this has one of its own."""

    def __init__(self, device: OpenCLDevice, commands: Sequence[Command]) -> None:
        self._events: list[c_void_p] = []
        super().__init__(device, commands)
        self.on_close(self._release_events)

    def run(self, uploads: Sequence[HostBytes], downloads: Sequence[HostBytes]) -> None:
        self.check_open()
        self._release_events()
        super().run(uploads, downloads)

    def spans(self) -> list[tuple[float, float]]:
        self.check_open()
        ticks, tick = [], c_uint64()
        for event in self._events:
            for edge in (cl.CL_PROFILING_COMMAND_START, cl.CL_PROFILING_COMMAND_END):
                self._device.api.call("clGetEventProfilingInfo", event, edge, sizeof(tick), byref(tick), None)
                ticks.append(tick.value)
        return spans_of(ticks, bits=64, period=1)

    def _choose_queue(self) -> c_void_p:
        return self._device.create_queue(self, cl.CL_QUEUE_PROFILING_ENABLE)

    def _add_dispatch(self, dispatch: Dispatch) -> None:
        super()._add_dispatch(dispatch)
        self._play()

    def _next_event(self) -> object:
        self._events.append(c_void_p())
        return byref(self._events[-1])

    def _release_events(self) -> None:
        for event in filter(None, self._events):
            self._device.api.functions["clReleaseEvent"](event)
            event.value = None
