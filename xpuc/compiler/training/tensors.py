"""The tensors of the user's modules, and running those modules on others without leaving a trace."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.capture.assignments import Slot, fits
from xpuc.compiler.frontend.capture.data_access import DataAccess
from xpuc.compiler.frontend.capture.idioms import following_idioms
from xpuc.compiler.frontend.capture.shared_memory import overlapping, shared_memory_error, view_like
from xpuc.compiler.frontend.eager.dry_run import DryRun
from xpuc.compiler.frontend.eager.snapshots import Snapshot
from xpuc.support.errors import XpucError


@dataclass(frozen=True)
class _Slot:
    """A place where a module holds a tensor."""

    name: str
    table: dict[str, Any]
    key: str
    tensor: Tensor
    is_registered: bool
    is_saved: bool


class ModuleTensors:
    """Parameters, buffers and plain tensor attributes. A tied one goes by its first name."""

    def __init__(self, model: nn.Module, loss: object) -> None:
        own = list(model.named_modules(remove_duplicate=False))
        others = list(loss.named_modules(prefix="xpuc:loss")) if isinstance(loss, nn.Module) else []
        self._modules = list(dict.fromkeys(module for _, module in own + others))
        self._slots = [
            slot
            for modules in (own, others)
            for path, module in modules
            for slot in _slots_of(module, path, is_model=modules is own)
        ]
        self.names: dict[int, str] = {}
        """By the tensor's `id`."""
        self.values: dict[str, Tensor] = {}
        self.saved_as: dict[str, list[str]] = {}
        """The names that each has in the model's `state_dict()`."""
        for slot in sorted(self._slots, key=lambda slot: not slot.is_saved):
            name = self.names.setdefault(id(slot.tensor), slot.name)
            self.values[name] = slot.tensor
            self.saved_as.setdefault(name, []).extend([slot.name] * slot.is_saved)
        _check_values(self.values)
        self._bases = _bases(self.values)
        """For each that shares memory with a larger one, that one's name."""

    def slots(self) -> dict[str, Slot]:
        unique = {(id(slot.table), slot.key): slot for slot in reversed(self._slots)}.values()
        return {slot.name: (slot.table, slot.key) for slot in unique}

    def add_others(self, dry_run: DryRun) -> None:
        """Tensors in containers, closures and globals count too, if a step writes them or their memory."""
        others = {
            f"xpuc:{number}": holder.subject
            for number, holder in enumerate(dry_run.snapshot.holders_of(Tensor))
            if id(holder.subject) not in self.names
        }
        everything = self.values | others
        linked = {name for group in overlapping(everything) if self.values.keys() & group for name in group}
        for name, tensor in others.items():
            if name in linked or tensor in dry_run.constants:
                name = f"xpuc:tensor.{len(self.values)}"
                self.names[id(tensor)], self.values[name] = name, tensor
        self._bases, self._constants = _bases(self.values), dry_run.unchanged

    def update_views(self, state: Mapping[str, Tensor], changed: Collection[str]) -> None:
        """Each tensor is stored by itself, and so must follow the one that it is a view of."""
        for name, base in self._bases.items():
            if name in changed or base in changed:
                if (view := self._view(name, state)) is None:
                    raise shared_memory_error(base, name)
                state[name].copy_(view)

    def _view(self, name: str, state: Mapping[str, Tensor]) -> Tensor | None:
        tensor, base = self.values[name], self._bases[name]
        if tensor.is_leaf and tensor.requires_grad:
            return None
        source = state[base] if tensor.requires_grad else state[base].detach()
        view: Tensor | None = view_like(source, self.values[base], tensor)
        return view

    @contextmanager
    def replaced_by(self, traced: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Afterwards the modules are as they were, whatever their code has assigned or appended.

        The dict then has the tensors that it assigned, as in `self.average = 0.9 * self.average + ...`.
        """
        assigned: dict[str, Tensor] = {}
        snapshot = Snapshot(*self._modules)
        views = {name: view for name in self._bases if (view := self._view(name, traced)) is not None}
        stand_ins = {identity: views.get(name, traced[name]) for identity, name in self.names.items()}
        # Of a tensor whose axes lie in another order than the step's, such a view is a copy.
        copies = {
            n: view._version for n, view in views.items() if not self.values[self._bases[n]].is_contiguous()
        }
        try:
            for slot in self._slots:
                slot.table[slot.key] = stand_ins[id(slot.tensor)]
            weights = {stand_ins[id(tensor)]: tensor for tensor in self.values.values()}
            with following_idioms(weights, self._constants) as data, _Replacing(stand_ins):
                yield assigned
            for name, version in copies.items():
                if views[name]._version != version:
                    raise shared_memory_error(self._bases[name], name)
            assigned.update(self._assignments(stand_ins, data))
        finally:
            snapshot.restore()

    def _assignments(self, stand_ins: Mapping[int, Tensor], data: DataAccess) -> Iterator[tuple[str, Tensor]]:
        for slot in self._slots:
            old, new = stand_ins[id(slot.tensor)], slot.table.get(slot.key)
            new = data.undo(old) if new is old else new
            if new is old:
                continue
            if isinstance(new, Tensor) and fits(new, old):
                # A copy would reach the tensors that share its memory, which an assignment does not.
                if (name := self.names[id(slot.tensor)]) not in {*self._bases, *self._bases.values()}:
                    yield name, new.detach().clone()
            elif slot.is_registered:
                raise XpucError(
                    f"the model replaces {slot.name!r} by a value of another shape or dtype",
                    "keep both the same in every step",
                )


def _slots_of(module: nn.Module, path: str, is_model: bool) -> Iterator[_Slot]:
    tables: Sequence[dict[str, Any]] = (module._parameters, module._buffers, vars(module))
    for table in tables:
        is_registered = table is not vars(module)
        for key, tensor in table.items():
            if isinstance(tensor, Tensor):
                is_saved = is_model and is_registered and key not in module._non_persistent_buffers_set
                yield _Slot(f"{path}.{key}" if path else key, table, key, tensor, is_registered, is_saved)


def _check_values(values: Mapping[str, Tensor]) -> None:
    for name, tensor in values.items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise XpucError(
                f"the weight {name!r} has no values", "load the weights, or call a lazy model once"
            )


def _bases(values: Mapping[str, Tensor]) -> dict[str, str]:
    bases: dict[str, str] = {}
    for group in overlapping(values):
        trainable = [name for name in group if values[name].is_leaf and values[name].requires_grad]
        if len(trainable) > 1:
            raise XpucError(
                f"the parameters {trainable[0]!r} and {trainable[1]!r} share their memory, "
                "but are two objects",
                "tie them by assigning one to the other: b.weight = a.weight",
            )
        base = trainable[0] if trainable else group[0]
        bases |= {name: base for name in group if name != base}
    return bases


class _Replacing(TorchFunctionMode):
    """Reaches the tensors that code holds on to by itself, as a loss that penalizes a weight may."""

    def __init__(self, stand_ins: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = pytree.tree_map(lambda each: self._stand_ins.get(id(each), each), (args, kwargs or {}))
        return func(*args, **kwargs)
