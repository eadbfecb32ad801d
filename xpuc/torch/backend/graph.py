"""A forward or a backward graph, called as AOTAutograd calls it."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy
from torch import Tensor, fx
from torch.types import py_sym_types

from xpuc.compiler.frontend.sizes.symbols import expression_of
from xpuc.compiler.frontend.tracing.factorizations import make_self_contained
from xpuc.format.tensors import to_torch
from xpuc.runtime.device_tensors import DeviceTensor
from xpuc.support.errors import XpucError
from xpuc.torch.backend.computation import Computation, Port, carrier
from xpuc.torch.backend.programs import Programs
from xpuc.torch.backend.saved import SAVED, base_of, deposit, outputs_of, redeem


class Graph:
    """The device computes the tensors. The host works out sizes, and makes the views that must be aliases."""

    def __init__(self, module: fx.GraphModule, options: Mapping[str, Any]) -> None:
        make_self_contained(module.graph)
        self._placeholders = list(module.graph.find_nodes(op="placeholder"))
        self._outputs = outputs_of(module.graph)
        self._computation = Computation(module, _computed(self._outputs))
        self._programs = Programs(self._computation, options)
        self._sizes = {
            node: expression_of(value)
            for node in module.graph.nodes
            if isinstance(value := node.meta.get("val"), py_sym_types)
        }

    def __call__(self, *arguments: Any) -> list[Any]:
        values = dict(zip(self._placeholders, arguments, strict=True))
        computation, programs = self._computation, self._programs
        if computation.results:
            inputs = [_entering(port, values[port.node], programs.on_host) for port in computation.inputs]
            results = programs.run(inputs + [carrier(values[node]) for node in computation.numbers])
            for port, result in zip(computation.results, results, strict=True):
                values[port.node] = _leaving(port, result)
        return [self._value_of(each, values) if isinstance(each, fx.Node) else each for each in self._outputs]

    def _value_of(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if node not in values and node in self._sizes:
            known = tuple(
                (self._sizes[each], values[each]) for each in self._placeholders if each in self._sizes
            )
            values[node] = _evaluate(self._sizes[node], known)
        elif node not in values:
            view: Any = node.target
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: self._value_of(each, values))
            values[node] = view(*args, **kwargs)
        return values[node]


def _computed(outputs: Sequence[Any]) -> list[fx.Node]:
    """Where outputs share memory with an input or with each other, the device gives at most their base."""
    tensors = [
        node
        for node in dict.fromkeys(each for each in outputs if isinstance(each, fx.Node))
        if isinstance(node.meta.get("val"), Tensor)
    ]
    bases = {node: base_of(node) for node in tensors if SAVED not in node.meta}
    sharers = Counter(bases.values())
    computed = []
    for node in tensors:
        base = bases.get(node, node)
        if SAVED in base.meta or (base.op != "placeholder" and sharers[base] == 1):
            computed.append(node)
        elif base.op != "placeholder":
            computed.append(base)
    return list(dict.fromkeys(computed))


def _entering(port: Port, tensor: Tensor, on_host: bool) -> Any:
    if port.is_saved:
        return tensor if on_host else redeem(tensor)
    if not tensor.is_cpu:
        raise XpucError(
            f"the backend xpuc takes tensors on the CPU, and one is on {tensor.device}",
            'leave the model and its inputs on the CPU, and choose a device with options={"device": ...}',
        )
    return tensor.permute(port.order) if port.is_permuted else tensor


def _leaving(port: Port, result: Any) -> Any:
    if isinstance(result, DeviceTensor):
        return deposit(result)
    tensor = to_torch(result) if isinstance(result, np.ndarray) else result
    # Autograd would refuse a later write to a view that was made here.
    return tensor.permute(port.inverse).detach() if port.is_permuted and not port.is_saved else tensor


@functools.lru_cache(4096)
def _evaluate(size: sympy.Expr, known: tuple[tuple[sympy.Expr, Any], ...]) -> Any:
    value = size.xreplace({symbol: sympy.sympify(number) for symbol, number in known})
    return int(value) if value.is_Integer else float(value) if value.is_Number else bool(value)
