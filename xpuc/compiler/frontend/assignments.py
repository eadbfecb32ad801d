"""What a model assigns to itself while it is exported.

Export drops `self.buffer = value` in a submodule, and in the root it may write to another tensor than the
buffer. So its handling is turned off, and each such assignment becomes a copy at the end of the call.
"""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from unittest import mock

from torch import Tensor, nn
from torch.export import _trace
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.attributes import Attributes

Slot: TypeAlias = tuple[nn.Module, str]


@dataclass
class Forgotten:
    """What a call changes and the compiled model does not keep."""

    attributes: list[str] = field(default_factory=list)
    buffers: dict[str, Slot] = field(default_factory=dict)
    """Those that were `None`, are tied to another, or get another shape or dtype."""
    kept: set[str] = field(default_factory=set)
    """The plain attributes that change and are kept all the same, as a training step keeps tensors."""

    @property
    def names(self) -> list[str]:
        return [name for name in dict.fromkeys([*self.attributes, *self.buffers]) if name not in self.kept]


@contextlib.contextmanager
def recording_assignments(model: object) -> Iterator[Forgotten]:
    """To export in. The model is left as it was."""
    if not isinstance(model, nn.Module):
        yield Forgotten()
        return
    call, at_start = _Call(), Attributes(model)
    before, after = model._forward_pre_hooks, model._forward_hooks
    vars(model).update(
        _forward_pre_hooks=OrderedDict({id(call): call.begin, **before}),
        _forward_hooks=OrderedDict({**after, id(call): call.end}),
    )
    try:
        with mock.patch.object(_trace, "register_buffer_assignment_hook", lambda *_: None):
            yield call.forgotten
    finally:
        vars(model).update(_forward_pre_hooks=before, _forward_hooks=after)
        at_start.restore()


class _Call:
    """Hooks, since export swaps the model's tensors just before the call and puts them back just after."""

    def __init__(self) -> None:
        self.forgotten = Forgotten()

    def begin(self, model: nn.Module, _: object) -> None:
        self._attributes = Attributes(model)
        self._tables = [(name, layer, dict(layer._buffers)) for name, layer in model.named_modules()]

    def end(self, model: nn.Module, _: object, results: Any) -> Any:
        self.forgotten.attributes += self._attributes.changed()
        uses = Counter(id(buffer) for _, _, table in self._tables for buffer in table.values())
        copies = []
        for path, layer, table in self._tables:
            for name in table | layer._buffers:
                old, new = table.get(name), layer._buffers.get(name)
                if new is old:
                    continue
                if old is not None and new is not None and uses[id(old)] == 1 and _fits(new, old):
                    copies.append((old, new.detach().clone()))
                else:
                    self.forgotten.buffers[f"{path}.{name}".lstrip(".")] = layer, name
            layer._buffers.clear()
            layer._buffers.update(table)
        if copies:
            # A result may be a buffer's old value.
            results = pytree.tree_map_only(Tensor, Tensor.clone, results)
        for old, new in copies:
            old.copy_(new)
        return results


def _fits(new: Tensor, old: Tensor) -> bool:
    return new.dtype == old.dtype and statically_known_true(sym_eq(tuple(new.shape), tuple(old.shape)))
