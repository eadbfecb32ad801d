"""Results that stay on the device."""

import weakref
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from xpuc.format.dtypes import DTYPES, Array, as_bytes, count_bytes
from xpuc.format.manifest import Signature
from xpuc.format.sizes import Symbols
from xpuc.format.symbols import Shape
from xpuc.runtime.drivers.protocol import DeviceBuffer
from xpuc.runtime.execution.executor import Executor
from xpuc.runtime.execution.recorder import Outputs, Plan, Residence
from xpuc.runtime.leases import Lease
from xpuc.support import interrupts
from xpuc.support.errors import XpucError

_HOST_HINT = "pass its .numpy(), or load the one model with device=<the other model>"


class DeviceTensor:
    """A result in device memory, to pass to another call. It lasts until its model is closed."""

    def __init__(self, model: object, lease: Lease, buffer: DeviceBuffer, shape: Shape, dtype: str) -> None:
        self._model = model  # If it were collected, it would close the lease.
        self._lease, self._buffer = lease, buffer
        self._shape, self._dtype = shape, dtype

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self._dtype]

    @property
    def nbytes(self) -> int:
        return count_bytes(self._dtype, self._shape)

    def numpy(self) -> Array:
        """A copy in host memory."""
        return self._lease.shared.take_turn(self._read)

    def _read(self) -> Array:
        buffer = _buffer_of(self, self._lease, "the tensor")
        array = np.empty(self.shape, self.dtype)
        if array.size:
            buffer.read(as_bytes(array))
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a DeviceTensor cannot become an array without a copy")
        return self.numpy().astype(dtype or self.dtype, copy=False)

    def __repr__(self) -> str:
        return f"<xpuc.DeviceTensor {self.dtype.name}{list(self.shape)}>"


def _buffer_of(tensor: DeviceTensor, lease: Lease, name: str) -> DeviceBuffer:
    """The tensor's buffer, if the model that holds `lease` may use it."""
    if tensor._lease.shared is not lease.shared:
        raise XpucError(f"{name} comes from a model that was loaded apart from this one", _HOST_HINT)
    if not tensor._lease.is_open:
        raise XpucError(f"{name} is gone, because its model is closed", "call .numpy() before closing it")
    return tensor._buffer


def staying_outputs(signature: Signature, on_device: bool | Collection[int]) -> frozenset[int]:
    """The indices of the outputs that `on_device` asks to keep on the device."""
    places = range(len(signature.outputs))
    if not isinstance(on_device, Collection):
        return frozenset(places if on_device else ())
    if not all(place in places for place in on_device):
        raise XpucError(
            f"on_device cannot be {on_device!r}", f"pass True, or places of outputs, below {len(places)}"
        )
    return frozenset(on_device)


def residence_of(
    signature: Signature, inputs: Sequence[Array | DeviceTensor], staying: Collection[int]
) -> Residence:
    """Which of a call's tensors are on the device. A mutated input's new value stays with it."""
    resident = tuple(place for place, each in enumerate(inputs) if isinstance(each, DeviceTensor))
    stays = {output: written in resident for written, output in signature.mutations}
    return Residence(resident, tuple(i for i in range(len(signature.outputs)) if stays.get(i, i in staying)))


class TensorStore:
    """Makes a model's calls with device tensors. A loop that drops them gets the same buffers again."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._given: dict[weakref.ref[DeviceTensor], tuple[int, DeviceBuffer]] = {}
        self.dropped: deque[weakref.ref[DeviceTensor]] = deque()

    def run(
        self,
        model: object,
        executor: Executor,
        plan: Plan,
        signature: Signature,
        inputs: Sequence[Array | DeviceTensor],
    ) -> tuple[list[Array | DeviceTensor], Symbols]:
        """Make one call. The caller has its turn on the device."""
        given = {place: each for place, each in enumerate(inputs) if isinstance(each, DeviceTensor)}
        buffers = {
            place: _buffer_of(each, self._lease, f"input {signature.inputs[place].name!r}")
            for place, each in given.items()
        }
        kept = {output: given[written] for written, output in signature.mutations if written in given}

        def prepare(outputs: Outputs) -> None:
            kept.update(self._make(model, {i: outputs[i] for i in plan.residence.outputs if i not in kept}))

        with interrupts.held():
            executor.copy_in(plan, buffers, [each.nbytes for each in inputs])
            on_host = [each for each in inputs if isinstance(each, np.ndarray)]
            arrays, symbols = executor.run(plan, on_host, prepare)
            executor.copy_out(plan, {place: (each._buffer, each.nbytes) for place, each in kept.items()})
        downloaded = iter(arrays)
        return [kept[i] if i in kept else next(downloaded) for i in range(len(signature.outputs))], symbols

    def free_dropped(self) -> None:
        with interrupts.held():
            while self.dropped:
                self._given.pop(self.dropped.pop())[1].close()

    def _make(self, model: object, wanted: Mapping[int, tuple[Shape, str]]) -> dict[int, DeviceTensor]:
        """New tensors, in dropped buffers where the size fits. The other dropped buffers are freed."""
        needing: dict[int, list[int]] = {}
        for key, (shape, dtype) in wanted.items():
            needing.setdefault(count_bytes(dtype, shape), []).append(key)
        tensors = {}

        def give(nbytes: int, buffer: DeviceBuffer) -> None:
            key = needing[nbytes].pop()
            tensors[key] = DeviceTensor(model, self._lease, buffer, *wanted[key])
            # A callback in Python would swallow a Ctrl-C that struck in it.
            self._given[weakref.ref(tensors[key], self.dropped.append)] = (nbytes, buffer)

        while self.dropped:
            nbytes, buffer = self._given.pop(self.dropped.pop())
            if needing.get(nbytes):
                give(nbytes, buffer)
            else:
                buffer.close()
        for nbytes, keys in needing.items():
            while keys:
                give(nbytes, self._lease.allocate(max(nbytes, 1)))
        return tensors
