"""What `xpuc bench`, `profile` and `tune` share: their options, and how their reports begin."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from xpuc.cli.common import FILE, loading_options, parse_sizes
from xpuc.format.arrays import read_named_arrays, split_name
from xpuc.support.wording import list_some
from xpuc.tools.measure.subject import Request

_OPTIONS = (
    click.argument("path", metavar="ARTIFACT", type=FILE),
    click.argument("inputs", nargs=-1, metavar="[[NAME=]INPUT]..."),
    click.option("--size", "sizes", multiple=True, metavar="NAME=N", help="Set a dynamic dimension."),
    click.option(
        "--seed", type=click.IntRange(0, 2**63 - 1), default=0, metavar="N", help="Of the generated inputs."
    ),
    click.option("--entry", metavar="NAME", help="Call this entry point instead of the main one."),
    loading_options,
    click.option("--json", "as_json", is_flag=True, help="Print the report as JSON."),
)


def measuring_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets `as_json`, and the keywords of `read_request`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def read_request(inputs: Sequence[str], sizes: Sequence[str], **others: Any) -> Request:
    files = map(split_name, inputs)
    arrays = [each for name, file in files for each in read_named_arrays(Path(file), name)]
    return Request(inputs=arrays, sizes=parse_sizes(sizes), **others)


def heading(report: dict[str, Any]) -> list[tuple[str, str]]:
    inputs = [f"{each['name']}: {each['dtype']}{each['shape']}" for each in report["inputs"]]
    return [
        ("device", f"{report['device']} ({report['device_name']}), target {report['target']}"),
        ("call", f"{report['entry']}({list_some(inputs)})"),
    ]
