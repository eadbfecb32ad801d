"""`xpuc bench`"""

import json
import math
from typing import Any

import click

from xpuc.cli.common import Command
from xpuc.cli.measuring import heading, measuring_options, read_request
from xpuc.support.errors import XpucError
from xpuc.support.wording import count, format_bytes, format_table, format_time
from xpuc.tools.measure.bench import bench


@click.command("bench", cls=Command)
@measuring_options
@click.option("--seconds", type=float, default=3.0, show_default=True, help="How long to go on calling.")
@click.option("--calls", type=click.IntRange(1), metavar="N", help="Time this many calls instead.")
def bench_command(as_json: bool, seconds: float, calls: int | None, **options: Any) -> None:
    """Measure the latency, load time and memory of ARTIFACT. Inputs that are not given are generated."""
    if not 0 <= seconds < math.inf:
        raise XpucError(f"cannot go on calling for {seconds} seconds", "give --seconds a number from 0 up")
    report = bench(read_request(**options), seconds, calls)
    click.echo(json.dumps(report, indent=2) if as_json else _format(report))


def _format(report: dict[str, Any]) -> str:
    latency = ", ".join(f"{name} {format_time(1e3 * value)}" for name, value in report["latency_ms"].items())
    memory = {"on the device": report["peak_device_bytes"], "resident on the host": report["peak_host_bytes"]}
    peaks = [f"{format_bytes(nbytes)} {where}" for where, nbytes in memory.items() if nbytes is not None]
    return format_table(
        [
            *heading(report),
            ("latency", latency),
            (
                "throughput",
                f"{report['calls_per_second']:,.1f} calls/s, over {count(report['calls'], 'call')}",
            ),
            ("load", format_time(1e3 * report["load_ms"])),
            ("peak memory", ", ".join(peaks)),
        ]
    )
