"""Values that are known when compiling, as Python reads them or as they decide a size.

Export's tensors have no values. So what a model computes from its constants alone is also computed on real
tensors, and a read is answered from those. The program then holds only for the weights behind the answers.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.types import py_sym_types
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from xpuc.compiler.frontend.capture.data_access import is_data_access
from xpuc.compiler.frontend.primitives import expand_codes

aten = torch.ops.aten

_MOST_ELEMENTS = 2**20
"""Larger tensors count as unknown, which bounds the time and the memory that this takes."""


def _named(*names: str) -> set[Any]:
    return {getattr(owner, name) for owner in (torch, Tensor) for name in names if hasattr(owner, name)}


_NEEDING_VALUES = _named(
    *("item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"),
    *("is_nonzero", "equal", "allclose", "nonzero", "argwhere", "unique", "unique_consecutive", "bincount"),
)
_SELECTING, _REPEATING = _named("masked_select"), _named("repeat_interleave")
_SUBSCRIPTS = (Tensor.__getitem__, Tensor.__setitem__)


@dataclass
class Constants:
    """Which real tensors a trace may take the values of, and which it has."""

    is_unchanged: Callable[[Tensor], bool]
    read: set[Tensor] = field(default_factory=set)

    def __contains__(self, tensor: Tensor) -> bool:
        """What is learnt is left to the run, so that other weights can take its place."""
        return (
            _is_plain(tensor) and not tensor.requires_grad and _is_small(tensor) and self.is_unchanged(tensor)
        )


@dataclass(frozen=True)
class _Known:
    value: Tensor
    lead: int
    """Of the traced tensor's version over the value's. It grows when something unknown is written."""


class KnownValues(TorchFunctionMode):
    def __init__(self, weights: Mapping[Tensor, Tensor], constants: Constants) -> None:
        """`weights` has the real tensor that each traced one stands for."""
        super().__init__()
        self._weights = {traced: (real, _version(traced)) for traced, real in weights.items()}
        self._constants = constants
        self._known = WeakIdKeyDictionary()
        self._sources = WeakIdKeyDictionary()
        """For the storage of each known value, the constants that went into it."""
        self._originals = WeakIdKeyDictionary()
        """The storages that hold a constant itself."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return self._call(func, args, kwargs or {})

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves = list(_leaves((args, kwargs)))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        known = list(filter(self._knows, tensors))
        is_closed = len(known) == len(tensors) and not any(map(_is_opaque, leaves))
        if known and (answer := self._answer(func, args, kwargs, is_closed)) is not NotImplemented:
            return answer
        # PyTorch reads a tensor by itself where it wants a number, as in `x[:n]` and `x.new_full(size, n)`.
        scalars = {each for each in known if each.numel() == 1}
        may_read = scalars and not isinstance(func, torch._ops.HigherOrderOperator)
        with _Items(scalars, self._read) if may_read else contextlib.nullcontext():
            result = func(*args, **kwargs)
        # A model's expanded weights would add up to all of it in floats.
        if is_closed and func is not expand_codes and (func is Tensor.__setitem__ or _is_small(result)):
            self._follow(func, args, kwargs, result)
        if is_data_access(func) and self._knows(args[0]):
            # No version counts a write through `.data`.
            memory = self._value(args[0]).untyped_storage()
            if len(args) > 1 or memory not in self._originals:
                del self._sources[memory]
        return result

    def _answer(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_closed: bool) -> Any:
        """For a call that needs values, if those are known."""
        if is_closed and (func in _NEEDING_VALUES or (func is torch.where and len(args) + len(kwargs) == 1)):
            with _for_real():
                values, options = _map(lambda each: self._read(each).clone(), (args, kwargs))
                return func(*values, **options)
        if func in _SUBSCRIPTS:
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            if (masks := list(filter(_is_mask, parts))) and all(map(self._knows, masks)):
                return self._call(func, (args[0], tuple(self._as_indices(args[0], parts)), *args[2:]), kwargs)
        if func in _SELECTING and len(args) == 2 and _is_mask(args[1]) and self._knows(args[1]):
            x, mask = self._call(torch.broadcast_tensors, args, {})
            return self._call(Tensor.__getitem__, (x, mask), {})
        if func in _REPEATING and args and "output_size" not in kwargs:
            counts = args[1] if len(args) > 1 else kwargs.get("repeats", args[0])
            if isinstance(counts, Tensor) and self._knows(counts) and counts.numel() > 1:
                total = self._call(Tensor.item, (self._call(Tensor.sum, (counts,), {}),), {})
                return self._call(func, args, kwargs | {"output_size": total})
        return NotImplemented

    def _as_indices(self, x: Tensor, parts: tuple[Any, ...]) -> Iterator[Any]:
        """The subscript, with the places that each mask names."""
        axis = 0
        for part in parts:
            if _is_mask(part):
                if x.shape[axis : axis + part.ndim] != part.shape:
                    raise IndexError(f"a mask of {list(part.shape)} does not fit a tensor of {list(x.shape)}")
                with _for_real():
                    places = [each.clone() for each in self._read(part).nonzero(as_tuple=True)]
                yield from places
            else:
                yield part
            axis += x.ndim - sum(map(_axes, parts)) if part is ... else _axes(part)

    def _read(self, tensor: Tensor) -> Tensor:
        value = self._value(tensor)
        self._constants.read |= self._sources[value.untyped_storage()]
        return value

    def _knows(self, tensor: Tensor) -> bool:
        if known := self._known.get(tensor):
            is_current = _version(tensor) - known.value._version == known.lead
            return is_current and known.value.untyped_storage() in self._sources
        real, version = self._weights.get(tensor, (tensor, None))
        return real in self._constants and version in (None, _version(tensor))

    def _value(self, tensor: Tensor) -> Tensor:
        if tensor not in self._known:
            real, _ = self._weights.get(tensor, (tensor, None))
            with _for_real():
                self._note(tensor, copy := real.clone(), {real})
                self._originals[copy.untyped_storage()] = True
        value: Tensor = self._known[tensor].value
        return value

    def _note(self, tensor: Tensor, value: Tensor, sources: set[Tensor]) -> None:
        self._known[tensor] = _Known(value, _version(tensor) - value._version)
        self._sources.setdefault(value.untyped_storage(), set()).update(sources)

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Makes the call again, on the values of its operands. What fails or draws stays unknown."""
        with _for_real(), torch.random.fork_rng([]), contextlib.suppress(Exception):
            args, kwargs = _map(self._value, (args, kwargs))
            operands = [each for each in _leaves((args, kwargs)) if isinstance(each, Tensor)]
            sources = {source for each in operands for source in self._sources[each.untyped_storage()]}
            state, versions = torch.get_rng_state(), [each._version for each in operands]
            computed = func(*args, **kwargs)
            written = [
                each for each, version in zip(operands, versions, strict=True) if each._version != version
            ]
            # A distribution's check of its arguments is left to the run too, since other weights may pass it.
            if not torch.equal(state, torch.get_rng_state()) or (func is torch._is_all_true and sources):
                for each in written:
                    del self._sources[each.untyped_storage()]
                return
            for each in written:
                self._sources[each.untyped_storage()] = set(sources)
            for tensor, value in zip(_leaves(result), _leaves(computed), strict=True):
                if _is_plain(value):
                    self._note(tensor, value, sources)


class _Items(TorchDispatchMode):
    """Answers `item()` for some tensors."""

    def __init__(self, tensors: set[Tensor], read: Callable[[Tensor], Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tensors, self._read = tensors, read

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (aten.item.default, aten._local_scalar_dense.default) and args[0] in self._tensors:
            with _for_real():
                return self._read(args[0]).item()
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _for_real() -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, slice):
        tree = tree.start, tree.stop, tree.step
    if isinstance(tree, list | tuple | dict):
        for each in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(each)
    else:
        yield tree


def _map(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Unlike PyTorch's pytrees, it looks into slices."""
    if isinstance(tree, slice):
        return slice(*_map(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, dict):
        return {key: _map(function, each) for key, each in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(_map(function, each) for each in tree)
    return function(tree) if isinstance(tree, Tensor) else tree


def _is_opaque(argument: object) -> bool:
    return isinstance(argument, (*py_sym_types, torch.Generator)) or (
        callable(argument) and not isinstance(argument, type)
    )


def _is_small(result: Any) -> bool:
    """Whether it holds tensors, all of a static and modest size."""
    tensors = [each for each in _leaves(result) if isinstance(each, Tensor)]
    sizes = [each.numel() for each in tensors if not each.is_inference()]
    return len(sizes) == len(tensors) > 0 and all(isinstance(n, int) and n <= _MOST_ELEMENTS for n in sizes)


def _is_plain(x: object) -> bool:
    """A dense tensor that has values."""
    return (
        isinstance(x, Tensor)
        and type(x) in (Tensor, nn.Parameter)
        and x.is_cpu
        and x.layout == torch.strided
        and not torch._C._functorch.is_functorch_wrapped_tensor(x)
    )


def _is_mask(part: object) -> bool:
    return isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8) and part.ndim > 0


def _axes(part: Any) -> int:
    """How many a part of a subscript takes."""
    return int(part.ndim if _is_mask(part) else not (part is None or part is ... or isinstance(part, bool)))


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version
