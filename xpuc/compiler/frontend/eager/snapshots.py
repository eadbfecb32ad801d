"""The Python state that a model can reach: seeing a call change it, and putting it back.

That is what its modules hold, and what the code that runs mentions by name: globals, closures, class
attributes and the attributes of other objects. What tensors hold is left to `value_numbering.py`.
"""

import array
import contextlib
import ctypes
import functools
import gc
import io
import pickle
import random
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from multiprocessing.sharedctypes import SynchronizedBase
from queue import Queue
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from xpuc.compiler.frontend.capture.interception import is_library
from xpuc.compiler.frontend.eager.stand_ins import is_unrepeatable
from xpuc.compiler.frontend.eager.value_numbering import generator_state
from xpuc.compiler.frontend.paths.conversions import BuiltinStandIn

MISSING: Any = object()
"""The value of a variable that is not set."""

_ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})
_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_TRANSPARENT = (nn.Module, SimpleNamespace, Queue, threading.local, SynchronizedBase)
"""The classes of libraries whose attributes hold the user's data."""
_REGISTRIES = ("_modules", "_parameters", "_buffers")


@dataclass(eq=False)
class StateHolder:
    """A namespace, a container or a variable of a closure; or an object such as an array, as a whole."""

    subject: Any
    name: str
    """For messages. It ends in a dot, or is empty, if the keys are names too."""
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any] | None
    """Sets all the contents. If there is none, they are a dict, and are set key by key."""
    watched: set[str] | None = None
    """The keys that count, if not all do."""
    places: list["Place"] = field(default_factory=list)
    """Where the subject is held."""
    first: Any = None

    @property
    def is_namespace(self) -> bool:
        return not self.name or self.name.endswith(".")


class Place(NamedTuple):
    holder: StateHolder
    key: Any

    @property
    def name(self) -> str:
        return f"{self.holder.name}{self.key}" if self.holder.is_namespace else self.holder.name

    def get(self) -> Any:
        return _entries(self.holder.subject).get(self.key, MISSING)

    def can_be_set(self) -> bool:
        return not isinstance(self.holder.subject, list | deque) or self.key < len(self.holder.subject)

    def set(self, value: Any) -> None:
        subject = self.holder.subject
        if isinstance(subject, dict | list | deque):
            if value is MISSING:
                del subject[self.key]
            else:
                subject[self.key] = value
        else:
            base: Any = type if isinstance(subject, type) else object
            if value is MISSING:
                base.__delattr__(subject, self.key)
            else:
                base.__setattr__(subject, self.key, value)


Changes: TypeAlias = dict[StateHolder, Any]
"""The contents of each holder that differs from the snapshot."""


