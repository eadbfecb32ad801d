"""`xpuc verify`"""

import gc
import json
import math
import sys
from pathlib import Path
from typing import Any

import click

from xpuc.api import check_model_file, fewer_collections
from xpuc.cli.common import (
    FILE,
    Command,
    loading_options,
    mode_option,
    parse_sizes,
    printable_lines,
    sampling_options,
)
from xpuc.format.artifact import Artifact
from xpuc.support.errors import XpucError
from xpuc.support.extras import importing_compiler
from xpuc.support.progress import showing, stage


@click.command("verify", cls=Command)
@click.argument("path", metavar="ARTIFACT", type=FILE)
@click.argument("model", type=FILE)
@click.argument("files", nargs=-1, metavar="[[NAME=]INPUT]...")
@click.option(
    "--input", "inputs", multiple=True, metavar="[NAME=]SHAPE", help="An input's shape, or a file of arrays."
)
@sampling_options
@click.option("--calls", type=click.IntRange(1), metavar="N", help="Compare at least this many calls.")
@click.option("--entry", metavar="NAME", help="Verify this entry point instead of the main one.")
@click.option("--rtol", type=float, metavar="X", help="The relative tolerance.  [default: by precision]")
@click.option(
    "--atol", type=float, metavar="X", help="The absolute one.  [default: RTOL times a result's mean size]"
)
@click.option("--model", "factory", metavar="MODULE:CALLABLE", help="As for `xpuc compile`.")
@click.option("--trust", is_flag=True, help="Let MODEL run code of its own as it loads.")
@mode_option
@loading_options
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def verify_command(
    path: Path,
    model: Path,
    files: tuple[str, ...],
    inputs: tuple[str, ...],
    sizes: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Compare ARTIFACT with MODEL in eager PyTorch, and name the first kernel that diverges.

    MODEL is anything that `xpuc compile` takes. An ONNX file is run by ONNX Runtime.
    Inputs that are not given are generated.
    """
    for name in ("rtol", "atol"):
        if not 0 <= (options[name] or 0) < math.inf:
            raise XpucError(f"a tolerance cannot be {options[name]}", f"give --{name} a number from 0 up")
    artifact, fixed = Artifact.load(path), parse_sizes(sizes)
    with showing(is_command=True), fewer_collections():
        with importing_compiler():
            check_model_file(model)
            stage("import PyTorch")
            from xpuc.tools.verify import VerifyOptions, format_report, verify

        report = verify(artifact, model, VerifyOptions((*files, *inputs), fixed, **options))
    gc.freeze()  # Python would spend a second collecting PyTorch's objects as it exits.
    click.echo(json.dumps(report, indent=2) if as_json else printable_lines(format_report(report)))
    if not report["ok"]:
        sys.exit(1)
