"""What a forward pass saves for the backward pass, and how that stays on the device."""

import itertools
import operator
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointPolicy

from xpuc.runtime.device_tensors import DeviceTensor
from xpuc.support.errors import XpucError

SAVED = "xpuc.saved"
"""On the forward graph's result and the backward graph's input: the order of the axes on the device."""

_numbers = itertools.count()
_deposits: dict[int, DeviceTensor] = {}


def partition(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Splits the joint graph. Saved activations stay on the device; autograd keeps inputs and results."""
    for node in joint.graph.nodes:
        # A checkpointed block could not draw the same numbers again.
        if "recompute" in node.meta and _is_drawn(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
    )
    results, images = outputs_of(forward.graph), _images(forward.graph)
    readers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for node in results[num_fwd_outputs:]:
        value = node.meta.get("val")
        is_on_host = base_of(node).op == "placeholder" or node in results[:num_fwd_outputs]
        if isinstance(value, Tensor) and not is_on_host:
            # A program's results are row-major, and convolutions want their channels side by side.
            order = (0, *range(2, value.ndim), 1) if node in images else axis_order(value)
            node.meta[SAVED] = readers[node.name].meta[SAVED] = order
    return forward, backward


def deposit(tensor: DeviceTensor) -> Tensor:
    """A small handle that autograd saves in its place. The tensor lasts as long as the handle's storage."""
    number = next(_numbers)
    storage = np.array(number, np.int64)
    _deposits[number] = tensor
    weakref.finalize(storage, _deposits.pop, number)
    return torch.from_numpy(storage)


def redeem(ticket: Tensor) -> DeviceTensor:
    if ticket.dtype != torch.int64 or (tensor := _deposits.get(int(ticket))) is None:
        raise XpucError(
            "an activation that was saved on the device is gone, because a hook replaced it",
            "do not use saved_tensors_hooks that copy tensors around a model that xpuc compiles",
        )
    return tensor


def outputs_of(graph: fx.Graph) -> list[Any]:
    return pytree.tree_leaves(graph.output_node().args)


def base_of(node: fx.Node) -> fx.Node:
    """The tensor that it is a view of, or else itself."""
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    return base_of(maker.all_input_nodes[0]) if getattr(maker.target, "is_view", False) else node


def axis_order(tensor: Tensor) -> tuple[int, ...]:
    """The axes by falling stride. One whose stride means nothing keeps its place."""
    steps = steps_of(tensor)
    ordered = iter(sorted(steps, key=steps.__getitem__, reverse=True))
    return tuple(next(ordered) if axis in steps else axis for axis in range(tensor.ndim))


def steps_of(tensor: Tensor) -> dict[int, int]:
    """By axis, the strides that matter."""
    pairs = enumerate(zip(map(as_traced, tensor.shape), map(as_traced, tensor.stride()), strict=True))
    return {axis: step for axis, (extent, step) in pairs if extent > 1 and step}


def as_traced(size: int | torch.SymInt) -> int:
    """Unlike `int`, it does not fix a symbolic size."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def _is_drawn(node: fx.Node) -> bool:
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    return torch.Tag.nondeterministic_seeded in getattr(maker.target, "tags", ())


def _images(graph: fx.Graph) -> set[fx.Node]:
    """The results of convolutions, and what is computed from them with the same axes."""
    ranks: dict[fx.Node, int] = {}
    for node in graph.nodes:
        first = pytree.tree_leaves(node.meta.get("val"))[:1]
        if first and isinstance(first[0], Tensor) and base_of(node) is node:
            follows = any(ranks.get(each) == first[0].ndim for each in node.all_input_nodes)
            if follows or node.target is torch.ops.aten.convolution.default:
                ranks[node] = first[0].ndim
    return set(ranks)
