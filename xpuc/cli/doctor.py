"""`xpuc doctor`"""

from pathlib import Path

import click

from xpuc.cli.common import FILE, Command, check_name
from xpuc.support.extras import importing_compiler
from xpuc.tools.doctor import examine

_REPORT = Path("xpuc-report.txt")


@click.command("doctor", cls=Command)
@click.option("--device", help="The device to examine, instead of the default one.")
@click.option("--self-test", is_flag=True, help="Compile small models and check their results on the device.")
@click.option("-o", "--output", type=FILE, help=f"Where the self-test's report goes.  [default: {_REPORT}]")
def doctor_command(device: str | None, self_test: bool, output: Path | None) -> None:
    """Say which devices work, and how to mend the others."""
    if output is not None and not self_test:
        raise click.UsageError("--output needs --self-test")
    path = output or _REPORT
    check_name(path, ".txt")
    examination = examine(device)
    click.echo(examination)
    if self_test and examination.device is not None:
        with importing_compiler():
            from xpuc.tools.self_test import run_self_test

        run_self_test(examination.device, str(examination), path, click.echo)
        click.echo(f"wrote {path}", err=True)
    if examination.problem is not None:
        raise examination.problem
