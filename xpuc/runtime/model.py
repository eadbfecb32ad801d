"""A model on a device, and calling it."""

import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from xpuc.format import tensors
from xpuc.format.dtypes import DTYPES, Array
from xpuc.format.manifest import Signature, TensorSpec
from xpuc.format.weights import as_state_dict
from xpuc.runtime.arguments import build_tree, flatten_arguments
from xpuc.runtime.device_tensors import DeviceTensor, TensorStore, residence_of, staying_outputs
from xpuc.runtime.execution.executor import Executor
from xpuc.runtime.leases import Lease, SharedDevice, closed_error
from xpuc.runtime.placement import Placement
from xpuc.support import interrupts
from xpuc.support.errors import XpucError

_Result = TypeVar("_Result")

_shape_of = attrgetter("shape")


class CompiledModel(AbstractContextManager["CompiledModel"]):
    """A model on a device, called like the module that it came from. `load_compiled` makes one.

    Threads may share it; their calls take turns.
    """

    def __init__(self, placement: Placement, shared: SharedDevice | None = None) -> None:
        """`shared` is an opening of the placement's device to join, instead of making one."""
        artifact, candidate, variant = placement.artifact, placement.candidate, placement.variant
        self._device_name = candidate.name
        self._target = variant.target
        self._signatures, self._main = artifact.manifest.signatures, artifact.manifest.main
        self._weights = artifact.manifest.weights
        self._dtypes = {
            entry: [DTYPES[spec.dtype] for spec in signature.inputs]
            for entry, signature in self._signatures.items()
        }
        self._executor: Executor | None = None
        if shared is not None:
            self._shared = shared
            shared.take_turn(self._load, placement)
            return
        with interrupts.held():
            self._shared = SharedDevice(candidate.open())
            self._shared.take_turn(self._load, placement)

    def _load(self, placement: Placement) -> None:
        with interrupts.held():
            self._lease = lease = Lease(self._shared)
            try:
                self._finalizer = weakref.finalize(self, self._shared.abandon, lease)
                self._store = TensorStore(lease)
                self._executor = Executor(lease, placement.artifact, placement.variant, placement.arrays)
                interrupts.allow()
            except BaseException:
                self._release()
                raise

    @property
    def device(self) -> str:
        """The device's name, as `load_compiled` takes it: `level_zero:0`, `vulkan:1`, `cpu`."""
        return self._device_name

    @property
    def target(self) -> str:
        """The target of the variant that runs."""
        return self._target

    @property
    def signature(self) -> Signature:
        return self._signatures[self._main]

    @property
    def entries(self) -> dict[str, Signature]:
        """The signature of each entry point, by name."""
        return dict(self._signatures)

    def entry(
        self, name: str | None = None, *, on_device: bool | Collection[int] = False
    ) -> Callable[..., Any]:
        """An entry point, to be called as the model is. All of them share the weights and the state.

        The default is the one that calling the model runs. With `on_device`, its results are `DeviceTensor`s:
        all of them, or those at the given places in the signature's outputs.
        """
        name = self._main if name is None else name
        if name not in self._signatures:
            raise XpucError(
                f"the model has no entry point {name!r}", f"choose from {', '.join(self._signatures)}"
            )
        staying = staying_outputs(self._signatures[name], on_device)
        return lambda *args, **kwargs: self._call(name, args, kwargs, staying)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model. Results are new torch tensors if any input is one, else new NumPy arrays."""
        return self._call(self._main, args, kwargs)

    def _call(
        self,
        entry: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        staying: Collection[int] = (),
        *,
        has_turn: bool = False,
    ) -> Any:
        signature = self._signatures[entry]
        values = flatten_arguments(signature, args, kwargs)
        views = inputs = values
        for value, dtype in zip(values, self._dtypes[entry], strict=True):
            if type(value) is not np.ndarray or value.dtype is not dtype:
                views = list(map(_view, values, signature.inputs))
                inputs = list(map(_with_dtype, views, self._dtypes[entry], signature.inputs))
                break
        for written, _ in signature.mutations:
            _check_mutable(signature, written, values[written], views)

        if has_turn:
            outputs, symbols = self._run(entry, inputs, staying)
        else:
            outputs, symbols = self._shared.take_turn(self._run, entry, inputs, staying)

        for written, output in signature.mutations:
            if isinstance(view := views[written], np.ndarray):
                tensors.overwrite(values[written], view, np.asarray(outputs[output]))
        if views is not values and any(map(tensors.is_torch, values)):
            outputs = [tensors.to_torch(each) if isinstance(each, np.ndarray) else each for each in outputs]
        return build_tree(signature.result, outputs, symbols)

    def _run(
        self, entry: str, inputs: list[Any], staying: Collection[int]
    ) -> tuple[Sequence[Any], dict[str, int]]:
        executor, shapes = self._open_executor(), tuple(map(_shape_of, inputs))
        if staying or DeviceTensor in map(type, inputs):
            signature = self._signatures[entry]
            plan = executor.plan(entry, shapes, residence_of(signature, inputs, staying))
            return self._store.run(self, executor, plan, signature, inputs)
        if self._store.dropped:
            self._store.free_dropped()
        return executor.run(executor.plan(entry, shapes), inputs)

    def state_dict(self) -> dict[str, Array]:
        """Copies of the parameters and persistent buffers as they are now, under their PyTorch names."""
        return with_executor(self, lambda executor: as_state_dict(self._weights, executor.read_weight))

    def reset(self, *, seed: int | None = None) -> None:
        """Put the buffers that calls update back as they were at load, and restart the random numbers.

        A `seed` takes the place of the one that the model was loaded with.
        """
        with_executor(self, lambda executor: executor.reset(seed))

    def _is_torn(self) -> bool:
        return bool(with_executor(self, lambda executor: executor.state.torn_by))

    def close(self) -> None:
        """Release the device now, rather than when the model is collected."""
        self._shared.take_turn(self._release)

    def _release(self) -> None:
        with interrupts.held():
            self._executor = None
            self._lease.close()
            self._finalizer.detach()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<xpuc.CompiledModel for {self.target} on {self.device}: {self.signature}>"

    def _open_executor(self) -> Executor:
        if self._executor is None or not self._lease.is_open:
            raise closed_error()
        return self._executor


def with_executor(model: CompiledModel, work: Callable[[Executor], _Result]) -> _Result:
    """Call `work` in a turn of the model. It is no method, since it is not for users."""
    return model._shared.take_turn(lambda: work(model._open_executor()))


def is_torn(model: CompiledModel) -> bool:
    """Whether its state is half written, so that it takes no call before a reset."""
    return model._is_torn()


def device_of(model: CompiledModel) -> tuple[str, SharedDevice]:
    """The device that has its results, by name and as it was opened."""
    return model._device_name, model._shared


def _view(value: object, spec: TensorSpec) -> Array | DeviceTensor:
    return value if isinstance(value, DeviceTensor) else tensors.to_array(value, spec.name)


def _with_dtype(array: Array | DeviceTensor, dtype: np.dtype[Any], spec: TensorSpec) -> Array | DeviceTensor:
    """`array` in the host's byte order. Nothing else is converted."""
    if array.dtype == dtype:
        return array
    if isinstance(array, np.ndarray) and array.dtype.name == spec.dtype:
        return array.astype(dtype)
    raise XpucError(
        f"input {spec.name!r} has dtype {array.dtype.name}, but the model takes {spec.dtype}",
        f"convert it to {spec.dtype} first",
    )


def _check_mutable(
    signature: Signature, written: int, value: object, views: Sequence[Array | DeviceTensor]
) -> None:
    name, own = signature.inputs[written].name, views[written]
    if isinstance(own, np.ndarray) and not tensors.can_overwrite(value, own):
        raise XpucError(f"the model writes to its input {name!r}, which is read-only", "pass a writable copy")
    for index, other in enumerate(views):
        # Export traced the inputs as separate tensors, so one would not see a write to the other.
        on_host = isinstance(own, np.ndarray) and isinstance(other, np.ndarray)
        if index != written and (np.shares_memory(own, other) if on_host else own is other):
            twin = signature.inputs[index].name
            raise XpucError(
                f"the model writes to its input {name!r}, which shares memory with {twin!r}",
                "pass a copy for one of them",
            )
