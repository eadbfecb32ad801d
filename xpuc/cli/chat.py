"""`xpuc chat`"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

import click

from xpuc.cli.common import FILE, Command, printable_lines
from xpuc.cli.generate import generating, generating_options, print_pieces
from xpuc.support.errors import XpucError
from xpuc.support.wording import per_system

_NEW, _EXIT = "/new", "/exit"
_END = per_system(linux="Ctrl-D", windows="Ctrl-Z and Enter")


@click.command("chat", cls=Command)
@click.argument("path", metavar="ARTIFACT", type=FILE)
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option(
    "-n", "--max-new-tokens", type=int, metavar="N", help="Stop an answer after N.  [default: at its end]"
)
@generating_options
def chat_command(system: str | None, max_new_tokens: int | None, **options: Any) -> None:
    """Talk with the language model in ARTIFACT. Each line of the input is a turn."""
    start = [] if system is None else [{"role": "system", "content": system}]
    messages, is_terminal = start, sys.stdin.isatty()
    with generating(**options) as (model, generate):
        limit = model.context_length if max_new_tokens is None else max_new_tokens
        # It starts no work, but finds a bad option or a missing template before anything is typed.
        generate([*start, {"role": "user", "content": "."}], max_new_tokens=limit)
        if is_terminal:
            click.echo(f"{_NEW} starts again, Ctrl-C stops an answer, and {_EXIT} or {_END} ends.", err=True)
        for line in takewhile(_EXIT.__ne__, _lines(is_terminal)):
            if line == _NEW:
                messages = start
                continue
            asked, answer = [*messages, {"role": "user", "content": line}], list[str]()
            try:
                generation = generate(asked, max_new_tokens=limit)
                print_pieces(generation, answer)
            except (KeyboardInterrupt, XpucError) as error:
                if not is_terminal:
                    raise
                if isinstance(error, XpucError):
                    click.echo(printable_lines(f"error: {error}\n{_NEW} starts again"), err=True)
                    continue
                print()
            else:
                if generation.stop_reason == "context_length":
                    click.echo(f"stopped: the context is full; {_NEW} starts again", err=True)
            messages = [*asked, {"role": "assistant", "content": "".join(answer)}]


def _lines(is_terminal: bool) -> Iterator[str]:
    """Those that are not blank."""
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  It gives `input` editing and a history.
    with suppress(EOFError):
        while True:
            try:
                line = input("> " * is_terminal).removeprefix("\N{BYTE ORDER MARK}").strip()
            except KeyboardInterrupt:
                if not is_terminal:
                    raise
                print()  # As in a shell, it drops what has been typed.
                continue
            if line:
                yield line
