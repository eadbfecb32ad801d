"""Several entry points as one module, in which they share weights and state by name."""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch_mlir import ir

from xpuc.compiler.frontend.capture.assignments import registered_slots
from xpuc.compiler.frontend.capture.export import Source, example_arguments
from xpuc.compiler.frontend.capture.shared_memory import shared_memory_error, shares_memory
from xpuc.compiler.frontend.decompositions.experts import reading_own_experts
from xpuc.compiler.frontend.eager.dry_run import DryRun, EagerCall
from xpuc.compiler.frontend.eager.python_state import refuse_kept_sizes, refuse_python_state
from xpuc.compiler.frontend.model import ImportedModel, import_entry
from xpuc.compiler.frontend.sizes.strides import ignoring_strides
from xpuc.format.dtypes import Array
from xpuc.format.manifest import MAIN, Weight
from xpuc.format.weights import same_values
from xpuc.ir.dialect import DECODED, INVARIANT, SYMBOLS
from xpuc.ir.functions import INIT, Function, programs
from xpuc.ir.ops import new_context, to_attribute
from xpuc.support.errors import XpucError


def calling(module: object, method: str) -> torch.nn.Module:
    """A twin of `module` whose `forward` is that method, since export captures no other."""
    if not isinstance(module, torch.nn.Module):
        raise XpucError("entries are made from the methods of a module", "pass the torch.nn.Module itself")
    if method == "forward":
        return module
    found: Any = module
    for name in method.split("."):
        found = getattr(found, name, None)
    if not callable(found):
        raise XpucError(
            f"{type(module).__name__} has no method or submodule {method!r}",
            "name the entry point after one, or give its name in Entry(..., method=)",
        )
    twin = copy.copy(module)
    twin.__dict__.update(forward=found, _forward_hooks={}, _forward_pre_hooks={})
    if isinstance(found, torch.nn.Module):
        twin.__dict__["forward"] = functools.wraps(found.forward)(lambda *a, **k: found(*a, **k))
    return twin


def import_entries(
    sources: Mapping[str, Source], progress: Callable[[str], None] | None = None
) -> ImportedModel:
    """A function for each source, under its name. A weight that any of them writes is state in all."""
    for name in sources:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or name == INIT:
            raise XpucError(
                f"{name!r} cannot be the name of an entry point",
                f"use an ASCII identifier other than {INIT!r}; Entry(..., method=) says what it calls",
            )
    context, report = new_context(), progress or (lambda step: None)
    dry_run = dry_run_of(sources)
    parts = {}
    for name, each in sources.items():
        with (
            nullcontext() if getattr(each.model, "sees_strides", True) else ignoring_strides(),
            reading_own_experts() if each.decodes else nullcontext(),
        ):
            parts[name] = import_entry(each, name, dry_run, context, report)
    refuse_kept_sizes(dry_run)
    _refuse_shared_state(list(parts.values()))
    weights: dict[str, Weight] = {}
    values: dict[str, Array] = {}
    names = {entry: _pool_weights(part, weights, values) for entry, part in parts.items()}

    with context, ir.Location.unknown():
        module = ir.Module.create()
        for entry, part in parts.items():
            (function,) = programs(part.module)
            _rename(function, entry, names[entry], weights)
            module.body.append(function.op)
        bounds = _widest_bounds([SYMBOLS.of(part.module.operation) for part in parts.values()])
        SYMBOLS.set(module.operation, bounds)
        if invariant := tuple(each.invariant for each in sources.values() if each.invariant):
            INVARIANT.set(module.operation, invariant)
        for each in (source for source in sources.values() if source.decodes):
            DECODED.set(module.operation, each.invariant)
    signatures = {entry: part.signatures[MAIN] for entry, part in parts.items()}
    exported = {entry: part.programs[MAIN] for entry, part in parts.items()}
    examples = {entry: part.examples[MAIN] for entry, part in parts.items()}
    read = frozenset(
        n for n in values if any(shares_memory(each, values[n]) for each in dry_run.unchanged.read)
    )
    return ImportedModel(module, signatures, tuple(weights.values()), values, exported, examples, read)


def dry_run_of(sources: Mapping[str, Source]) -> DryRun:
    modules = {name: each.model for name, each in sources.items() if isinstance(each.model, torch.nn.Module)}
    slots = {name: slot for module in modules.values() for name, slot in registered_slots(module).items()}
    # A method changes the module that it belongs to, and not the twin that `calling` made.
    owners = [getattr(module.forward, "__self__", None) for module in modules.values()]
    examples = [(each.args, each.kwargs) for each in sources.values()]
    dry_run = DryRun([*owners, *modules.values(), *examples], slots)
    for name, module in modules.items():
        source = sources[name]
        if source.args is not None or source.kwargs is not None:
            call = EagerCall(type(module).__name__, module, *example_arguments(source.args, source.kwargs))
            if dry_run.add(name, call) and source.dynamic_shapes:
                dry_run.miss_caches_by_shape(name)
    refuse_python_state(dry_run)
    return dry_run


def _refuse_shared_state(parts: Sequence[ImportedModel]) -> None:
    """An entry point updates what shares memory with its state, but only the tensors that it knows of."""
    for writer, reader in itertools.permutations(parts, 2):
        states = [weight.name for weight in writer.weights if weight.mutable]
        for state, other in itertools.product(states, reader.values.keys() - writer.values.keys()):
            if np.shares_memory(writer.values[state], reader.values[other]):
                raise shared_memory_error(state, other)


def _pool_weights(
    part: ImportedModel, weights: dict[str, Weight], values: dict[str, Array]
) -> dict[str, str]:
    """Add its weights to those of the others, and give the name that each has there."""
    names = {}
    for weight in part.weights:
        name, value = weight.name, part.values[weight.name]
        while name in values and not same_values(values[name], value):
            if weight.persistent:
                raise XpucError(f"the entry points have different values for the weight {name!r}")
            # Each export numbers its tensor constants afresh.
            name += "_"
        known = weights.get(name, replace(weight, name=name))
        weights[name] = replace(known, mutable=known.mutable or weight.mutable)
        values.setdefault(name, value)
        names[weight.name] = name
    return names


def _rename(function: Function, entry: str, names: Mapping[str, str], weights: Mapping[str, Weight]) -> None:
    function.op.attributes["sym_name"] = to_attribute(entry)
    for each in function.argument_attributes + function.result_attributes:
        if name := each.weight or each.state:
            weight = weights[names[name]]
            each.weight, each.state = (None, weight.name) if weight.mutable else (weight.name, None)
            each.constant = not (weight.mutable or weight.persistent)
    function.commit()


def _widest_bounds(tables: Sequence[Mapping[str, Sequence[int]]]) -> dict[str, tuple[int, ...]]:
    """Symbols of one name become one, so that equal kernels are shared. A signature keeps its own range."""
    widest = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        ranges = [table[name] for table in tables if name in table]
        lowers = [min(each[0] for each in ranges)] if all(ranges) else []
        uppers = [max(each[1] for each in ranges)] if all(len(each) == 2 for each in ranges) else []
        widest[name] = (*lowers, *uppers)
    return widest
