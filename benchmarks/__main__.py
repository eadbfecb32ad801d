"""`python -m benchmarks` runs every benchmark that this machine can."""

import tempfile
from pathlib import Path

import click
import torch

from benchmarks import (
    batching,
    c_export,
    compilation,
    cpu,
    diffusion,
    dynamic,
    embedding,
    emulator,
    experts,
    gguf_files,
    gpu,
    growth,
    language,
    large_model,
    onnx_models,
    operators,
    overhead,
    seq2seq,
    speech,
    startup,
    training,
    workloads,
)
from benchmarks.arc.jobs import Job, all_jobs
from benchmarks.models import CHECKPOINTS
from benchmarks.other_models import OTHERS

_models = click.argument("models", nargs=-1, type=click.Choice(list(CHECKPOINTS)))
_folder = click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
_kept = click.option(
    "--folder",
    default="build/benchmarks",
    show_default=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="Where compiled models are kept between runs. Empty it after a change to the compiler.",
)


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
    context.invoke(arc_command, words=())
    print()
    language.run(language.WEIGHTS)
    print()
    experts.run(language.WEIGHTS)
    print()
    compilation.run(list(CHECKPOINTS))
    print()
    context.invoke(training.cpu, models=())
    print()
    if not torch.cuda.is_available():
        print("No CUDA device here. For the GPU figures, see docs/reference/performance.md.")
        return
    with tempfile.TemporaryDirectory() as folder:
        context.invoke(gpu_prepare_command, folder=Path(folder), names=())
        context.invoke(gpu_command, folder=Path(folder))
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


@main.command("c-export", help=c_export.__doc__)
@_kept
def c_export_command(folder: Path) -> None:
    c_export.run(folder / "c-export")


_words = click.argument("words", nargs=-1)
_size = click.option(
    "--size", default=4096, type=click.Choice([2**n for n in range(7, 14)]), help="The GEMMs' side."
)


def _jobs(words: tuple[str, ...], size: int) -> list[Job]:
    jobs = [job for job in all_jobs(size) if all(word in job.name for word in words)]
    if not jobs:
        raise click.UsageError(f"no job has those words: {'; '.join(job.name for job in all_jobs())}")
    return jobs


# These two import the compiler's tools, which the machine of the other GPU benchmarks need not have.


@main.command("arc")
@_words
@_size
def arc_command(words: tuple[str, ...], size: int) -> None:
    """Count the hot loops for Arc A and Arc B, beside OpenVINO's. WORDS choose the jobs by name."""
    from benchmarks.arc import counts

    counts.run(_jobs(words, size))


@main.command("arc-time")
@_words
@_size
@click.option("--device", help="As for `xpuc run`.  [default: the best one]")
def arc_time_command(words: tuple[str, ...], size: int, device: str | None) -> None:
    """Time the same jobs on a GPU, beside OpenVINO if it is installed. WORDS choose the jobs by name."""
    from benchmarks.arc import times

    times.run(_jobs(words, size), device)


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


@main.command("batching", help=batching.__doc__)
@click.argument("weights", nargs=-1, type=click.Choice(list(batching.KINDS)))
@_kept
def batching_command(weights: tuple[str, ...], folder: Path) -> None:
    batching.run(weights or list(batching.KINDS), folder / "batching")


main.command("batching-gpu-prepare", help="Write the same programs for a GPU to FOLDER.")(
    _folder(batching.prepare_gpu)
)
main.command("batching-gpu", help="Time the programs in FOLDER.")(_folder(batching.run_gpu))


_names = click.argument("names", nargs=-1)


@main.command("seq2seq", help=seq2seq.__doc__)
@_names
@_kept
def seq2seq_command(names: tuple[str, ...], folder: Path) -> None:
    seq2seq.run(names or seq2seq.MODELS, (1, 4), folder)


@main.command("speech", help=speech.__doc__)
@_names
@_kept
@click.option("--beams", multiple=True, default=[1], show_default=True)
@click.option("--audio", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def speech_command(names: tuple[str, ...], folder: Path, beams: tuple[int, ...], audio: Path | None) -> None:
    speech.run(names or speech.MODELS, beams, folder, audio)


@main.command("gguf", help="SmolLM2's GGUF files against LLAMA_CPP, which benchmarks/llama_cpp.py describes.")
@click.argument("llama_cpp", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("kinds", nargs=-1, type=click.Choice(["Q8_0", *gguf_files.KINDS]))
@_kept
def gguf_command(llama_cpp: Path, kinds: tuple[str, ...], folder: Path) -> None:
    gguf_files.run(kinds or gguf_files.KINDS, llama_cpp, folder / "gguf")


@main.command("gguf-types", help="Linear layers in each of GGUF's types, against xpuc's own int4 and int8.")
@click.argument("types", nargs=-1, type=click.Choice(gguf_files.TYPES))
@_kept
def gguf_types_command(types: tuple[str, ...], folder: Path) -> None:
    gguf_files.run_types(types or gguf_files.TYPES, folder / "gguf")


@main.command("experts", help=experts.__doc__)
@click.argument("weights", nargs=-1, type=click.Choice(language.WEIGHTS))
@click.option("--layers", default=experts.LAYERS, show_default=True)
def experts_command(weights: tuple[str, ...], layers: int) -> None:
    experts.run(weights or language.WEIGHTS, layers)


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


main.command("compile-hub", help=compilation.run_hub.__doc__)(compilation.run_hub)


@main.command("large", help=large_model.run.__doc__)
@click.option("--layers", default=large_model.SHAPE["num_hidden_layers"], show_default=True)
@click.argument("options", nargs=-1)
def large_command(layers: int, options: tuple[str, ...]) -> None:
    large_model.run(layers, options)


@main.command(
    "large-gpu-prepare", help="Write the 8B Llama's programs for a GPU, without weights, to FOLDER."
)
@_folder
@click.option("--quantize", default="int4", show_default=True)
def large_gpu_prepare_command(folder: Path, quantize: str) -> None:
    large_model.prepare_gpu(folder, quantize=quantize)


@main.command("large-gpu", help="Time the 8B Llama's decoding in FOLDER against the memory's bandwidth.")
@_folder
def large_gpu_command(folder: Path) -> None:
    large_model.run_gpu(folder)


@main.command("gpu-prepare", help="Write the GPU benchmark's programs, without weights, to FOLDER.")
@_folder
@click.argument("names", nargs=-1, type=click.Choice([*gpu.MODELS, *workloads.WORKLOADS]))
def gpu_prepare_command(folder: Path, names: tuple[str, ...]) -> None:
    gpu.prepare(folder, [name for name in gpu.MODELS if name in names or not names])
    workloads.prepare(folder, [name for name in workloads.WORKLOADS if name in names or not names])


@main.command("gpu", help="Time the programs in FOLDER against PyTorch on CUDA.")
@_folder
@click.option("--inductor", is_flag=True, help="Compile the peer's models, with max-autotune.")
def gpu_command(folder: Path, inductor: bool) -> None:
    gpu.run(folder, inductor=inductor)
    print()
    workloads.run(folder)


main.add_command(diffusion.main)
main.add_command(embedding.embedding_command)
main.add_command(onnx_models.main)
main.add_command(training.main)
main()
