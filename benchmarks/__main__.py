"""`python -m benchmarks` runs every benchmark that this machine can."""

import tempfile
from pathlib import Path

import click
import torch

from benchmarks import (
    compilation,
    cpu,
    dynamic,
    emulator,
    gpu,
    growth,
    language,
    operators,
    overhead,
    startup,
    training,
)
from benchmarks.models import CHECKPOINTS
from benchmarks.other_models import OTHERS

_models = click.argument("models", nargs=-1, type=click.Choice(list(CHECKPOINTS)))
_folder = click.argument("folder", type=click.Path(file_okay=False, path_type=Path))


@click.group(invoke_without_command=True)
@click.pass_context
def main(context: click.Context) -> None:
    if context.invoked_subcommand:
        return
    cpu.run(list(CHECKPOINTS))
    print()
    cpu.run_others(list(OTHERS))
    print()
    for part in (startup, overhead, growth, dynamic, operators, emulator):
        part.run()
        print()
    language.run(language.WEIGHTS)
    print()
    compilation.run(list(CHECKPOINTS))
    print()
    context.invoke(training.cpu, models=())
    print()
    if not torch.cuda.is_available():
        print("No CUDA device here. For the GPU figures, see docs/reference/performance.md.")
        return
    with tempfile.TemporaryDirectory() as folder:
        gpu.prepare(Path(folder))
        gpu.run(Path(folder))
        print()
        language.prepare_gpu(Path(folder), language.GPU_WEIGHTS)
        language.run_gpu(Path(folder))


@main.command("cpu", help=cpu.__doc__)
@_models
def cpu_command(models: tuple[str, ...]) -> None:
    cpu.run(models or list(CHECKPOINTS))


@main.command("others", help=cpu.run_others.__doc__)
@click.argument("models", nargs=-1, type=click.Choice(list(OTHERS)))
def others_command(models: tuple[str, ...]) -> None:
    cpu.run_others(models or list(OTHERS))


for _part in (startup, overhead, growth, dynamic, emulator):
    main.command(_part.__name__.removeprefix("benchmarks."), help=_part.__doc__)(_part.run)


@main.command("operators", help=operators.__doc__)
@click.argument("pattern", default="*")
def operators_command(pattern: str) -> None:
    operators.run(pattern)


@main.command("language", help=language.__doc__)
@click.argument("weights", nargs=-1, type=click.Choice(language.WEIGHTS))
@click.option(
    "--llama-cpp",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="llama.cpp's source with a native build in it. benchmarks/llama_cpp.py says how to make one.",
)
def language_command(weights: tuple[str, ...], llama_cpp: Path | None) -> None:
    language.run(weights or language.WEIGHTS, llama_cpp)


@main.command("language-gpu-prepare", help="Write SmolLM2's programs for a GPU, without weights, to FOLDER.")
@_folder
@click.argument("weights", nargs=-1, type=click.Choice(language.GPU_WEIGHTS))
def language_gpu_prepare_command(folder: Path, weights: tuple[str, ...]) -> None:
    language.prepare_gpu(folder, weights or language.GPU_WEIGHTS)


@main.command("language-gpu", help="Time SmolLM2's programs in FOLDER against transformers on CUDA.")
@_folder
def language_gpu_command(folder: Path) -> None:
    language.run_gpu(folder)


@main.command("compile", help=compilation.__doc__)
@_models
def compile_command(models: tuple[str, ...]) -> None:
    compilation.run(models or list(CHECKPOINTS))


@main.command("gpu-prepare", help="Write the GPU benchmark's programs, without weights, to FOLDER.")
@_folder
def gpu_prepare_command(folder: Path) -> None:
    gpu.prepare(folder)


@main.command("gpu-tune-prepare", help="Write the programs whose best tiles are shipped to FOLDER.")
@_folder
def gpu_tune_prepare_command(folder: Path) -> None:
    gpu.prepare(folder, gpu.TUNED, tunable=True)


@main.command("gpu-tune", help="Tune the programs in FOLDER, and write tuning.json there.")
@_folder
def gpu_tune_command(folder: Path) -> None:
    gpu.tune_all(folder)


@main.command("gpu", help="Time the programs in FOLDER against eager PyTorch on CUDA.")
@_folder
def gpu_command(folder: Path) -> None:
    gpu.run(folder)


main.add_command(training.main)
main()
