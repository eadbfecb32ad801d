"""Comparing a captured graph with eager PyTorch, on the example.

Both run PyTorch's own operators, so they differ only where capture went another way than a real call. That
may be a faster way to the same result, which rounds differently.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from xpuc.compiler.frontend.capture.examples import Example, graph_arguments
from xpuc.compiler.frontend.capture.sources import origin_of_node
from xpuc.compiler.frontend.eager.value_numbering import ValueNumbering
from xpuc.compiler.frontend.graphs import ancestors
from xpuc.support.errors import XpucError

_SINGLE_EPSILON = torch.finfo(torch.float32).eps
_LEAST_TOLERANCE = 5e-4
_SMALLEST_MASK = 2**13
"""Models mask with -1e4, -1e9 or the lowest float, which says nothing of how large their results are."""
_SPREAD = 32
"""How many times the median error the largest may be, if both come from rounding."""
_BLOCK = 2**22
"""So many elements are compared at a time, which bounds the memory that it takes."""
_SMALL = 2**14
"""Up to so many elements, a copy costs too little to look for zeros."""


@dataclass(frozen=True)
class SavedTensor:
    shape: torch.Size
    dtype: torch.dtype
    values: Tensor | None
    """Flattened, and sparse if nearly all are zero, as in a KV cache. None if they are random."""


@dataclass(frozen=True)
class Expected:
    """What a call gave in eager PyTorch."""

    culprit: str
    results: Sequence[Any]
    states: dict[str, Any]
    epsilon: float
    """The largest among the dtypes that it computed in."""
    discretized: Sequence[Tensor]
    """See `ValueNumbering.discretized`."""


def saved(value: Any, numbering: ValueNumbering) -> Any:
    """A result or a state, as it is kept for the comparison."""
    if not isinstance(value, Tensor):
        return value
    if numbering.is_random(value):
        return SavedTensor(value.shape, value.dtype, None)
    flat = value.detach().flatten()
    if len(flat) > _SMALL and flat.bool().count_nonzero() < len(flat) // 8:
        # PyTorch has no sparse tensors of float8, or of the wider unsigned integers.
        with suppress(NotImplementedError):
            return SavedTensor(value.shape, value.dtype, flat.to_sparse())
    return SavedTensor(value.shape, value.dtype, flat.clone())


def compare_with_eager(
    program: ExportedProgram, example: Example, expected: Expected, only_first: bool = False
) -> None:
    """With `only_first`, the program is functional, and only what its first result needs is run."""
    numbering = ValueNumbering()
    for what, node, found, wanted in _run(program, example, expected, numbering, only_first):
        if not _agree(found, wanted, expected, numbering):
            is_computed = isinstance(node, fx.Node) and node.op != "placeholder"
            site = origin_of_node(node, 0).site if is_computed else ""
            raise XpucError(
                f"what torch.export captured of {expected.culprit} differs from PyTorch on the example, "
                f"in {what}{site and ', from '}{site}",
                "look for code that tests torch.compiler.is_compiling() or the type of a tensor or a size, "
                "that writes through NumPy, or that reads a value which changes between calls",
            )


def _run(
    program: ExportedProgram,
    example: Example,
    expected: Expected,
    numbering: ValueNumbering,
    only_first: bool,
) -> Iterator[tuple[str, Any, Any, Any]]:
    """The name, the node, the graph's value and eager's of each result and state.

    There are none if PyTorch cannot run the graph, though it may well compile.
    """
    weights: dict[Any, Any] = {**program.state_dict, **program.constants}
    specs = program.graph_signature.output_specs
    nodes: Any = program.graph.output_node().args[0]
    places = [place for place, spec in enumerate(specs) if spec.kind == OutputKind.USER_OUTPUT]
    places, names = (places[:1], []) if only_first else (places, [n for n in expected.states if n in weights])
    skipped = _unneeded(program.graph, nodes[places[0]]) if only_first else {}
    with numbering.call():
        inputs = [numbering.given(x, n) if isinstance(x, Tensor) else x for n, x in enumerate(example)]
        try:
            arguments = graph_arguments(program, inputs)
            with numbering:
                outputs = fx.Interpreter(program.graph_module).run(*arguments, initial_env=skipped)
        except Exception:
            return
        weights |= {spec.target: output for spec, output in zip(specs, outputs, strict=True)}
        results = [saved(outputs[place], numbering) for place in places]
        states = {name: saved(weights[name], numbering) for name in names}
    if numbering.has_values:
        yield "the number of results", None, len(results), len(expected.results)
        for number, (place, found, wanted) in enumerate(zip(places, results, expected.results, strict=True)):
            yield f"result {number}", nodes[place], found, wanted
        for name, found in states.items():
            yield f"the new value of {name}", None, found, expected.states[name]


def _unneeded(graph: fx.Graph, result: fx.Node) -> dict[fx.Node, Any]:
    needed = ancestors([result])
    return {node: None for node in graph.nodes if node.op == "call_function" and node not in needed}


def _agree(found: Any, wanted: Any, expected: Expected, numbering: ValueNumbering) -> bool:
    if not (isinstance(found, SavedTensor) and isinstance(wanted, SavedTensor)):
        return bool(found == wanted or (found != found and wanted != wanted))
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    if found.values is None or wanted.values is None:
        return True
    a, b = found.values.to_dense(), wanted.values.to_dense()
    if torch.equal(a, b):
        return True
    if not (b.is_floating_point() or b.is_complex()):
        return _rounding_may_decide(numbering.discretized, expected)
    blocks = zip(a.split(_BLOCK), b.split(_BLOCK), strict=True)
    return all(_within_rounding(*pair, expected.epsilon) for pair in blocks)


def _rounding_may_decide(discretized: Sequence[Tensor], expected: Expected) -> bool:
    """Whether an argmax or the like got operands in half precision that differ from eager's by rounding."""
    for found in discretized if expected.epsilon > _SINGLE_EPSILON else ():
        alike = [each for each in expected.discretized if each.shape == found.shape]
        if not any(torch.equal(found.nan_to_num(), each.nan_to_num()) for each in alike) and any(
            _within_rounding(found, each, expected.epsilon) for each in alike
        ):
            return True
    return False


def _within_rounding(found: Tensor, wanted: Tensor, epsilon: float) -> bool:
    """Each element's error is taken relative to its own magnitude plus the tensor's median magnitude.

    Rounding leaves small errors all over, so the median error must be small, and no error far above it.
    """
    a, b = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in (found, wanted))
    a, b = a.double(), b.double()
    finite = a.isfinite() & b.isfinite()
    # In half precision, another way to the same result may overflow elsewhere.
    if epsilon <= _SINGLE_EPSILON and not torch.allclose(a[~finite], b[~finite], equal_nan=True):
        return False
    is_filler = (a == b) & ((b == 0) | (b.abs() >= _SMALLEST_MASK))
    a, b = a[finite & ~is_filler], b[finite & ~is_filler]
    if not len(b):
        return True
    magnitudes = torch.maximum(a.abs(), b.abs())
    errors = (a - b).abs() / (magnitudes + magnitudes.median())
    tolerance, typical = max(4 * epsilon, _LEAST_TOLERANCE), errors.median()
    return bool(typical <= tolerance and errors.max() <= 2 * tolerance + _SPREAD * typical)
