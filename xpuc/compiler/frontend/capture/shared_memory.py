"""Weights that are views of each other. Each is stored by itself, so a write to one must reach the others."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from xpuc.support.errors import XpucError

aten = torch.ops.aten


def shared_memory_error(a: str, b: str) -> XpucError:
    return XpucError(
        f"{a!r} and {b!r} share memory that changes, in a way that cannot be compiled",
        "register one tensor that holds both, and take the views of it in forward",
    )


def overlapping(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The groups of those that share memory, with the largest first."""
    arrays = {name: _as_array(tensor) for name, tensor in tensors.items() if _has_memory(tensor)}
    groups = {name: [name] for name in arrays}
    reaching: list[str] = []
    for name in sorted(arrays, key=lambda name: tensors[name].data_ptr()):
        reaching = [other for other in reaching if np.may_share_memory(arrays[name], arrays[other])]
        for other in reaching:
            if groups[name] is not groups[other] and np.shares_memory(arrays[name], arrays[other]):
                joined = groups[other] + groups[name]
                groups |= dict.fromkeys(joined, joined)
        reaching.append(name)
    return [
        sorted(group, key=lambda name: (0 in tensors[name].stride(), -tensors[name].numel()))
        for name, group in groups.items()
        if len(group) > 1 and name == group[0]
    ]


def shares_memory(tensor: Tensor, array: Any) -> bool:
    return _has_memory(tensor) and np.shares_memory(_as_array(tensor), array)


def view_like(source: Any, base: Tensor, view: Tensor) -> Any:
    """The part of `source` that `view` is of `base`, by operators that can be written through, or None."""
    order = sorted(range(base.ndim), key=base.stride, reverse=True)
    offset, length = (view.data_ptr() - base.data_ptr()) // base.itemsize, base.numel()
    is_dense = 0 not in base.stride() and _reach(base) == length
    axes = [axis for axis in range(view.ndim) if view.shape[axis] > 1 and view.stride(axis)]
    axes.sort(key=view.stride, reverse=True)
    reach = _reach(view)
    is_alike = (view.dtype, view.is_conj()) == (base.dtype, base.is_conj())
    if not (is_alike and is_dense and 0 <= offset <= length - reach):
        return None

    # Each axis of the view is split off the last one, which starts as the whole memory.
    part = aten.reshape.default(aten.permute.default(source, order), [length])
    sizes: list[int] = []
    for axis in axes[:-1]:
        size, stride = view.shape[axis], view.stride(axis)
        reach -= (size - 1) * stride
        start = min(offset, length - size * stride)
        if start < 0 or offset - start + reach > stride:
            return None
        sizes.append(size)
        part = aten.view.default(aten.slice.Tensor(part, -1, start, start + size * stride), [*sizes, stride])
        offset, length = offset - start, stride
    part = aten.slice.Tensor(part, -1, offset, offset + reach, view.stride(axes[-1]) if axes else 1)
    if axes:
        part = aten.permute.default(part, [axes.index(axis) for axis in sorted(axes)])
    part = aten.view.default(part, [size if axis in axes else 1 for axis, size in enumerate(view.shape)])
    return aten.expand.default(part, list(view.shape)) if 0 in view.stride() else part


def with_shared_writes(
    program: ExportedProgram, owners: Mapping[str, str], states: Collection[str]
) -> ExportedProgram | None:
    """A copy that computes with views of the largest of each group, and updates the others at its end.

    None, if the program writes no memory that is shared.
    """
    weights: dict[str, Any] = {**program.state_dict, **program.constants}
    tensors = {owner: weights[owner] for owner in owners.values()}
    groups = [group for group in overlapping(tensors) if any(name in states for name in group)]
    if not groups:
        return None
    graph = copy.deepcopy(program.graph)
    exported, placeholders = set(graph.nodes), defaultdict(list)
    for spec, node in zip(program.graph_signature.input_specs, graph.nodes, strict=False):
        placeholders[owners.get(spec.target or "")].append(node)
    # A functional program has already lost the order of its writes.
    is_functional = any(spec.kind != OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs)
    first = next(node for node in graph.nodes if node.op != "placeholder")
    tracer = fx.proxy.GraphAppendingTracer(graph)
    for base, *views in groups:
        for name in views:
            with graph.inserting_before(first):
                view = view_like(fx.Proxy(placeholders[base][0], tracer), tensors[base], tensors[name])
            if view is None or is_functional:
                raise shared_memory_error(base, name)
            for node in placeholders[name]:
                node.replace_all_uses_with(view.node)
            with graph.inserting_before(graph.output_node()):
                graph.call_function(aten.copy_.default, (placeholders[name][0], view.node))
    for node in graph.nodes:
        if node.op == "call_function" and node not in exported:
            operands: Any = fx.map_arg(node.args, lambda each: each.meta["val"])
            node.meta["val"] = operands[0] if node.target is aten.copy_.default else node.target(*operands)
    linked = copy.copy(program)
    linked._graph_module = fx.GraphModule(program.graph_module, graph)
    linked.graph_module.meta.update(program.graph_module.meta)
    return linked


def _reach(tensor: Tensor) -> int:
    """How many elements lie from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _has_memory(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_cpu and not tensor.is_nested and tensor.numel() > 0


def _as_array(tensor: Tensor) -> Any:
    """Its bytes, where they lie. After `numpy()` it could never be resized again."""
    size = tensor.itemsize
    strides = (*(stride * size for stride in tensor.stride()), 1)
    memory = {"data": (tensor.data_ptr(), True), "shape": (*tensor.shape, size), "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "typestr": "|u1", **memory}))
