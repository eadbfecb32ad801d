"""`xpuc tune`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from xpuc.cli.common import FILE, Command, check_name, measuring_options, read_request
from xpuc.support.files import check_writable
from xpuc.support.progress import showing
from xpuc.targets.tuning import merged, read_tuning, write_tuning
from xpuc.tools.measure.text import format_tuning
from xpuc.tools.measure.tune import tune


@click.command("tune", cls=Command)
@measuring_options
@click.option(
    "-o", "--output", type=FILE, help="The file to write or add to.  [default: ARTIFACT, as .tuning.json]"
)
def tune_command(as_json: bool, output: Path | None, **options: Any) -> None:
    """Time the tiles in ARTIFACT, which was compiled with --tunable, and store the best for --tuning."""
    request = read_request(**options)
    output = output or request.path.with_suffix(".tuning.json")
    known = read_tuning(output) if output.exists() else {}
    check_writable(output)
    check_name(output, ".json")
    with showing(is_command=True):
        timings = tune(request)
    write_tuning(output, merged(known, {each.problem: {each.target: each.best} for each in timings}))
    click.echo(json.dumps(list(map(asdict, timings)), indent=2) if as_json else format_tuning(timings))
    click.echo(f"wrote {output}; compile again with --tuning", err=True)
