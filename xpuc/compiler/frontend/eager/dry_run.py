"""Calling a model's entry points in PyTorch before they are captured, and leaving no trace of it."""

import contextlib
import io
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._export.utils import _compiling_state_context
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.capture.assignments import Slot, fits, sharing_memory
from xpuc.compiler.frontend.capture.export import exporting, quiet
from xpuc.compiler.frontend.capture.interception import replacing
from xpuc.compiler.frontend.capture.known_values import Constants
from xpuc.compiler.frontend.capture.shared_memory import shares_memory
from xpuc.compiler.frontend.eager.comparison import Expected, saved
from xpuc.compiler.frontend.eager.snapshots import Changes, Place, Snapshot
from xpuc.compiler.frontend.eager.stand_ins import Needed, slowed
from xpuc.compiler.frontend.eager.value_numbering import SEED, ValueNumbering
from xpuc.support.errors import XpucError
from xpuc.support.sites import Site


@dataclass(frozen=True)
class EagerCall:
    """An entry point, with its example."""

    culprit: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    trained: Sequence[Tensor] = ()
    """The parameters that an optimizer changes after it."""
    compared: int | None = None
    """How many of its first results the captured graph is held to, if not all."""


@dataclass(frozen=True)
class CallRecord:
    """What a call computed, in the numbers of a `ValueNumbering`, and the Python state that it left."""

    results: Hashable
    """With the tensors that it left behind. None, if it failed."""
    scalars: set[int]
    sites: dict[int, Site]
    changes: Changes
    memory: dict[Any, int]

    def computes_as(self, other: "CallRecord") -> bool:
        return self.results == other.results and self.scalars <= other.scalars


