"""Running a model in PyTorch while numbering what it computes, and undoing what it writes.

This is value numbering: two tensors get one number if the same operators made them of the same operands. So
calls are compared by what they compute, and not by values that may happen to agree.
"""

import contextlib
import hashlib
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from numbers import Number
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from xpuc.compiler.frontend.capture.examples import has_values
from xpuc.compiler.frontend.capture.sources import current_site
from xpuc.compiler.frontend.decompositions.rules import is_integral
from xpuc.compiler.frontend.eager.large_weights import run_operator
from xpuc.compiler.frontend.paths.operators import IN_PYTHON
from xpuc.support.sites import Site

aten = torch.ops.aten

SEED = 0x5EED_F00D
"""One that no model is likely to set itself."""
_MOST_ELEMENTS = 2**31
_SAMPLE = 2**14
_OVERWRITING = (aten.copy_, aten.fill_, aten.zero_)
_UNINITIALIZED = re.compile(r"aten::(new_)?empty")
_PLAIN = (Number, str, torch.dtype, torch.memory_format)
_STATISTICS = ("running_mean", "running_var")
"""The norms write these arguments, and their schemas do not say so."""


class ValueNumbering(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory = WeakIdKeyDictionary()
        """The number of what each storage holds. It outlasts a call, though the values are put back."""
        self._numbers: dict[Hashable, int] = {}
        self._random: set[int] = set()
        self.ever_written: set[UntypedStorage] = set()
        """The storages that any call has written, other than its own."""
        self._begin(0)

    def _begin(self, turn: int) -> None:
        self.sites: dict[int, Site] = {}
        """The user's line for each number that the call has computed."""
        self.scalars: set[int] = set()
        """Those that it has read into Python."""
        self._written: dict[int, tuple[UntypedStorage, Tensor | None]] = {}
        """The storages from before the call that it has written, and their bytes unless all were zero."""
        self.epsilon = 0.0
        """The largest epsilon among its dtypes."""
        self.discretized: list[Tensor] = []
        """A sample of each float tensor that it has made integers or booleans of, as an argmax does."""
        self.has_values = True
        """False once an operator has refused its operands, as it may those of an invented example."""
        self.differentiates = False
        """Whether it has run a backward pass."""
        self.seeds: dict[bytes, Site] = {}
        """The states of generators that it drew from, and where, unless its own draws led to them."""
        self._turn, self._draws = turn, 0
        self._own = WeakIdKeyDictionary()
        self._generator_states = {generator_state(torch.default_generator)}

    @contextlib.contextmanager
    def call(self, turn: int = 0) -> Iterator[None]:
        """The inputs and the random numbers of calls with the same `turn` get the same numbers."""
        with torch.no_grad(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(SEED)
            self._begin(turn)
            try:
                yield
            finally:
                for storage, before in self._written.values():
                    # It may have been resized.
                    now = bytes_of(storage)
                    now.zero_() if before is None else now[: len(before)].copy_(before)

    def given(self, example: Tensor, place: int) -> Tensor:
        """A copy, as the call's input at that place."""
        is_known = has_values(example)
        tensor = example.detach().clone() if is_known else torch.zeros(example.shape, dtype=example.dtype)
        tensor.requires_grad_(example.requires_grad)
        self.has_values &= is_known
        self._own[tensor.untyped_storage()] = True
        self.renew(tensor, ("input", place))
        return tensor

    def renew(self, tensor: Tensor, name: Hashable) -> None:
        """It has another value in each turn."""
        self.memory[tensor.untyped_storage()] = self._number((name, self._turn))

    def assign(self, tensor: Tensor, value: Tensor) -> None:
        """Numbers it as if the value had been copied into it."""
        rest = None if _fills_storage(tensor) else self.describe(tensor)
        self.memory[tensor.untyped_storage()] = self._number(
            (self.describe(value), rest), self.is_random(value)
        )

    def describe(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return self._held(value), value.shape, value.stride(), value.storage_offset(), value.dtype
        if isinstance(value, list | tuple):
            return tuple(map(self.describe, value))
        return repr(value) if isinstance(value, _PLAIN) else type(value).__name__

    def has_written(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and id(tensor.untyped_storage()) in self._written

    def is_random(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self._held(value) in self._random

    def _held(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if storage not in self.memory:
            self.memory[storage] = self._number(storage)
        number: int = self.memory[storage]
        return number

    def _number(self, key: Hashable, is_random: bool = False) -> int:
        number = self._numbers.setdefault(key, len(self._numbers))
        if is_random:
            self._random.add(number)
        return number

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.HigherOrderOperator):
            with self:
                return IN_PYTHON[func](*args, **kwargs)
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        self.differentiates |= torch._C._current_autograd_node() is not None
        written = _written(func, named)
        for tensor in written:
            self._save(tensor.untyped_storage())
        if func is aten.lift_fresh.default:
            digest = hashlib.sha256(bytes_of(args[0].untyped_storage()).numpy().data).digest()
            self._note(args[0], self._number(digest))
            return func(*args)

        operands = self._operands(func, named)
        key: Hashable = func, self.describe(operands)
        may_draw = torch.Tag.nondeterministic_seeded in func.tags
        generator = named.get("generator") or torch.default_generator
        state = generator_state(generator) if may_draw else b""
        result = self._run(func, args, kwargs)
        is_random = any(map(self.is_random, _tensors(operands)))
        if may_draw and state != generator_state(generator):
            if state not in self._generator_states:
                self.seeds[state] = current_site()
            self._generator_states.add(generator_state(generator))
            self._draws += 1
            key, is_random = (key, self._turn, self._draws), True

        if isinstance(result, bool | int | float):
            self.scalars.add(self._number(key))
            self.sites.setdefault(self._number(key), current_site())
        if self.has_values and any(is_integral(each.dtype) for each in _tensors(result)):
            floats = (each.flatten() for each in _tensors(operands) if each.is_floating_point())
            self.discretized += [each[:: len(each) // _SAMPLE + 1].double() for each in floats]
        fresh = [each for each in _tensors(result) if each.untyped_storage() not in self.memory]
        for place, tensor in enumerate([*fresh, *written]):
            self._note(tensor, self._number((key, place), is_random))
        for tensor in fresh:
            self._own[tensor.untyped_storage()] = True
        return result

    def _operands(self, func: Any, named: dict[str, Any]) -> list[Any]:
        """Those that the result depends on. Some operators take only a tensor's shape."""
        operands, name = list(named.values()), func.overloadpacket.__name__
        for tensor in _tensors(operands):
            self._held(tensor)
        if name.startswith("new_") or name.endswith("_like"):
            operands[0] = operands[0].dtype, name.endswith("_like") and operands[0].shape
        elif func.overloadpacket in _OVERWRITING and _fills_storage(operands[0]):
            operands[0] = operands[0].dtype, operands[0].shape, operands[0].stride()
        return operands

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.is_view or not any(map(_repeats_vastly, _tensors(args))):
            with suppress(RuntimeError, IndexError):
                result = run_operator(func, args, kwargs)
                return result.zero_() if _UNINITIALIZED.match(func.name()) else result
        self.has_values = False
        return _made_up(func, args, kwargs)

    def _note(self, tensor: Tensor, number: int) -> None:
        self.memory[tensor.untyped_storage()] = number
        self.sites.setdefault(number, current_site())
        if tensor.is_floating_point():
            self.epsilon = max(self.epsilon, torch.finfo(tensor.dtype).eps)

    def _save(self, storage: UntypedStorage) -> None:
        if storage not in self._own and id(storage) not in self._written:
            # A KV cache is large, and starts empty.
            before = bytes_of(storage)
            self.ever_written.add(storage)
            self._written[id(storage)] = storage, before.clone() if before.any() else None


def _written(func: Any, named: dict[str, Any]) -> list[Tensor]:
    trains = named.get("training") or named.get("use_input_stats")
    return _tensors(
        [
            named.get(each.name)
            for each in func._schema.arguments
            if (each.alias_info and each.alias_info.is_write and torch.Tag.inplace_view not in func.tags)
            or (trains and each.name in _STATISTICS)
        ]
    )


def _made_up(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Zeros in the shape of the operator's result."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        args, kwargs = pytree.tree_map_only(Tensor, mode.from_tensor, (args, kwargs))
        result = func(*args, **kwargs)
    return pytree.tree_map_only(Tensor, _zeros_like, result)


def _zeros_like(tensor: Tensor) -> Tensor:
    if tensor.numel() >= _MOST_ELEMENTS:
        return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


def _repeats_vastly(tensor: Tensor) -> bool:
    """Whether it shows a few elements as so many that computing with them could exhaust the machine."""
    return tensor.numel() >= _MOST_ELEMENTS and tensor.numel() > tensor.untyped_storage().nbytes()


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def generator_state(generator: torch.Generator) -> bytes:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return generator.get_state().numpy().tobytes()
