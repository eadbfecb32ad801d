"""Calling an entry point once with flat, named arrays, as `xpuc run` does."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import Array
from xpuc.format.manifest import Signature, Tree
from xpuc.runtime.arguments import miscounted_inputs, name_inputs
from xpuc.runtime.model import CompiledModel
from xpuc.support.wording import format_table
from xpuc.tools.sample_inputs import call_with, default_inputs

_VALUES_SHOWN = 6


def run_once(
    model: CompiledModel, artifact: Artifact, entry: str, given: Sequence[tuple[str | None, Array]]
) -> dict[str, Array]:
    """The results by name, then the inputs that the call wrote. Inputs without a name go by position."""
    call, signature = model.entry(entry), model.entries[entry]
    named = default_inputs(artifact, entry) | name_inputs(signature, given)
    if len(named) < len(signature.inputs):
        raise miscounted_inputs(signature, len(given))
    arrays = [named[spec.name] for spec in signature.inputs]
    result = call_with(call, signature, arrays)
    mutated = [(signature.inputs[index].name, arrays[index]) for index, _ in signature.mutations]
    results: dict[str, Array] = {}
    for name, array in [*_name_results(result), *mutated]:
        while name in results:
            name += "_"
        results[name] = array
    return results


def count_results(signature: Signature) -> int:
    """How many arrays `run_once` gives."""

    def leaves(tree: Tree) -> int:
        if tree.kind == "constant":
            return int(tree.value is not None)
        return sum(map(leaves, tree.children)) if tree.kind in ("tuple", "list", "dict") else 1

    return leaves(signature.result) + len(signature.mutations)


def format_results(results: dict[str, Array]) -> str:
    return format_table([_describe(name, array) for name, array in results.items()])


def _name_results(result: Any, path: str = "") -> Iterator[tuple[str, Array]]:
    if isinstance(result, dict):
        for key, value in result.items():
            yield from _name_results(value, f"{path}.{key}" if path else str(key))
    elif isinstance(result, tuple | list):
        for index, value in enumerate(result):
            yield from _name_results(value, f"{path}.{index}" if path else f"output{index}")
    elif result is not None:
        yield path or "output", np.asarray(result)


def _describe(name: str, array: Array) -> list[str]:
    first = array.flat[:_VALUES_SHOWN].tolist()
    values = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in first]
    more = ["..."] if array.size > _VALUES_SHOWN else []
    return [name, f"{array.dtype.name}{list(array.shape)}", " ".join(values + more)]