class Snapshot:
    def __init__(self, *roots: Any) -> None:
        self.unrepeatable: list[Place] = []
        """Those that hold a clock or the like, or an iterator, whose state cannot be read."""
        self._holders: dict[int, StateHolder] = {}
        self._followed: dict[int, Any] = {}
        self._seen: set[CodeType] = set()
        self._mentioned: set[str] = set()
        self._unmentioned: dict[str, list[tuple[Any, Place]]] = {}
        self._caches: list[tuple[Any, str, Place | None]] = []
        self._todo: deque[tuple[Any, str, Place | None]] = deque()
        self._follow(*((root, "", None) for root in roots))
        self._follow((random.random, "random", None), (np.random.get_state, "np.random", None))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Adds what each of the user's functions mentions, just before its first call."""
        with self.ready_to_watch(lambda frame: True) as start:
            start()
            yield

    @contextlib.contextmanager
    def ready_to_watch(self, counts: Callable[[FrameType], bool]) -> Iterator[Callable[[], None]]:
        """As `watching`, which slows every call, but only once the function that it gives is called."""
        outer, imports = sys.gettrace(), _running_imports(sys._getframe())

        def enter(frame: FrameType, *_: object) -> None:
            if frame.f_code not in self._seen:
                if is_library(frame.f_globals.get("__name__")):
                    self._seen.add(frame.f_code)
                # An import cannot be undone.
                elif counts(frame) and _running_imports(frame) == imports:
                    self._enter(frame)

        # The collector's callbacks run in the middle of the model, and would pass for its code.
        callbacks, gc.callbacks[:] = gc.callbacks[:], []
        try:
            yield functools.partial(sys.settrace, enter)
        finally:
            sys.settrace(outer)
            gc.callbacks[:0] = callbacks

    def with_other_names(self, places: Collection[Place]) -> list[Place]:
        """These, and the other places from which the generators among them are drawn."""
        names = (each.places for each in self.holders_of(_GENERATORS))
        return [*places, *(place for each in names if not set(each).isdisjoint(places) for place in each)]

    def holders_of(self, kind: type | tuple[type, ...]) -> list[StateHolder]:
        return [each for each in self._holders.values() if issubclass(type(each.subject), kind)]

    def replaced_data(self, tensor: Tensor) -> Tensor | None:
        """What its `.data` was, if a call has assigned to that."""
        first, now = self._holders[id(tensor)].first, _memory_of(tensor)
        return first.value[0] if first.key and first.key[0] != now.key[0] else None

    def changes(self) -> Changes:
        """What the changed places now hold becomes part of the snapshot."""
        found = {}
        for holder in list(self._holders.values()):
            contents = holder.read(holder.subject)
            if _differences(holder, holder.first, contents) != []:
                found[holder] = contents
                if isinstance(contents, dict):
                    self._offer(holder, contents)
        self._follow()
        # What an lru_cache has just made is new, and so counts as changed.
        known = len(self._holders)
        self._follow(
            *((each, name, place) for cache, name, place in self._caches for each in _cached_by(cache))
        )
        return found | {holder: holder.first for holder in list(self._holders.values())[known:]}

    def restore(self, changes: Changes | None = None) -> None:
        """Go back to the snapshot, or to those changes of it."""
        for holder in self._holders.values():
            wanted = (changes or {}).get(holder, holder.first)
            keys = _differences(holder, wanted, holder.read(holder.subject))
            if keys != [] and holder.write:
                holder.write(holder.subject, wanted)
            else:
                for key in keys or ():
                    Place(holder, key).set(wanted.get(key, MISSING))

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        self._seen.add(code)
        names = {code.co_name, *code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
        for name in names - self._mentioned:
            self._mentioned.add(name)
            self._todo += [(value, place.name, place) for value, place in self._unmentioned.pop(name, ())]
        self._hold(frame.f_globals, "", None, self._mentioned)
        # A function may import a module for itself.
        self._follow(*((sys.modules[name], name, None) for name in code.co_names if name in sys.modules))

    def _follow(self, *values: tuple[Any, str, Place | None]) -> None:
        """Breadth first, so that each object gets its shortest name."""
        self._todo += values
        while self._todo:
            self._visit(*self._todo.popleft())

    def _visit(self, value: Any, name: str, place: Place | None) -> None:
        kind, prefix = type(value), f"{name}." if name else ""
        if is_unrepeatable(value) or (issubclass(kind, Iterator) and not issubclass(kind, io.IOBase)):
            self.unrepeatable += [place] if place and place not in self.unrepeatable else []
        elif access := next((each for kinds, each in _WHOLES.items() if issubclass(kind, kinds)), None):
            self._hold(value, name, place, None, *access)
        elif issubclass(kind, tuple | functools.partial):
            parts = value if isinstance(value, tuple) else (value.func, *value.args, *value.keywords.values())
            self._todo += [(part, name, place) for part in parts if type(part) not in _ATOMS]
        elif issubclass(kind, _METHODS):
            owner = value.__self__
            self._todo += [] if isinstance(owner, ModuleType) else [(owner, name, place)]
            self._todo += [(value.__func__, name, place)] if kind is MethodType else []
        elif issubclass(kind, dict):
            self._hold(value, name, place)
        elif self._followed.get(id(value), MISSING) is not value:
            self._followed[id(value)] = value
            self._visit_object(value, prefix, place)

    def _visit_object(self, value: Any, prefix: str, place: Place | None) -> None:
        kind = type(value)
        if issubclass(kind, ModuleType):
            self._hold(vars(value), f"{value.__name__}.", None, self._mentioned)
        elif issubclass(kind, type):
            for base in value.__mro__:
                if not is_library(base.__module__):
                    self._hold(base, f"{base.__name__}.", None, self._mentioned)
        elif kind is FunctionType:
            for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                self._hold(cell, variable, None)
            defaults = value.__defaults__, value.__kwdefaults__
            self._todo.append((defaults, f"a default argument of {value.__name__}", place))
            self._hold(vars(value), f"{value.__name__}.", None, self._mentioned)
        elif kind is functools._lru_cache_wrapper:
            self._caches.append((value, prefix[:-1], place))
            self._todo += [(each, prefix[:-1], place) for each in _cached_by(value)]
        elif issubclass(kind, staticmethod | classmethod | property):
            self._todo.append((value.fget if isinstance(value, property) else value.__func__, prefix, None))
        elif issubclass(kind, _TRANSPARENT) or not is_library(kind.__module__):
            self._todo.append((kind, "", None))
            is_open = issubclass(kind, _TRANSPARENT) or (place is not None and _is_module(place.holder))
            if issubclass(kind, nn.Module):
                for registry in _REGISTRIES:
                    if isinstance(vars(value).get(registry), dict):
                        self._hold(vars(value)[registry], prefix, None)
            with contextlib.suppress(TypeError):
                self._hold(vars(value), prefix, None, None if is_open else self._mentioned)
            if _slots(kind):
                self._hold(value, prefix, None)

    def _hold(
        self,
        subject: Any,
        name: str,
        place: Place | None,
        watched: set[str] | None = None,
        read: Callable[[Any], Any] | None = None,
        write: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        if id(subject) not in self._holders:
            holder = self._holders[id(subject)] = StateHolder(subject, name, read or _entries, write, watched)
            holder.first = holder.read(subject)
            if isinstance(holder.first, dict):
                if watched is not None and is_library(holder.first.get("__name__")):
                    holder.first = _sources_in(holder.first)
                    holder.read = functools.partial(_only, list(holder.first))
                self._offer(holder, holder.first)
        if place and place not in (places := self._holders[id(subject)].places):
            places.append(place)

    def _offer(self, holder: StateHolder, contents: dict[Any, Any]) -> None:
        for key, value in contents.items():
            if type(value) not in _ATOMS and key != "__builtins__":
                place = Place(holder, key)
                if holder.watched is None or key in holder.watched or _is_special(key):
                    self._todo.append((value, place.name, place))
                else:
                    self._unmentioned.setdefault(key, []).append((value, place))
                    # A function may be held under another name than its own.
                    if type(value) is FunctionType:
                        for name in {value.__name__, value.__code__.co_name}:
                            self._unmentioned.setdefault(name, []).append((value, place))


def differing_places(old: Changes, new: Changes, same: Callable[[Any, Any], bool]) -> list[Place]:
    """Where the values are not the `same`. A container that has grown counts as a whole."""
    places = []
    for holder in old | new:
        before, after = old.get(holder, holder.first), new.get(holder, holder.first)
        keys = _differences(holder, before, after)
        if keys is None or (keys and not holder.is_namespace and before.keys() != after.keys()):
            places += holder.places or [Place(holder, key) for key in keys or ()]
        else:
            pairs = {key: (before.get(key, MISSING), after.get(key, MISSING)) for key in keys}
            places += [Place(holder, key) for key, pair in pairs.items() if not same(*pair)]
    return list(dict.fromkeys(places))


def _differences(holder: StateHolder, old: Any, new: Any) -> list[Any] | None:
    """The keys that hold other objects. None, if what has no keys differs."""
    if not isinstance(old, dict):
        return [] if old == new else None
    return [
        key
        for key in old | new
        if old.get(key, MISSING) is not new.get(key, MISSING)
        and (holder.watched is None or key in holder.watched)
        # Importing a submodule adds it to its package.
        and not isinstance(new.get(key), ModuleType)
        and BuiltinStandIn not in (type(old.get(key)), type(new.get(key)))
    ]


def _entries(subject: Any) -> dict[Any, Any]:
    if isinstance(subject, dict):
        return dict(dict.items(subject))
    if isinstance(subject, list | deque):
        return dict(enumerate(subject))
    if isinstance(subject, type):
        return dict(vars(subject))
    entries = {}
    for name in ["cell_contents"] if isinstance(subject, CellType) else _slots(type(subject)):
        with contextlib.suppress(AttributeError, ValueError):
            entries[name] = object.__getattribute__(subject, name)
    return entries


def _slots(kind: type) -> list[str]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).values())
    return [each.__name__ for each in members if isinstance(each, MemberDescriptorType)]


