"""Tracing each distinct call once, and copying its nodes wherever the call comes again.

What an operator traces to depends only on its plain arguments and on its tensors' dtypes, sizes and strides.
So equal layers share all their calls, and layers that differ in anything share only the calls that do not.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import SymInt, Tensor, fx
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, snapshot_fake, track_tensor
from torch.fx.node import map_aggregate
from torch.types import py_sym_types
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from xpuc.compiler.frontend.graphs import tensors_in

HOST = "host"
"""In the metadata of a node for the host: its op, or None. A call that has such a node is never copied."""

_PLAIN = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(eq=False)
class Deferred:
    """A copied call's result. It is a node alone, until a call that has to be traced needs a tensor."""

    node: fx.Node
    description: Hashable
    tensor: FunctionalTensor | None = None


_Value: TypeAlias = Deferred | FunctionalTensor


def realized(tree: Any) -> Any:
    """With a tensor for each deferred value."""
    return pytree.tree_map_only(Deferred, _realized, tree)


@dataclass(frozen=True)
class _Template:
    operands: list[fx.Node]
    nodes: list[fx.Node]
    result: Any
    """With a `Deferred` for each tensor."""
    writes: dict[int, fx.Node]
    """The new value of each operand that the call writes, by its number."""
    aliases: set[fx.Node]
    """The operands and results that share their memory with another of them."""


class Templates:
    """Functionalization does not know that a copied view is one. So both sides of it are watched."""

    def __init__(self, copies_views: bool) -> None:
        self._copies_views = copies_views
        self._known: dict[Hashable, _Template] = {}
        self._watched: list[tuple[_Value, Hashable]] = []

    def lost_a_write(self) -> bool:
        """If so, the graph is wrong, and must be traced again without copying views."""
        return any(version_of(value) != version for value, version in self._watched)

    def call(self, run: Callable[..., Any], target: Any, args: Any, kwargs: Any, is_written: bool) -> Any:
        """`run(target, args, kwargs)`, or a copy. `is_written` tells that a copied view would not do."""
        operands: list[_Value] = []
        with torch._C.DisableTorchFunction():
            key = _key(target, args, kwargs, operands)
            template = self._known.get(key)
            if template and not (template.aliases and (is_written or not self._copies_views)):
                return self._copy(template, operands)
        if key is None or template:
            return run(target, *realized((args, kwargs)))

        tensors = list(map(_realized, operands))
        before = [_Operand(node_of(each), _describe(each), version_of(each)) for each in tensors]
        last = current_tracer().graph._root.prev
        result = run(target, *realized((args, kwargs)))
        with torch._C.DisableTorchFunction():
            if template := _template(tensors, before, last, result):
                self._known[key] = template
        return result

    def _copy(self, template: _Template, operands: Sequence[_Value]) -> Any:
        graph = current_tracer().graph
        values: dict[fx.Node, _Value] = dict(zip(template.operands, operands, strict=True))
        copies = {node: node_of(value) for node, value in values.items()}
        for node in template.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: copies.get(each, each))
            copies[node] = graph.create_node(node.op, node.target, args, kwargs, node.name)
            copies[node].meta = {name: value for name, value in node.meta.items() if name != "origin"}
        for number, node in template.writes.items():
            written = _realized(operands[number])
            written.replace_(fake_of(copies[node]))
            written.commit_update()
            written.sync()

        def copy(leaf: Any) -> Any:
            if not isinstance(leaf, Deferred):
                return leaf
            return values.setdefault(leaf.node, Deferred(copies[leaf.node], leaf.description))

        result = map_aggregate(template.result, copy)
        self._watched += [(values[node], version_of(values[node])) for node in template.aliases]
        return result


def _key(target: Any, args: Any, kwargs: Any, operands: list[_Value]) -> Hashable:
    """None for a call that is never copied. Each of its tensors is added to `operands`, once."""
    # Autocast remembers the weights that it has cast.
    if not isinstance(target, torch._ops.OpOverload) or torch.is_autocast_enabled("cpu"):
        return None
    parts: list[Hashable] = [target, *kwargs]
    numbers: dict[int, int] = {}

    def add(value: Any) -> None:
        if isinstance(value, Deferred) and value.tensor is not None:
            value = value.tensor
        if isinstance(value, list | tuple):
            parts.append(len(value))
            for each in value:
                add(each)
        elif id(value) in numbers:
            parts.append((Tensor, numbers[id(value)]))
        elif isinstance(value, Deferred | FunctionalTensor):
            numbers[id(value)] = len(operands)
            operands.append(value)
            parts.append(value.description if isinstance(value, Deferred) else _describe(value))
        elif isinstance(value, py_sym_types):
            parts.append((value.node.pytype, value.node.expr))
        else:
            parts.append(repr(value) if value is None or isinstance(value, _PLAIN) else None)

    add((*args, *kwargs.values()))
    return None if any(part is None for part in parts) else tuple(parts)


