"""The part of a graph that the device computes, as a function of dense tensors alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram
from torch.fx.traceback import preserve_node_meta

from xpuc.compiler.frontend.capture.functions import capture
from xpuc.compiler.frontend.capture.sources import origin_of_node
from xpuc.compiler.frontend.decompositions.rules import aten
from xpuc.compiler.frontend.decompositions.strides import ADDRESSING
from xpuc.compiler.frontend.graphs import ancestors
from xpuc.compiler.frontend.sizes.symbols import expression_of
from xpuc.format.symbols import Shape
from xpuc.ir.origin import Refusal, refusal_error
from xpuc.torch.backend.saved import SAVED, as_traced, axis_order, steps_of

_LEAST_BOUND = 2**16
"""With no bound on a size, every reduction over it would be split."""


@dataclass(frozen=True)
class Port:
    """A tensor that enters or leaves the device's program, with its axes in the order of its memory."""

    node: fx.Node
    order: tuple[int, ...]
    extents: tuple[sympy.Expr, ...]
    dtype: torch.dtype
    is_saved: bool

    @staticmethod
    def of(node: fx.Node) -> "Port":
        value = node.meta["val"]
        order = node.meta.get(SAVED) or axis_order(value)
        extents = tuple(expression_of(value.shape[axis]) for axis in order)
        return Port(node, order, extents, value.dtype, SAVED in node.meta)

    @cached_property
    def is_permuted(self) -> bool:
        return self.order != tuple(sorted(self.order))

    @property
    def inverse(self) -> list[int]:
        return [int(axis) for axis in np.argsort(self.order)]


class Computation:
    """It takes `inputs`, then a `carrier` for each of `numbers`, and gives `results`."""

    def __init__(self, module: fx.GraphModule, results: Sequence[fx.Node]) -> None:
        needed = _needed(module.graph, results)
        given = [node for node in needed if node.op == "placeholder"]
        self.inputs = [Port.of(node) for node in given if isinstance(node.meta["val"], Tensor)]
        self.results = [Port.of(node) for node in results]

        graph = fx.Graph()
        copies = {port.node: graph.placeholder(f"x{place}") for place, port in enumerate(self.inputs)}
        extents = {
            extent: (copies[port.node], axis)
            for port in self.inputs
            for axis, extent in enumerate(port.extents)
        }
        scalars = {node: expression_of(node.meta["val"]) for node in given if node not in copies}
        self.numbers = [node for node, value in scalars.items() if value not in extents]
        carriers = {node: graph.placeholder(f"n{place}") for place, node in enumerate(self.numbers)}
        for node, value in scalars.items():
            if node in carriers:
                copies[node] = graph.call_function(_carried, (carriers[node],))
            else:
                copies[node] = graph.call_function(aten.sym_size.int, extents[value])
        for port in self.inputs:
            copies[port.node] = _permuted(copies[port.node], port.inverse)

        ports, stored = {port.node: port for port in self.results}, {}
        for node in needed:
            if node.op != "placeholder":
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].target = _REPLACED.get(node.target, node.target)
            if node in ports:
                stored[node] = _permuted(copies[node], ports[node].order)
        graph.output([stored[node] for node in results])
        self._module = fx.GraphModule(module, graph)

    def identity(self) -> Iterator[str | bytes]:
        """All that the exported program depends on, but the example's sizes."""
        yield self._module.code
        yield str([(port.extents, port.dtype) for port in self.inputs])
        for node in self._module.graph.nodes:
            # The messages of faults have the user's lines.
            yield origin_of_node(node, 0).site
            if node.op == "get_attr" and isinstance(value := getattr(self._module, node.target), Tensor):
                yield f"{value.dtype}{value.shape}"
                yield value.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()

    def export(self, shapes: Sequence[Shape]) -> ExportedProgram:
        """For these shapes of its arguments, and for as many others as the operators allow."""
        dtypes = [port.dtype for port in self.inputs] + [torch.uint8] * len(self.numbers)
        varying = [[not extent.is_number for extent in port.extents] for port in self.inputs]
        varying += [[True, True, False]] * len(self.numbers)
        examples, dims = {}, {}
        for node, shape, dtype, axes in zip(self._module.graph.nodes, shapes, dtypes, varying, strict=False):
            with torch.inference_mode(False):
                examples[node.name] = torch.empty(shape, dtype=dtype, device="cpu")
            dims[node.name] = {
                axis: Dim.AUTO(max=max(16 * extent, _LEAST_BOUND))
                for axis, extent in enumerate(shape)
                if axes[axis] and extent > 1
            }
        dims = dims if any(dims.values()) else {}
        return capture(
            self._replay, {}, examples, dims, differentiates=False, culprit="a graph of torch.compile"
        )

    def _replay(self, _: object, arguments: dict[str, Tensor]) -> Any:
        sizes: dict[sympy.Expr, int] = {}
        for port, tensor in zip(self.inputs, arguments.values(), strict=False):
            for extent, size in zip(port.extents, tensor.shape, strict=True):
                torch._check(sizes.setdefault(extent, size) == size)
        with preserve_node_meta():
            return _Replay(self._module).run(*arguments.values())


class _Replay(fx.Interpreter):
    def run_node(self, n: fx.Node) -> Any:
        if n.target in ADDRESSING:
            operand = n.all_input_nodes[0]
            if "val" not in operand.meta or _layout(self.env[operand]) != _layout(operand.meta["val"]):
                raise refusal_error(
                    [Refusal(origin_of_node(n, 0), "its tensor lies otherwise on the device")],
                    hint="call clone() on the tensor first",
                )
        return super().run_node(n)


def carrier(number: int) -> Tensor:
    """Encodes an integer in the shape of an empty tensor, since a program takes only tensors."""
    return torch.empty((max(number, 0), max(-number, 0), 0), dtype=torch.uint8, device="cpu")


def _carried(carrier: Tensor) -> int:
    return carrier.shape[0] - carrier.shape[1]


def _needed(graph: fx.Graph, results: Sequence[fx.Node]) -> list[fx.Node]:
    effects = (n for n in graph.nodes if n.op == "call_function" and n.is_impure(impure_random=False))
    needed = ancestors([*results, *effects])
    return [node for node in graph.nodes if node in needed]


def _permuted(node: fx.Node, order: Sequence[int]) -> fx.Node:
    if list(order) == sorted(order):
        return node
    return node.graph.call_function(aten.permute.default, (node, list(order)))


def _layout(tensor: Any) -> object:
    return steps_of(tensor), as_traced(tensor.storage_offset())


def _attention(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False, **options: Any
) -> tuple[Tensor, Tensor]:
    """The second result is for the backward operator alone, whose rule has no use for it."""
    shares = bool(query.shape[1] != key.shape[1])
    result = aten.scaled_dot_product_attention(
        query, key, value, dropout_p=dropout_p, is_causal=is_causal, enable_gqa=shares, **options
    )
    return result, query.new_zeros(query.shape[:-1], dtype=torch.promote_types(query.dtype, torch.float32))


_REPLACED: dict[Any, Any] = {
    # A view counts on the strides that were traced.
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
}