def _only(keys: list[str], namespace: dict[str, Any]) -> dict[str, Any]:
    return {key: namespace.get(key) for key in keys}


def _sources_in(library: dict[str, Any]) -> dict[str, Any]:
    """A library's own state is its own affair, but for the numbers that it draws."""
    return {
        name: value
        for name, value in library.items()
        if issubclass(type(value), (ModuleType, *_GENERATORS))
        or (issubclass(type(value), _METHODS) and isinstance(value.__self__, _GENERATORS))
        or is_unrepeatable(value)
    }


def _is_special(key: str) -> bool:
    """Python or PyTorch may call it, without any code of the user's that mentions it."""
    return key in ("forward", "__call__", "__wrapped__")


def _cached_by(function: Any) -> list[Any]:
    """An `lru_cache` shows its results only to the garbage collector. Its own dict must not be touched."""
    parts = gc.get_referents(function)
    return [each for part in parts for each in (part.values() if type(part) is dict else [part])]


def _is_module(holder: StateHolder) -> bool:
    return isinstance(holder.first, dict) and "_modules" in holder.first


def _running_imports(frame: FrameType) -> int:
    return sum(each.f_code.co_name == "<module>" for each, _ in traceback.walk_stack(frame))


@dataclass(frozen=True)
class _State:
    """Something to restore, which is compared by its `key` alone."""

    key: Any
    value: Any = field(compare=False)