def _describe(tensor: FunctionalTensor) -> Hashable:
    """None if a rule could learn more of it than this: its value, or other strides beneath the wrapper."""
    fake = tensor.from_functional()
    if is_constant(fake):
        return None
    description = _metadata(fake)
    return description if description == _metadata(tensor) else None


def _metadata(tensor: Tensor) -> Hashable:
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return None
    sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return tensor.dtype, tensor.device, *((n.node.expr,) if isinstance(n, SymInt) else n for n in sizes)


@dataclass(frozen=True)
class _Operand:
    """As it was before a call."""

    node: fx.Node
    description: Hashable
    version: tuple[int, int]


def _template(
    tensors: Sequence[FunctionalTensor], before: Sequence[_Operand], last: fx.Node, result: Any
) -> _Template | None:
    """Of the call that has added the nodes after `last`. None if it did more than a copy would repeat."""
    writes = {}
    for number, (tensor, old) in enumerate(zip(tensors, before, strict=True)):
        if version_of(tensor) != old.version:
            is_plain = tensor.is_base_tensor() and version_of(tensor)[1] == old.version[1]
            if not is_plain or _describe(tensor) != old.description:
                return None
            writes[number] = node_of(tensor)
        elif _metadata(tensor) != old.description or node_of(tensor) is not old.node:
            return None

    nodes = {id(tensor): old.node for tensor, old in zip(tensors, before, strict=True)}
    made: dict[int, Any] = {id(each): each for each in tensors_in(result) if id(each) not in nodes}
    if not all(isinstance(each, FunctionalTensor) and _describe(each) for each in made.values()):
        return None
    nodes |= {key: node_of(each) for key, each in made.items()}

    # A size is computed from the symbols alone, so the copies can go on using the first one's node.
    added, operands = [], [old.node for old in before]
    while (last := last.next).op != "root":
        added += [] if _is_size(last) else [last]
    if any(HOST in node.meta for node in added):
        return None
    used = {each for node in added for each in node.all_input_nodes if not _is_size(each)}
    is_closed = used | {*nodes.values(), *writes.values()} <= {*operands, *added}
    if not is_closed or len(set(nodes.values())) < len(nodes):
        return None
    aliases = {
        nodes[id(each)]
        for new in made.values()
        for other in (*tensors, *made.values())
        if other is not new and torch._C._is_alias_of(new.elem, other.elem)  # type: ignore[attr-defined]
        for each in (new, other)
    }
    deferred = pytree.tree_map_only(Tensor, lambda each: Deferred(nodes[id(each)], _metadata(each)), result)
    return _Template(operands, added, deferred, writes, aliases)


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), py_sym_types)


def version_of(value: _Value) -> tuple[int, int]:
    """How often its memory has been written, and how often replaced."""
    tensor = value.tensor if isinstance(value, Deferred) else value
    if tensor is None:
        return 0, 0
    elem = tensor.elem
    return torch._functionalize_mutation_counter(elem), torch._functionalize_storage_changed_counter(elem)


def is_constant(fake: Tensor) -> bool:
    """Whether the tracer knows its value."""
    tracked = current_tracer().tensor_tracker.get(fake)
    return tracked is None or tracked.constant is not None or getattr(fake, "constant", None) is not None


def node_of(value: Deferred | Tensor) -> fx.Node:
    if isinstance(value, Deferred):
        return value.node if value.tensor is None else node_of(value.tensor)
    fake = value.from_functional() if isinstance(value, FunctionalTensor) else value
    node: fx.Node = current_tracer().tensor_tracker[fake].proxy.node
    return node


def _realized(value: _Value) -> FunctionalTensor:
    if not isinstance(value, Deferred):
        return value
    if value.tensor is None:
        value.tensor = FunctionalTensor.to_functional(fake_of(value.node))
    return value.tensor


def fake_of(node: fx.Node) -> Tensor:
    """A new tensor, which the tracer takes for the node's result."""
    with _disable_current_modes():
        fake = snapshot_fake(node.meta["val"])
    assert fake is not None
    track_tensor(fake, fx.Proxy(node, current_tracer()), constant=None, tracer=current_tracer())
    return fake


def current_tracer() -> Any:
    mode = get_proxy_mode()
    assert mode is not None
    return mode.tracer
