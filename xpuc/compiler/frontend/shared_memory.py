"""Weights that are views of each other. Each is stored by itself, so a write to one must reach the others."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from xpuc.runtime.errors import XpucError

aten = torch.ops.aten


def shared_memory_error(a: str, b: str) -> XpucError:
    return XpucError(
        f"{a!r} and {b!r} share memory that changes, in a way that cannot be compiled",
        "register one tensor that holds both, and take the views of it in forward",
    )


def _overlap(a: Tensor, b: Tensor) -> bool:
    return bool(np.shares_memory(_as_array(a), _as_array(b)))


def overlapping(tensors: Mapping[str, Tensor]) -> Iterator[list[str]]:
    """The groups of those that share memory, with the largest first."""
    by_storage: dict[int, list[list[str]]] = defaultdict(list)
    for name, tensor in tensors.items():
        if not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and tensor.is_cpu:
            groups = by_storage[id(tensor.untyped_storage())]
            joined = [group for group in groups if any(_overlap(tensor, tensors[each]) for each in group)]
            groups[:] = [*(each for each in groups if each not in joined), [*itertools.chain(*joined), name]]
    for group in itertools.chain(*by_storage.values()):
        if len(group) > 1:
            yield sorted(group, key=lambda name: (0 in tensors[name].stride(), -tensors[name].numel()))


def view_like(source: Any, base: Tensor, view: Tensor) -> Any:
    """The part of `source` that `view` is of `base`, by operators that can be written through, or None."""
    order = sorted(range(base.ndim), key=base.stride, reverse=True)
    offset, length = int(view.storage_offset() - base.storage_offset()), base.numel()
    axes = [axis for axis in range(view.ndim) if view.shape[axis] > 1 and view.stride(axis)]
    axes.sort(key=view.stride, reverse=True)
    reach = sum((view.shape[axis] - 1) * view.stride(axis) for axis in axes) + 1
    is_alike = (view.dtype, view.is_conj()) == (base.dtype, base.is_conj())
    if not (is_alike and base.permute(order).is_contiguous() and 0 <= offset <= length - reach):
        return None

    # Each axis of the view is split off the last one, which starts as the whole memory.
    part = aten.view.default(aten.permute.default(source, order), [length])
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
    placeholders = defaultdict(list)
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
    linked = copy.copy(program)
    linked._graph_module = fx.GraphModule(program.graph_module, graph)
    linked.graph_module.meta.update(program.graph_module.meta)
    return linked


def _as_array(tensor: Tensor) -> Any:
    """Its bytes, where they lie."""
    size = tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    data = torch.empty(0, dtype=torch.uint8)
    start = tensor.storage_offset() * size
    return data.set_(tensor.untyped_storage(), start, [*tensor.shape, size], [*strides, 1]).numpy()
