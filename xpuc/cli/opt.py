"""`xpuc opt`"""

import sys
from pathlib import Path

import click

from xpuc.cli.common import FILE, Command
from xpuc.support.errors import XpucError
from xpuc.support.extras import importing_compiler
from xpuc.support.files import reading
from xpuc.support.wording import format_table
from xpuc.targets.tuning import read_tuning


@click.command("opt", cls=Command)
@click.argument("file", type=FILE, required=False)
@click.option(
    "--pass",
    "passes",
    multiple=True,
    metavar="NAME",
    help="A pass to run, or 'NAME{OPTION=VALUE ...}'. May be repeated.",
)
@click.option("--target", default="intel-gpu", metavar="NAME", show_default=True, help="The stages' profile.")
@click.option("--lower", is_flag=True, help="First lower the torch dialect to linalg, as the front end does.")
@click.option("--generate", is_flag=True, help="Last generate code, and print the kernels.")
@click.option(
    "--fp64", default="auto", metavar="MODE", help="With emulate or demote, the profile has no float64."
)
@click.option("--tuning", type=FILE, help="With --generate, use the tiles that this file names.")
@click.option("--tunable", is_flag=True, help="With --generate, make the kernels that `xpuc tune` times too.")
def opt_command(
    file: Path | None,
    passes: tuple[str, ...],
    target: str,
    lower: bool,
    generate: bool,
    fp64: str,
    tuning: Path | None,
    tunable: bool,
) -> None:
    """Run passes on the MLIR in FILE and print the result.

    FILE may be - for standard input. With no FILE, list the passes and their options' defaults.
    """
    with importing_compiler():
        from xpuc.compiler.opt import format_defaults, run_stages
        from xpuc.compiler.options import CompileOptions
        from xpuc.passes.order import PASSES

    options = CompileOptions([target], fp64, tuning=read_tuning(tuning) if tuning else {}, tunable=tunable)
    if file is not None:
        click.echo(run_stages(_read_text(file), options, passes, lower=lower, generate=generate).rstrip("\n"))
    elif passes or lower or generate:
        raise XpucError("no file to run the passes on", "name one, or - for standard input")
    else:
        rows = [(name + format_defaults(kind), _describe(kind)) for name, kind in PASSES.items()]
        click.echo(format_table(rows))


def _read_text(file: Path) -> str:
    try:
        if str(file) == "-":
            return sys.stdin.read()
        with reading(file) as stream:
            return stream.read().decode()
    except UnicodeDecodeError as error:
        raise XpucError(
            f"{file} is not MLIR text", "`xpuc compile --dump-ir DIR` writes such files"
        ) from error


def _describe(kind: type) -> str:
    """A pass has a module to itself, whose first line says what it does."""
    return (sys.modules[kind.__module__].__doc__ or "").partition("\n")[0]
