"""`xpuc inspect`"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from xpuc.cli.common import FILE, Command, check_name, check_output, parse_sizes
from xpuc.format.artifact import Artifact, gather_weights, weights_beside
from xpuc.support.errors import XpucError
from xpuc.support.files import replacing
from xpuc.support.wording import format_bytes, printable
from xpuc.tools.report.document import render_page
from xpuc.tools.report.measurements import read_profile
from xpuc.tools.summary import describe_origin, format_instructions, format_kernels, format_summary, summarize


@click.command("inspect", cls=Command)
@click.argument("path", metavar="ARTIFACT", type=FILE)
@click.option("--json", "as_json", is_flag=True, help="Print the same as JSON.")
@click.option("--html", "page", type=FILE, help="Write a page with the memory plan and the source lines.")
@click.option("--profile", type=FILE, help="Add what `xpuc profile --json` printed to the page.")
@click.option(
    "--size", "sizes", multiple=True, metavar="NAME=N", help="Set a dynamic dimension for the page."
)
def inspect_command(
    path: Path, as_json: bool, page: Path | None, profile: Path | None, sizes: Sequence[str]
) -> None:
    """Show the signature, variants, memory and kernels of ARTIFACT."""
    if page is None and (profile or sizes):
        raise click.UsageError(f"{'--profile' if profile else '--size'} needs --html FILE")
    artifact = Artifact.load(path)
    if artifact.weights_file and artifact.weights_file.exists():
        gather_weights(artifact)  # It refuses what loading would.
    if page is not None:
        nbytes = _write_page(artifact, path, page, profile, parse_sizes(sizes))
        click.echo(f"wrote {printable(str(page))}, {format_bytes(nbytes)}", err=as_json)
    if as_json:
        click.echo(json.dumps(summarize(artifact), indent=2))
    elif page is None:
        _print_text(summarize(artifact))


def _print_text(summary: dict[str, Any]) -> None:
    for name, text in describe_origin(summary).items():
        click.echo(f"{name:11}{printable(text)}")
    click.echo(format_summary(summary))
    for variant in summary["variants"]:
        for paragraph in (format_kernels(variant), *format_instructions(variant)):
            click.echo(f"\n{paragraph}")


def _write_page(
    artifact: Artifact, path: Path, page: Path, profile: Path | None, sizes: dict[str, int]
) -> int:
    check_output(page, filter(None, [path, weights_beside(path), profile]))
    check_name(page, ".html", ".htm")
    try:
        measured = read_profile(profile, artifact.manifest) if profile else None
        text = render_page(artifact, path.name, sizes, measured)
    except ZeroDivisionError:
        raise XpucError("the model divides by zero at these sizes", "choose others with --size") from None
    with replacing(page) as file:
        return file.write(text.encode())
