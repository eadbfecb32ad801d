"""`xpuc run`"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from xpuc.cli.common import FILE, Command, check_output, loading_options
from xpuc.format.arrays import read_named_arrays, split_name, write_arrays
from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import Array
from xpuc.format.manifest import Signature, Tree
from xpuc.pipelines.load import load_compiled
from xpuc.runtime.arguments import miscounted_inputs, name_inputs
from xpuc.support.errors import XpucError
from xpuc.support.wording import format_table
from xpuc.tools.sample_inputs import call_with, default_inputs

_VALUES_SHOWN = 6
_SUFFIXES = (".npy", ".npz", ".safetensors")


@click.command("run", cls=Command)
@click.argument("path", metavar="ARTIFACT", type=FILE)
@click.argument("inputs", nargs=-1, metavar="[NAME=]INPUT...")
@click.option(
    "-o", "--output", type=FILE, help="Write the results to an .npz or safetensors file, or one to .npy."
)
@click.option("--seed", type=int, metavar="N", help="Fix the random numbers that the model draws.")
@click.option("--entry", metavar="NAME", help="Call this entry point instead of the main one.")
@loading_options
def run_command(
    path: Path,
    inputs: tuple[str, ...],
    output: Path | None,
    seed: int | None,
    entry: str | None,
    device: str | None,
    target: str | None,
    weights: Path | None,
) -> None:
    """Run ARTIFACT once, on inputs from .npy, .npz or safetensors files."""
    artifact = Artifact.load(path)
    files = [(name, Path(file)) for name, file in map(split_name, inputs)]
    given = [each for name, file in files for each in read_named_arrays(file, name)]
    if output is not None:
        sources = [path, weights, artifact.weights_file, *(file for _, file in files)]
        check_output(output, filter(None, sources))

    with load_compiled(artifact, device, target, weights, seed=seed) as model:
        entry = artifact.manifest.main if entry is None else entry
        call, signature = model.entry(entry), model.entries[entry]
        if output is not None:
            _check_format(output, signature)
        arrays = _arrange(signature, given, default_inputs(artifact.manifest, entry))
        result = call_with(call, signature, arrays)
    mutated = [(signature.inputs[index].name, arrays[index]) for index, _ in signature.mutations]
    results: dict[str, Array] = {}
    for name, array in [*_name_results(result), *mutated]:
        while name in results:
            name += "_"
        results[name] = array

    if output is not None:
        write_arrays(output, results)
    click.echo(format_table([_describe(name, array) for name, array in results.items()]))


def _check_format(output: Path, signature: Signature) -> None:
    suffix, results = output.suffix.lower(), _count_results(signature.result) + len(signature.mutations)
    if suffix not in _SUFFIXES:
        raise XpucError(
            f"cannot write {output}: results go to an .npy, .npz or .safetensors file",
            f"name it {output.with_suffix('.npy' if results == 1 else '.npz')}",
        )
    if suffix == ".npy" and results != 1:
        raise XpucError(
            f"an .npy file holds one array, and there are {results} results", "write an .npz file"
        )


def _count_results(tree: Tree) -> int:
    """As many as `_name_results` gives."""
    if tree.kind == "constant":
        return int(tree.value is not None)
    return 1 if tree.kind in ("tensor", "size") else sum(map(_count_results, tree.children))


def _arrange(
    signature: Signature, given: Sequence[tuple[str | None, Array]], defaults: dict[str, Array]
) -> list[Array]:
    named = defaults | name_inputs(signature, given)
    if len(named) < len(signature.inputs):
        raise miscounted_inputs(signature, len(given))
    return [named[spec.name] for spec in signature.inputs]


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
