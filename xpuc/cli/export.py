"""`xpuc export`"""

from collections.abc import Sequence
from pathlib import Path

import click

from xpuc.cli.common import FILE, Command
from xpuc.support.progress import showing
from xpuc.support.wording import printable
from xpuc.tools.export import export_c


@click.command("export", cls=Command)
@click.argument("path", metavar="ARTIFACT", type=FILE)
@click.option(
    "-o", "--output", "folder", metavar="DIR", type=FILE, required=True, help="The folder to write."
)
@click.option("--name", help="What the files and functions are called.  [default: ARTIFACT's stem]")
@click.option("--target", "targets", multiple=True, help="Keep only this variant. May be repeated.")
def export_command(path: Path, folder: Path, name: str | None, targets: Sequence[str]) -> None:
    """Write a C library that runs ARTIFACT without Python."""
    with showing(is_command=True):
        written = export_c(path, folder, name=name, targets=targets)
    header = printable(str(folder / f"{written.name}.h"))
    click.echo(f"wrote {header} and its library's sources, for {', '.join(written.targets)}")
