"""`xpuc run`"""

from pathlib import Path

import click

from xpuc.cli.common import FILE, Command, check_output, loading_options
from xpuc.format.arrays import read_named_arrays, split_name, write_arrays
from xpuc.format.artifact import Artifact
from xpuc.pipelines.load import load_compiled
from xpuc.support.errors import XpucError
from xpuc.tools.run import count_results, format_results, run_once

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
    threads: int | None,
) -> None:
    """Run ARTIFACT once, on inputs from .npy, .npz or safetensors files."""
    artifact = Artifact.load(path)
    files = [(name, Path(file)) for name, file in map(split_name, inputs)]
    given = [each for name, file in files for each in read_named_arrays(file, name)]
    if output is not None:
        sources = [path, weights, artifact.weights_file, *(file for _, file in files)]
        check_output(output, filter(None, sources))

    with load_compiled(artifact, device, target, weights, seed=seed, threads=threads) as model:
        entry = artifact.manifest.main if entry is None else entry
        model.entry(entry)  # It refuses an unknown name.
        if output is not None:
            _check_format(output, count_results(model.entries[entry]))
        results = run_once(model, artifact, entry, given)
    if output is not None:
        write_arrays(output, results)
    click.echo(format_results(results))


def _check_format(output: Path, results: int) -> None:
    suffix = output.suffix.lower()
    if suffix not in _SUFFIXES:
        raise XpucError(
            f"cannot write {output}: results go to an .npy, .npz or .safetensors file",
            f"name it {output.with_suffix('.npy' if results == 1 else '.npz')}",
        )
    if suffix == ".npy" and results != 1:
        raise XpucError(
            f"an .npy file holds one array, and there are {results} results", "write an .npz file"
        )
