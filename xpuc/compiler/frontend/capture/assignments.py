"""What a model assigns to its buffers and parameters.

Export drops `self.buffer = value` in a submodule, and in the root it may write to another tensor than the
buffer. So its handling is turned off, and each such assignment becomes a copy at the end of the call.
"""

import contextlib
import re
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram, _trace
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.capture.interception import replacing
from xpuc.compiler.frontend.capture.shared_memory import overlapping
from xpuc.compiler.frontend.capture.sources import origin_of_node
from xpuc.compiler.frontend.eager.snapshots import Snapshot
from xpuc.compiler.frontend.graphs import ancestors
from xpuc.support.errors import XpucError

Slot: TypeAlias = tuple[dict[str, Any], str]
"""Where a module holds a tensor: one of its dicts, and the key."""


def registered_slots(model: nn.Module) -> dict[str, Slot]:
    return {
        f"{path}.{key}".lstrip("."): (table, key)
        for path, layer in model.named_modules()
        for table in (layer._parameters, layer._buffers)
        for key, tensor in table.items()
        if tensor is not None
    }


def fits(new: object, old: Tensor) -> bool:
    return (
        isinstance(new, Tensor)
        and new.dtype == old.dtype
        and statically_known_true(sym_eq(tuple(new.shape), tuple(old.shape)))
    )


def sharing_memory(tensors: Mapping[str, Tensor]) -> set[str]:
    """A copy cannot stand for an assignment to one of these, since it would reach another too."""
    return {name for group in overlapping(tensors) for name in group}


@contextlib.contextmanager
def recording_assignments(model: object, at_end: Callable[[], None] = lambda: None) -> Iterator[None]:
    """To export in. `at_end` sees the model as its call leaves it, and then it is put back as it was."""
    if not isinstance(model, nn.Module):
        yield
        return
    call, snapshot = _Call(model), Snapshot(model)
    vars(model).update(
        _forward_pre_hooks=OrderedDict({id(call): call.begin, **model._forward_pre_hooks}),
        _forward_hooks=OrderedDict(
            {**model._forward_hooks, id(at_end): lambda *_: at_end(), id(call): call.end}
        ),
    )
    try:
        with replacing(_trace, "register_buffer_assignment_hook", lambda *_: None):
            yield
    finally:
        snapshot.restore()


class _Call:
    """Hooks, since export swaps the model's tensors just before the call and puts them back just after."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = registered_slots(model)
        self._sharing = sharing_memory(self._tensors())

    def _tensors(self) -> dict[str, Any]:
        return {name: table.get(key) for name, (table, key) in self._slots.items()}

    def begin(self, model: nn.Module, _: object) -> None:
        self._before = self._tensors()
        tables = (table for layer in model.modules() for table in (layer._parameters, layer._buffers))
        self._tables: list[Any] = [(table, dict(table.items())) for table in tables]

    def end(self, model: nn.Module, _: object, results: Any) -> Any:
        copies = [
            (self._before[name], new.detach().clone())
            for name, new in self._tensors().items()
            if new is not self._before[name] and name not in self._sharing and fits(new, self._before[name])
        ]
        for table, entries in self._tables:
            table.clear()
            table.update(entries)
        if copies:
            # A result may be a buffer's old value.
            results = pytree.tree_map_only(Tensor, Tensor.clone, results)
        for old, new in copies:
            (old.detach() if old.requires_grad else old).copy_(new)
        return results


# Finding that `torch.export` has dropped `self.buffer = value` from a program that the user exported.
#
# It does so in submodules. What may be left is the source line of the value, or a value that nothing uses.


def refuse_lost_assignments(program: ExportedProgram, states: Collection[str]) -> None:
    signature = program.graph_signature
    inputs = set(signature.user_inputs)
    for buffer in program.graph.find_nodes(op="placeholder"):
        name = signature.inputs_to_buffers.get(buffer.name, "")
        owner, _, key = name.rpartition(".")
        if not owner or name in states or not buffer.users:
            continue
        assignment = re.compile(rf"\.{re.escape(key)}(,[\w., ]+)? ?=[^=]")
        for node in _nodes(program.graph_module):
            if (
                (_is_unused(node) or assignment.search(node.meta.get("stack_trace") or ""))
                and any(path == owner for path, _ in node.meta.get("nn_module_stack", {}).values())
                and fits(node.meta.get("val"), buffer.meta["val"])
                # In the body of a `with` block, a placeholder has the name of its operand.
                and {buffer.name, *inputs} & {n.name for n in ancestors([node]) if n.op == "placeholder"}
            ):
                site = origin_of_node(node, 0).site
                raise XpucError(
                    f"the program drops a value{site and ' at '}{site} that seems meant for the buffer "
                    f"{name!r}; torch.export loses `self.buffer = value` in a submodule",
                    "write self.buffer.copy_(value) and export again, or compile the module itself",
                )


def _nodes(graph_module: fx.GraphModule) -> Iterator[fx.Node]:
    """Those that compute a new value. `self.mask = self.mask.to(x.device)` needs no keeping."""
    for module in graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if node.op == "call_function" and not getattr(node.target, "is_view", False):
                yield node


def _is_unused(node: fx.Node) -> bool:
    """One of an operator's several results is often left unused on purpose."""
    return isinstance(node.target, torch._ops.OpOverload) and not (
        node.users or node.target._schema.is_mutable
    )
