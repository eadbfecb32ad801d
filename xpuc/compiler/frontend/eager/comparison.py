"""Comparing a captured graph with eager PyTorch, on the example.

Both run PyTorch's own operators, so they differ only where capture went another way than a real call.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from xpuc.compiler.frontend.capture.sources import origin_of_node
from xpuc.compiler.frontend.eager.dataflow import Dataflow
from xpuc.support.errors import XpucError

_RESULT = OutputKind.USER_OUTPUT
_LARGEST = 2**20
"""A tensor with more elements is compared by that many sums."""


@dataclass(frozen=True)
class Summary:
    shape: torch.Size
    dtype: torch.dtype
    values: Tensor | None
    """None, if they are random."""


@dataclass(frozen=True)
class Expected:
    """What a call gave in PyTorch."""

    culprit: str
    inputs: Sequence[Any]
    results: Sequence[Any]
    states: dict[str, Any]
    precision: float
    """The largest epsilon among the dtypes that it computed in."""


def summarized(value: Any, flow: Dataflow) -> Any:
    if not isinstance(value, Tensor):
        return value
    flat = value.detach().flatten()
    whole = len(flat) - len(flat) % _LARGEST
    if flow.is_random(value):
        return Summary(value.shape, value.dtype, None)
    if whole:
        flat = torch.cat([flat[:whole].view(-1, _LARGEST).sum(0), flat[whole:]])
    return Summary(value.shape, value.dtype, flat.clone())


def compare_with_eager(program: ExportedProgram, expected: Expected, only_first: bool = False) -> None:
    """With `only_first`, the program is functional, and only what its first result needs is run."""
    if only_first:
        expected = replace(expected, results=expected.results[:1], states={})
    for what, node, found, wanted in _pairs(program, expected, only_first):
        if not _agree(found, wanted, expected.precision):
            site = (
                origin_of_node(node, 0).site if isinstance(node, fx.Node) and node.op != "placeholder" else ""
            )
            raise XpucError(
                f"what torch.export captured of {expected.culprit} differs from PyTorch on the example, "
                f"in {what}{site and ', from '}{site}",
                "look for code that tests torch.compiler.is_compiling() or the type of a tensor or a size, "
                "that writes through .data or NumPy, or that reads a value which changes between calls",
            )


def _pairs(
    program: ExportedProgram, expected: Expected, only_first: bool
) -> Iterator[tuple[str, Any, Any, Any]]:
    """There are none if PyTorch cannot run the graph, though it may well compile."""
    weights: dict[Any, Any] = {**program.state_dict, **program.constants}
    signature, flow = program.graph_signature, Dataflow()
    nodes: Any = program.graph.output_node().args[0]
    returned = [n for n, spec in zip(nodes, signature.output_specs, strict=True) if spec.kind == _RESULT]
    skipped = _unneeded(program.graph, returned[0]) if only_first else {}
    with flow.call():
        inputs = (flow.given(x, n) if isinstance(x, Tensor) else x for n, x in enumerate(expected.inputs))
        try:
            given = [weights[spec.target] if spec.target else next(inputs) for spec in signature.input_specs]
            with flow:
                outputs = fx.Interpreter(program.graph_module).run(*given, initial_env=skipped)
        except Exception:
            return
        results: list[tuple[Any, Any]] = []
        for spec, node, output in zip(signature.output_specs, nodes, outputs, strict=True):
            if spec.kind != _RESULT:
                weights[spec.target] = output
            elif not (only_first and results):
                results.append((node, summarized(output, flow)))
        states = {name: summarized(weights[name], flow) for name in expected.states if name in weights}
    if flow.has_values:
        yield "the number of results", None, len(results), len(expected.results)
        for place, ((node, found), wanted) in enumerate(zip(results, expected.results, strict=True)):
            yield f"result {place}", node, found, wanted
        for name, found in states.items():
            yield f"the new value of {name}", None, found, expected.states[name]


def _unneeded(graph: fx.Graph, result: fx.Node) -> dict[fx.Node, Any]:
    needed = {result}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return {node: None for node in graph.nodes if node.op == "call_function" and node not in needed}


def _agree(found: Any, wanted: Any, precision: float) -> bool:
    if not (isinstance(found, Summary) and isinstance(wanted, Summary)):
        return bool(found == wanted or (found != found and wanted != wanted))
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    if found.values is None or wanted.values is None:
        return True
    if not (wanted.dtype.is_floating_point or wanted.dtype.is_complex):
        # In half precision, rounding decides an argmax.
        return precision > torch.finfo(torch.float32).eps or torch.equal(found.values, wanted.values)
    # A model may take a faster way outside export, which rounds differently and overflows elsewhere.
    a, b = (each.values.to(torch.complex128) for each in (found, wanted))  # type: ignore[union-attr]
    finite = a.isfinite() & b.isfinite()
    if precision <= torch.finfo(torch.float32).eps and not torch.equal(a.isfinite(), b.isfinite()):
        return False
    tolerance = 4 * max(precision, torch.finfo(torch.float32).eps) ** 0.5
    return not (a - b)[finite].norm() > tolerance * b[finite].norm()
