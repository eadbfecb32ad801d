"""The front end's steps in order: export, decompose, lower, describe."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy.typing as npt
import torch
from torch._decomp import decomposition_table as pytorch_decompositions
from torch.export import ExportedProgram
from torch_mlir import ir

from xpuc.compiler.failures import Reproducer, internal_error, reporting
from xpuc.compiler.frontend.capture.assignments import recording_assignments, refuse_lost_assignments
from xpuc.compiler.frontend.capture.examples import Example, resolve_example
from xpuc.compiler.frontend.capture.export import (
    Source,
    example_arguments,
    exported_program,
    quiet,
    sizes_with_lower_bounds,
)
from xpuc.compiler.frontend.capture.shared_memory import with_shared_writes
from xpuc.compiler.frontend.capture.weights import Weights, collect_weights
from xpuc.compiler.frontend.decompositions import decomposition_table
from xpuc.compiler.frontend.eager.comparison import compare_with_eager
from xpuc.compiler.frontend.eager.dry_run import DryRun
from xpuc.compiler.frontend.eager.other_paths import export_stateless_paths
from xpuc.compiler.frontend.lowering.direct import LOWERINGS
from xpuc.compiler.frontend.lowering.lower import (
    LoweringError,
    failing_nodes,
    lower,
    reproduce_import,
    reproduce_lowering,
)
from xpuc.compiler.frontend.paths.empty_axes import axes_from_zero
from xpuc.compiler.frontend.paths.explore import export_paths
from xpuc.compiler.frontend.signature import describe_signature
from xpuc.compiler.frontend.sizes.branches import compare_branches
from xpuc.compiler.frontend.sizes.checks import refusing_size_one
from xpuc.compiler.frontend.sizes.symbols import Symbols
from xpuc.compiler.frontend.tracing.trace import Trace, trace
from xpuc.format.manifest import MAIN, Signature, TensorSpec, Weight
from xpuc.format.weights import RANDOM_STATE, initial_state
from xpuc.ir.dialect import REPORTED, SYMBOLS, ValueAttributes
from xpuc.ir.ops import to_attribute
from xpuc.ir.origin import Refusal, refusal_error
from xpuc.ir.shapes import LARGEST_INDEX
from xpuc.support.errors import XpucError


@dataclass(frozen=True)
class ImportedModel:
    """A model as a function for each entry point.

    Each argument has one of the attributes `xpuc.input`, `xpuc.weight` and `xpuc.state`, and an input with
    symbolic extents has `xpuc.shape`. The results are the signature's outputs, then the new value of each
    state, marked `xpuc.state`. The module's `xpuc.symbols` holds the bounds of the symbols. A complex
    tensor is a real one with a last axis of 2, and such a weight is marked `xpuc.exact`: it keeps its dtype.
    """

    module: ir.Module
    signatures: dict[str, Signature]
    weights: tuple[Weight, ...]
    values: dict[str, npt.NDArray[Any]]
    """Read-only views of the model's own memory, in the model's own strides."""
    programs: dict[str, ExportedProgram]
    """What each entry point was imported from."""
    examples: dict[str, Example]
    """What to run each of those programs on."""


def import_entry(
    source: Source, entry: str, dry_run: DryRun, context: ir.Context, report: Callable[[str], None]
) -> ImportedModel:
    """Imports it as `@main`. `dry_run` has called a module in PyTorch, as `entry`."""
    model = source.model
    if isinstance(model, torch.nn.Module):
        report("export")

    def export_path() -> ExportedProgram:
        with dry_run.restoring(), recording_assignments(model, dry_run.note_sizes):
            return exported_program(source)

    empty_axes = axes_from_zero(source)
    with quiet():
        program = export_stateless_paths(model, export_path, empty_axes, dry_run)
        weights = collect_weights(program)
    traced, module = _decompose_and_lower(program, weights, report, context)
    if isinstance(model, ExportedProgram):
        refuse_lost_assignments(program, traced.states)
    if linked := with_shared_writes(program, weights.owners, traced.states):
        traced, module = _decompose_and_lower(linked, weights, report, context)
    example = resolve_example(program, example_arguments(source.args, source.kwargs))
    with quiet(), dry_run.restoring():
        if expected := dry_run.expected.pop(entry, None):
            compare_with_eager(program, example, expected)
        symbols = Symbols(program, sizes_with_lower_bounds(source), traced.data_symbols)
        if isinstance(model, torch.nn.Module):
            compare_branches(program, symbols, partial(export_paths, model, export_path, empty_axes))
        signature = describe_signature(program, traced, symbols, model)
        signature = refusing_size_one(signature, model, program, traced, symbols)
    _annotate(module, traced, signature, symbols, weights)
    described = tuple(replace(weight, mutable=weight.name in traced.states) for weight in weights.described)
    values = weights.values
    if RANDOM_STATE.name in traced.states:
        described, values = (*described, RANDOM_STATE), values | {RANDOM_STATE.name: initial_state(0)}
    return ImportedModel(
        module, {MAIN: signature}, described, values, {MAIN: linked or program}, {MAIN: example}
    )


def _decompose_and_lower(
    program: ExportedProgram, weights: Weights, report: Callable[[str], None], context: ir.Context
) -> tuple[Trace, ir.Module]:
    """Decomposes once, unless torch-mlir turns down an operator that PyTorch can break up further."""
    fallbacks: dict[Any, Callable[..., Any]] = {}
    while True:
        report("decompose")
        with quiet(), reporting("decomposing", partial(reproduce_import, program)):
            traced = trace(program, weights.owners, decomposition_table(kept=LOWERINGS) | fallbacks)
        report("import")
        symbols = Symbols(program, data=traced.data_symbols)
        failure = None
        if not traced.refusals:
            try:
                with quiet():
                    return traced, lower(traced.graph, symbols, context)
            except LoweringError as error:
                failure = error

        with quiet():
            failing = failing_nodes(traced.graph, symbols, {refusal.origin for refusal in traced.refusals})
        untried: list[Any] = [node.target for node in failing if node.target not in fallbacks]
        further = {target: rule for target in untried if (rule := pytorch_decompositions.get(target))}
        if not further:
            refusals = traced.refusals + [Refusal(node.meta["origin"]) for node in failing]
            raise _refuse(refusals, failure, partial(reproduce_lowering, program, traced.graph)) from failure
        fallbacks |= further


def _refuse(refusals: list[Refusal], failure: LoweringError | None, reproducer: Reproducer) -> XpucError:
    if not refusals and failure:
        refusals = [Refusal(origin) for origin in failure.origins]
    if not refusals:
        return internal_error("lowering to linalg", str(failure), reproducer)
    return refusal_error(sorted(refusals, key=lambda refusal: refusal.origin.call))


def _annotate(
    module: ir.Module, traced: Trace, signature: Signature, symbols: Symbols, weights: Weights
) -> None:
    arguments = []
    for spec in signature.inputs:
        arguments.append(ValueAttributes(input=spec.name))
        if not all(isinstance(extent, int) for extent in spec.shape):
            arguments[-1].shape = (*spec.shape, 2) if _has_parts(spec) else spec.shape
    in_parts = {weight.name for weight in weights.described if _has_parts(weight)}
    for name in traced.weights:
        arguments.append(
            ValueAttributes(state=name) if name in traced.states else ValueAttributes(weight=name)
        )
        arguments[-1].exact = name in in_parts
    results = [ValueAttributes(state=name) for name in (*[None] * len(signature.outputs), *traced.states)]
    bounds = {symbol.name: _bounds(symbol.lower, symbol.upper) for symbol in signature.symbols}
    for name, each in symbols.from_data.items():
        bounds[name] = () if each.is_float else _bounds(max(each.lower, -LARGEST_INDEX - 1), each.upper)
    with module.context:
        main = module.body.operations[0]
        if signature.data_symbols:
            REPORTED.set(main, tuple(symbol.name for symbol in signature.data_symbols))
        main.attributes["arg_attrs"] = to_attribute(arguments)
        main.attributes["res_attrs"] = to_attribute(results)
        SYMBOLS.set(module.operation, bounds)


def _bounds(lower: int, upper: int | None) -> tuple[int, ...]:
    return (lower,) if upper is None else (lower, upper)


def _has_parts(tensor: TensorSpec | Weight) -> bool:
    return tensor.dtype.startswith("complex")
