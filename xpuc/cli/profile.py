"""`xpuc profile`"""

import json
from pathlib import Path
from typing import Any

import click

from xpuc.cli.common import FILE, Command, check_name, check_output, measuring_options, read_request
from xpuc.format.arrays import split_name
from xpuc.format.artifact import weights_beside
from xpuc.support.errors import XpucError
from xpuc.support.files import replacing
from xpuc.support.progress import showing
from xpuc.tools.measure.text import format_profile
from xpuc.tools.measure.timing import as_trace, profile


@click.command("profile", cls=Command)
@measuring_options
@click.option(
    "--calls",
    type=click.IntRange(1),
    default=9,
    show_default=True,
    metavar="N",
    help="Report the median of this many calls.",
)
@click.option("--trace", type=FILE, help="Write a trace for ui.perfetto.dev to this file.")
def profile_command(as_json: bool, calls: int, trace: Path | None, **options: Any) -> None:
    """Time each kernel of ARTIFACT within a call. Inputs that are not given are generated.

    On the emulator, count each kernel's instructions and the bytes that it moves instead.
    """
    request = read_request(**options)
    if trace is not None:
        files = [Path(split_name(each)[1]) for each in options["inputs"]]
        check_output(
            trace, filter(None, [request.path, weights_beside(request.path), request.weights, *files])
        )
        check_name(trace, ".json")
    with showing(is_command=True):
        report = profile(request, calls)
    if trace is not None and "launches" not in report:
        raise XpucError("the emulator tells nothing about time, so there is no trace", "leave out --trace")
    click.echo(json.dumps(report, indent=2) if as_json else format_profile(report))
    if trace is not None:
        with replacing(trace) as file:
            file.write(json.dumps(as_trace(report)).encode())
