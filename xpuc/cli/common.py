"""What the commands share: how they fail, their common options, and the checks of their outputs."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import click

from xpuc.format.arrays import read_named_arrays, split_name
from xpuc.format.weights import Adapted, with_adapter
from xpuc.support.errors import XpucError
from xpuc.support.files import check_writable
from xpuc.support.wording import printable
from xpuc.tools.measure.subject import Request
from xpuc.tools.weight_files import as_checkpoint

_Decorator: TypeAlias = Callable[[Callable[..., None]], Callable[..., None]]

# The commands open files themselves, so that every failure reads alike.
FILE = click.Path(path_type=Path, readable=False)

_FORMAT_SUFFIXES = {
    *(".xpu", ".pt", ".pt2", ".pth", ".ckpt", ".pkl", ".safetensors", ".onnx", ".gguf", ".spv", ".mlir"),
    *(".npy", ".npz", ".h5", ".mat", ".csv", ".tsv", ".txt", ".json", ".yaml", ".xml", ".html", ".htm"),
    *(".pdf", ".svg", ".png", ".jpg", ".jpeg", ".wav", ".py", ".c", ".so", ".gz", ".tar"),
}


class Command(click.Command):
    """Takes `--debug`, and without it reports a failure in a few lines."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(click.Option(["--debug"], is_flag=True, help="Show the traceback of a failure."))

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.params.pop("debug") or ctx.find_root().params.get("debug"):
            return super().invoke(ctx)
        try:
            return super().invoke(ctx)
        except (click.ClickException, BrokenPipeError):
            raise
        except XpucError as error:
            report = str(error)
        except MemoryError:
            report = "the host is out of memory"
        except Exception as error:
            report = f"xpuc failed with {type(error).__name__}: {error}\nhint: --debug shows where"
        click.echo(printable_lines(f"error: {report}"), err=True)
        ctx.exit(1)


def together(*options: _Decorator) -> _Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _joining_weights(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets `--weights` and `--adapter` as one value, which any `weights=` takes."""

    @functools.wraps(command)
    def joined(weights: Path | None, adapter: str | None, **others: Any) -> None:
        command(weights=with_adapter(as_checkpoint(weights) if weights else None, adapter), **others)

    return joined


loading_options = together(
    click.option(
        "--device",
        metavar="NAME",
        help="level_zero[:N], xpu[:N], vulkan[:N], opencl[:N], cpu, emulator:dg2 or emulator:bmg.",
    ),
    click.option("--target", metavar="NAME", help="Run this variant instead of the best for the device."),
    click.option(
        "--weights",
        type=FILE,
        help="Use the weights in this safetensors file, folder, index of shards or PyTorch state dict.",
    ),
    click.option("--adapter", metavar="FOLDER", help="Add this LoRA adapter of peft. It may be hf:NAME."),
    click.option("--threads", type=int, metavar="N", help="On the device cpu, use at most so many threads."),
    _joining_weights,
)
"""The `device`, `target`, `weights` and `threads` of `load_compiled`."""

sampling_options = together(
    click.option("--size", "sizes", multiple=True, metavar="NAME=N", help="Set a dynamic dimension."),
    click.option("--seed", type=int, default=0, metavar="N", help="Of the generated inputs."),
)

measuring_options = together(
    click.argument("path", metavar="ARTIFACT", type=FILE),
    click.argument("inputs", nargs=-1, metavar="[[NAME=]INPUT]..."),
    sampling_options,
    click.option("--entry", metavar="NAME", help="Call this entry point instead of the main one."),
    loading_options,
    click.option("--json", "as_json", is_flag=True, help="Print the report as JSON."),
)
"""`as_json`, and the keywords of `read_request`."""

mode_option = click.option(
    "--mode",
    metavar="MODE",
    help="For a file that does not show its mode: eval turns dropout and batch statistics off, "
    "and saved leaves them as they were saved.",
)


def read_request(inputs: Sequence[str], sizes: Sequence[str], **others: Any) -> Request:
    files = map(split_name, inputs)
    arrays = [each for name, file in files for each in read_named_arrays(Path(file), name)]
    return Request(inputs=arrays, sizes=parse_sizes(sizes), **others)


def parse_sizes(texts: Iterable[str]) -> dict[str, int]:
    """The values of `--size`."""
    sizes = {}
    for text in texts:
        name, _, number = text.rpartition("=")
        if not (name and number.isdecimal()):
            raise XpucError(f"cannot read the size {text!r}", "write it like --size batch=8")
        sizes[name] = int(number)
    return sizes


def check_name(output: Path, *suffixes: str) -> None:
    """Refuse a name that promises another format than that of `suffixes`."""
    if output.suffix.lower() in _FORMAT_SUFFIXES.difference(suffixes):
        raise XpucError(
            f"cannot write {output}: this command writes no {output.suffix} files",
            f"name it {output.with_suffix(suffixes[0])}",
        )


def check_output(output: Path, inputs: Iterable[Path | Adapted]) -> None:
    for each in inputs:
        path = each.base if isinstance(each, Adapted) else each
        with suppress(OSError):
            if isinstance(path, os.PathLike) and output.samefile(path):
                raise XpucError(
                    f"the output would overwrite the input {os.fspath(path)}", "give it another name"
                )
    check_writable(output)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
