"""`xpuc bench`"""

import json
import math
from typing import Any

import click

from xpuc.cli.common import Command, measuring_options, read_request
from xpuc.support.errors import XpucError
from xpuc.tools.measure.text import format_bench
from xpuc.tools.measure.timing import bench


@click.command("bench", cls=Command)
@measuring_options
@click.option("--seconds", type=float, default=3.0, show_default=True, help="How long to go on calling.")
@click.option("--calls", type=click.IntRange(1), metavar="N", help="Time this many calls instead.")
def bench_command(as_json: bool, seconds: float, calls: int | None, **options: Any) -> None:
    """Measure the latency, load time and memory of ARTIFACT. Inputs that are not given are generated."""
    if not 0 <= seconds < math.inf:
        raise XpucError(f"cannot go on calling for {seconds} seconds", "give --seconds a number from 0 up")
    report = bench(read_request(**options), seconds, calls)
    click.echo(json.dumps(report, indent=2) if as_json else format_bench(report))