def _pickled(state: Any) -> _State:
    return _State(pickle.dumps(state), state)


def _memory_of(tensor: Tensor) -> _State:
    """`tensor.data = other` gives a tensor other memory, and `backward()` a gradient."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            return _State(None, None)
        place = tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape
        grad = tensor.grad if tensor.is_leaf else None
        return _State((place, grad is None), (tensor.data, grad))


def _set_memory(tensor: Tensor, state: _State) -> None:
    tensor.data, tensor.grad = state.value


def _bytes_of(values: Any) -> bytes | None:
    return values.tobytes() if values.flags.writeable and not values.dtype.hasobject else None


def _value_of(variable: ContextVar[Any]) -> _State:
    try:
        return _State(id(variable.get()), variable.get())
    except LookupError:
        return _State(None, MISSING)


def _set_value(variable: ContextVar[Any], state: _State) -> None:
    """Python cannot unset one without the token of its first `set`."""
    if state.value is not MISSING:
        variable.set(state.value)


def _set_generator_state(generator: torch.Generator, state: bytes) -> None:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _refill(container: Any, items: Any) -> None:
    if isinstance(container, array.array):
        container[:] = items
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


_WHOLES: dict[Any, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    Tensor: (_memory_of, _set_memory),
    (list, deque): (_entries, lambda items, entries: _refill(items, entries.values())),
    set: (frozenset, _refill),
    (bytearray, array.array): (lambda items: items[:], _refill),
    np.ndarray: (_bytes_of, lambda a, data: np.copyto(a, np.frombuffer(data, a.dtype).reshape(a.shape))),
    (ctypes._SimpleCData, ctypes.Array, ctypes.Structure): (
        bytes,
        lambda value, data: ctypes.memmove(ctypes.addressof(value), data, len(data)),
    ),
    ContextVar: (_value_of, _set_value),
    torch.Generator: (generator_state, _set_generator_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (
        lambda generator: _pickled(generator.get_state(legacy=False)),
        lambda generator, state: generator.set_state(state.value),
    ),
    np.random.Generator: (
        lambda generator: _pickled(generator.bit_generator.state),
        lambda generator, state: setattr(generator.bit_generator, "state", state.value),
    ),
}
"""How to read and write the objects that are restored as a whole."""
