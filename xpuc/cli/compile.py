"""`xpuc compile`"""

import gc
import os
import time
from pathlib import Path

import click

import xpuc
from xpuc.api import fewer_collections
from xpuc.cli.common import FILE, Command, check_name, check_output, mode_option
from xpuc.format.arrays import split_name
from xpuc.format.artifact import weights_beside
from xpuc.support.files import hub_name
from xpuc.support.progress import showing, stage
from xpuc.support.wording import format_bytes
from xpuc.targets.profiles import DEFAULT_TARGETS
from xpuc.tools.summary import format_summary, summarize


@click.command("compile", cls=Command)
@click.argument("model", type=FILE)
@click.option("-o", "--output", type=FILE, help="The artifact to write.  [default: MODEL, as .xpu]")
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="[NAME=]SHAPE[:DTYPE]",
    help="An input, such as 1x3x224x224 or ids=batch:1..32,tokens:1..512:int64, or an .npy or .npz file. "
    "May be repeated.",
)
@click.option(
    "--model",
    "factory",
    metavar="MODULE:CALLABLE",
    help="For a file of weights, your code that makes the model. MODULE may be a .py file.",
)
@click.option("--trust", is_flag=True, help="Let the file run code of its own as it loads.")
@mode_option
@click.option(
    "--target",
    "targets",
    multiple=True,
    metavar="NAME",
    help=f"See `xpuc targets`. May be repeated.  [default: {', '.join(DEFAULT_TARGETS)}]",
)
@click.option(
    "--fp64",
    default="auto",
    metavar="MODE",
    show_default=True,
    help="For the model's own float64: auto (emulated where a target has none), emulate, native, "
    "demote or error.",
)
@click.option("--precision", metavar="P", help="fp32, fp16 or bf16.  [default: the model's own]")
@click.option(
    "--quantize", metavar="Q", help="int8 or int4 for the weights; w8a8 or w4a8 for int8 activations too."
)
@click.option("--context-length", type=int, metavar="N", help="The most tokens of a language model's text.")
@click.option(
    "--cache-length", type=int, metavar="N", help="The tokens in its KV cache, for all texts together."
)
@click.option(
    "--max-allocation",
    type=int,
    metavar="BYTES",
    help="Split tensors above this size.  [default: the target's limit]",
)
@click.option("--external-weights", is_flag=True, help="Put the weights in OUTPUT.safetensors.")
@click.option("--tunable", is_flag=True, help="Add other tiles, for `xpuc tune` to time.")
@click.option("--tuning", type=FILE, help="Use the tiles that `xpuc tune` stored in this file.")
@click.option("--dump-ir", type=FILE, metavar="DIR", help="Write the IR after each stage to this folder.")
def compile_command(
    model: Path,
    output: Path | None,
    inputs: tuple[str, ...],
    factory: str | None,
    trust: bool,
    mode: str | None,
    targets: tuple[str, ...],
    fp64: str,
    precision: str | None,
    quantize: str | None,
    context_length: int | None,
    cache_length: int | None,
    max_allocation: int | None,
    external_weights: bool,
    tunable: bool,
    tuning: Path | None,
    dump_ir: Path | None,
) -> None:
    """Compile MODEL, a file of PyTorch, safetensors, ONNX or GGUF, a Hugging Face folder, or hf:NAME."""
    output = output or _default_output(model)
    sources = [
        model,
        *(Path(split_name(text)[1]) for text in inputs),
        Path((factory or "").rpartition(":")[0]),
        *([tuning] if tuning else []),
    ]
    if model.is_dir():
        sources += [file for file in model.iterdir() if ".xpu" not in file.suffixes]
    check_output(output, sources)
    check_name(output, ".xpu")
    if external_weights:
        check_output(weights_beside(output), sources)

    start = time.perf_counter()
    with showing(is_command=True), fewer_collections():
        artifact = xpuc.compile(
            model,
            targets=list(targets) or None,
            fp64=fp64,
            precision=precision,
            quantize=quantize,
            inputs=inputs,
            factory=factory,
            trust=trust,
            mode=mode,
            context_length=context_length,
            cache_length=cache_length,
            max_allocation=max_allocation,
            tunable=tunable,
            tuning=tuning,
            dump_ir=dump_ir,
        )
        gc.freeze()  # Python would spend a second collecting PyTorch's objects as it exits.
        stage("save")
        artifact.save(output, external_weights=external_weights)
    size, seconds = format_bytes(output.stat().st_size), time.perf_counter() - start
    click.echo(f"wrote      {output}, {size}, in {seconds:.1f} s")
    click.echo(format_summary(summarize(xpuc.Artifact.load(output))))


def _default_output(model: Path) -> Path:
    from xpuc.compiler.loading.kinds import SPLIT_GGUF

    if (name := hub_name(model)) is not None:
        return Path(f"{name.partition('@')[0].rpartition('/')[2]}.xpu")
    if model.is_dir():
        return Path(f"{os.path.abspath(model) if model.name in ('', '..') else model}.xpu")
    if part := SPLIT_GGUF.fullmatch(model.name):
        return model.with_name(f"{part[1]}.xpu")
    return model.with_suffix(".xpu") if model.exists() else Path("model.xpu")
