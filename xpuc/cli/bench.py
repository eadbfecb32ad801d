"""`xpuc bench`"""

import json
import math
from dataclasses import fields
from typing import Any

import click

from xpuc.cli.common import Command, measuring_options, read_request
from xpuc.support.errors import XpucError
from xpuc.tools.measure.generation import Workload
from xpuc.tools.measure.text import format_bench
from xpuc.tools.measure.timing import bench

_COUNT = click.IntRange(1)


@click.command("bench", cls=Command)
@measuring_options
@click.option("--seconds", type=float, default=3.0, show_default=True, help="How long to go on calling.")
@click.option("--calls", type=_COUNT, metavar="N", help="Time this many calls instead.")
@click.option(
    "--prompt-tokens", type=_COUNT, metavar="N", help="Of a language model's prompt.  [default: 512]"
)
@click.option(
    "--new-tokens", type=_COUNT, metavar="N", help="The tokens that it then decodes.  [default: 64]"
)
@click.option(
    "--users", type=click.IntRange(1, 1024), metavar="N", help="So many generate at once.  [default: 1]"
)
def bench_command(as_json: bool, seconds: float, calls: int | None, **options: Any) -> None:
    """Measure the latency, load time and memory of ARTIFACT. Inputs that are not given are generated."""
    if not 0 <= seconds < math.inf:
        raise XpucError(f"cannot go on calling for {seconds} seconds", "give --seconds a number from 0 up")
    given = {field.name: value for field in fields(Workload) if (value := options.pop(field.name))}
    report = bench(read_request(**options), seconds, calls, Workload(**given) if given else None)
    click.echo(json.dumps(report, indent=2) if as_json else format_bench(report))
