"""`xpuc doctor`"""

import textwrap
from pathlib import Path
from typing import TextIO

import click

from xpuc.cli.common import FILE, Command, check_name
from xpuc.runtime.devices import Candidate
from xpuc.support.errors import XpucError
from xpuc.support.extras import importing_compiler
from xpuc.support.wording import count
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
    check_name(output or _REPORT, ".txt")
    examination = examine(device)
    click.echo(examination)
    if self_test and examination.device is not None:
        _self_test(examination.device, str(examination), output or _REPORT)
    if examination.problem is not None:
        raise examination.problem


def _self_test(device: Candidate, heading: str, path: Path) -> None:
    with importing_compiler():
        from xpuc.tools.self_test import cases, run_case

    verdicts = []
    with _create(path) as report:
        print(heading, file=report)
        _tell(f"self-test on {device}", report)
        for case in cases():
            _tell(f"  {case.name}", report)
            for target, outcome in run_case(case, device).items():
                verdicts.append(outcome.passed)
                line = f"{'ok' if outcome.passed else 'FAILED'} for {target}: {outcome.summary}"
                _tell(textwrap.indent(line, "    "), report)
                report.writelines(f"      {schedule}\n" for schedule in outcome.schedules)
        _tell(f"{sum(verdicts)} of {count(len(verdicts), 'check')} passed", report)
    if not all(verdicts):
        raise XpucError("the self-test failed", f"attach {path} to a bug report")
    click.echo(f"wrote {path}", err=True)


def _create(path: Path) -> TextIO:
    try:
        return path.open("w", encoding="utf-8")
    except OSError as error:
        raise XpucError(f"cannot write {path}: {error.strerror}", "name another file with -o") from None


def _tell(line: str, report: TextIO) -> None:
    """At once, so that if a driver ends the process, the report's last line names the case."""
    click.echo(line)
    print(line, file=report, flush=True)