class DryRun:
    def __init__(self, roots: Sequence[Any], slots: Mapping[str, Slot]) -> None:
        """The compiled model keeps the tensors that are assigned to `slots`."""
        self.snapshot, self.numbering = Snapshot(*roots), ValueNumbering()
        self.firsts: dict[str, tuple[EagerCall, CallRecord]] = {}
        """For each entry point that PyTorch can run on its example."""
        self.expected: dict[str, Expected] = {}
        """For those whose example has valid values too."""
        self.sizes: list[Place] = []
        """The variables in which export has left a dynamic size."""
        self.moving: list[Place] = []
        """Those that every call changes."""
        self.endings: list[Changes] = []
        """What each captured call has changed."""
        self.constants: dict[Tensor, Tensor] = {}
        """The tensors outside the slots that a call writes in place, with their first values."""
        self.differentiating: set[str] = set()
        """The entry points that take a gradient."""
        self.unchanged = Constants(self._is_unchanged)
        self._changing: set[Tensor] = set()
        """Those that a call assigns to, or that an optimizer changes."""
        self._stale: list[Place] = []
        self._slots = slots
        self._tensors = {name: table[key] for name, (table, key) in slots.items()}
        self._sharing = sharing_memory(self._tensors)

    def add(self, entry: str, call: EagerCall) -> bool:
        """Makes its first call, and tells whether that worked. If not, capturing it will say why."""
        if any(nn.parameter.is_lazy(each) or each.is_meta for each in self._tensors.values()):
            return False
        outcome = self.run(call, entry=entry)
        # A model may check its inputs' values only outside export, and the example may be invented. One that
        # takes a gradient may count on its caller to leave autograd on.
        for context in (_compiling_state_context, torch.enable_grad):
            if outcome.results is None:
                call = replace(call, function=partial(_within, context, call.function))
                outcome = self.run(call, entry=entry)
        if outcome.results is None:
            return False
        if self.numbering.differentiates:
            self.differentiating.add(entry)
        self._refuse_seeding(call)
        self._refuse_numpy_writes(call, outcome)
        held = set(self._tensors.values())
        for tensor in (each.subject for each in self.snapshot.holders_of(Tensor)):
            if self.numbering.has_written(tensor) and tensor not in held:
                self.constants[tensor] = tensor.detach().clone()
        self.firsts[entry] = call, outcome
        return True

    def _is_unchanged(self, tensor: Tensor) -> bool:
        """Whether the calls of all entry points have left it as it is."""
        return tensor not in self._changing and tensor.untyped_storage() not in self.numbering.ever_written

    def note_writes(self, names: Sequence[str], others: Mapping[str, Any]) -> set[Tensor]:
        """A captured call writes these slots or `others`. Returns those of them read as constants."""
        tensors = {**others, **self._tensors}
        memory = {tensors[name].untyped_storage()._cdata for name in names if name in tensors}
        stale = {each for each in self.unchanged.read if each.untyped_storage()._cdata in memory}
        self._changing.update(stale, (tensors[name] for name in names if name in tensors))
        self.unchanged.read -= stale
        return stale

    def _refuse_seeding(self, call: EagerCall) -> None:
        """A generator that the model keeps may be in the very state that the call's seed gives it."""

        def move_generators() -> None:
            for each in self.snapshot.holders_of(torch.Generator):
                each.subject.manual_seed(SEED)

        if self.numbering.seeds:
            self.run(call, prepare=move_generators)
        if self.numbering.seeds:
            site, *_ = self.numbering.seeds.values()
            raise XpucError(
                f"{call.culprit} seeds a generator before it draws{site.at}, "
                "and a compiled model draws other numbers in each call",
                site.hint(
                    "draw them once in __init__ and give them to register_buffer, or leave the seed out"
                ),
            )

    def _refuse_numpy_writes(self, call: EagerCall, outcome: CallRecord) -> None:
        """Export does not see a write to an array that shares a tensor's memory."""
        arrays = [each for each in self.snapshot.holders_of(np.ndarray) if each in outcome.changes]
        for array, tensor in itertools.product(arrays, self.snapshot.holders_of(Tensor)):
            if (
                outcome.changes[array] != array.first
                and shares_memory(tensor.subject, array.subject)
                and not self.numbering.has_written(tensor.subject)
            ):
                raise XpucError(
                    f"{call.culprit} writes to the tensor {tensor.name} through the NumPy array "
                    f"{array.name}, which cannot be captured",
                    f"write to the tensor itself, as in {tensor.name}.add_(...)",
                )

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Export leaves its own tensors in the model's variables, and may write to real ones."""
        try:
            _spoil(self._stale)
            for place in self.snapshot.unrepeatable:
                if place.can_be_set() and (clock := slowed(place.get())):
                    place.set(clock)
            yield
        finally:
            self.snapshot.restore()
            for tensor, value in self.constants.items():
                tensor.detach().copy_(value)

    def miss_caches_by_shape(self, entry: str) -> None:
        """From now on, each call finds stale what the model has cached for a shape and renews for another.

        Export would else fix a dynamic size at that shape, or rule that shape out. The checks for Python
        state show that a hit computes the same, and the results are still held to the model's as it was.
        """
        call, _ = self.firsts[entry]
        holders = self.snapshot.holders_of(dict)
        stale = [
            Place(each, key) for each in holders for key, x in each.first.items() if type(x) is torch.Size
        ]
        while stale:
            outcome = self.run(call, prepare=partial(_spoil, stale))
            left = (outcome.changes.get(holder, holder.first).get(key) for holder, key in stale)
            renewed = [place for place, shape in zip(stale, left, strict=True) if shape != _no_shape(place)]
            if len(renewed) == len(stale):
                if outcome.results is not None:
                    self._stale += stale
                    self.firsts[entry] = call, outcome
                return
            stale = renewed

    def note_sizes(self) -> None:
        """Call this at the end of a call that is being captured."""
        self.endings.append(self.snapshot.changes())
        for holder, contents in self.endings[-1].items():
            for key, value in contents.items() if isinstance(contents, dict) else ():
                parts = value if isinstance(value, tuple) else [value]
                if any(isinstance(each, torch.SymInt | torch.SymFloat) for each in parts):
                    self.sizes.append(Place(holder, key))

    def run(
        self,
        call: EagerCall,
        after: CallRecord | None = None,
        prepare: Callable[[], None] = lambda: None,
        entry: str | None = None,
    ) -> CallRecord:
        """A first call, or one with the tensors that `after` left. `prepare` sets the Python state."""
        numbering = self.numbering
        numbering.memory.clear()
        numbering.memory.update(after.memory if after else {})
        try:
            with _as_for_export(), numbering.call(turn=after is not None):
                _spoil(self._stale)
                prepare()
                results = None
                with contextlib.suppress(Exception, Needed):
                    results = self._results(call, entry)
                return CallRecord(
                    results,
                    numbering.scalars,
                    numbering.sites,
                    self.snapshot.changes(),
                    dict(numbering.memory),
                )
        finally:
            self.snapshot.restore()

    def _results(self, call: EagerCall, entry: str | None) -> Hashable:
        numbering = self.numbering
        leaves, spec = pytree.tree_flatten((tuple(call.args), dict(call.kwargs)))
        leaves = [
            numbering.given(each, n) if isinstance(each, Tensor) else each for n, each in enumerate(leaves)
        ]
        args, kwargs = pytree.tree_unflatten(leaves, spec)
        with numbering, self.snapshot.watching():
            returned = call.function(*args, **kwargs)
        results = [*pytree.tree_leaves(returned), *leaves]
        described = numbering.describe(results)

        assigned = self._assigned(call)
        self._changing.update(call.trained, (self._tensors[name] for name in assigned))
        if entry is not None and numbering.has_values:
            changed = {n: t for n, t in self._tensors.items() if numbering.has_written(t)}
            self.expected[entry] = Expected(
                call.culprit,
                [saved(each, numbering) for each in pytree.tree_leaves(returned)[: call.compared]],
                {name: saved(each, numbering) for name, each in (changed | assigned).items()},
                numbering.epsilon,
                numbering.discretized,
            )
        for name, value in assigned.items():
            table, key = self._slots[name]
            table[key] = self._tensors[name]
            if (first := self.snapshot.replaced_data(table[key])) is not None:
                table[key].data = first
            numbering.assign(table[key], value)
        states = numbering.describe([*self._tensors.values(), *self.constants])
        for place, parameter in enumerate(call.trained):
            numbering.renew(parameter, place)
        return described, states

    def _assigned(self, call: EagerCall) -> dict[str, Tensor]:
        """The new tensors in the slots, where copying them into the old ones comes to the same."""
        now = {name: table.get(key) for name, (table, key) in self._slots.items()}
        # A parameter that takes the place of a trained one is not trained.
        trained = set(call.trained)
        assigned: dict[str, Any] = {}
        for name, old in self._tensors.items():
            first = self.snapshot.replaced_data(old)
            if name in self._sharing:
                continue
            if now[name] is old and first is not None and fits(old, first):
                assigned[name] = self._tensors[name].data
            elif now[name] is not old and fits(now[name], old) and old not in trained:
                assigned[name] = now[name]
        written = [n for n, old in self._tensors.items() if self.numbering.has_written(old) or old in trained]
        # An assignment may tie two slots, and then a write to one reaches the other.
        tied = {
            name
            for name, new in assigned.items()
            for other, tensor in now.items()
            if self._tensors[other] is not self._tensors[name]
            and (name in written or other in written)
            and isinstance(tensor, Tensor)
            and tensor.untyped_storage() is new.untyped_storage()
        }
        return {name: new for name, new in assigned.items() if name not in tied}


def _no_shape(place: Place) -> torch.Size:
    return torch.Size([-1] * len(place.holder.first[place.key]))


def _spoil(shapes: Sequence[Place]) -> None:
    for place in shapes:
        place.set(_no_shape(place))


def _within(context: Callable[[], Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with context():
        return function(*args, **kwargs)


@contextlib.contextmanager
def _as_for_export() -> Iterator[None]:
    with (
        quiet(),
        exporting(),
        contextlib.redirect_stdout(io.StringIO()),
        torch.compiler.set_stance("force_eager"),
        # The fast path of PyTorch's transformer layers gives zeros where the sequence is padded.
        replacing(torch.backends.mha, "get_fastpath_enabled", lambda: False),
    ):
        yield
