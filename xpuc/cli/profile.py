"""`xpuc profile`"""

import json
from pathlib import Path, PurePosixPath
from typing import Any

import click

from xpuc.cli.common import FILE, Command, check_name, check_output
from xpuc.cli.measuring import heading, measuring_options, read_request
from xpuc.format.arrays import split_name
from xpuc.format.artifact import weights_beside
from xpuc.support.errors import XpucError
from xpuc.support.files import replacing
from xpuc.support.wording import count, format_table, format_time, list_some
from xpuc.tools.measure.profile import Row, as_trace, profile

_COLUMNS = ("kernel", "launches", "time", "share", "GFLOP/s", "GB/s", "operators")


@click.command("profile", cls=Command)
@measuring_options
@click.option(
    "--calls",
    type=click.IntRange(1),
    default=9,
    show_default=True,
    metavar="N",
    help="Report the median of this many calls.",
)
@click.option("--trace", type=FILE, help="Write a trace for ui.perfetto.dev to this file.")
def profile_command(as_json: bool, calls: int, trace: Path | None, **options: Any) -> None:
    """Time each kernel of ARTIFACT within a call. Inputs that are not given are generated.

    On the emulator, count each kernel's instructions and the bytes that it moves instead.
    """
    request = read_request(**options)
    if trace is not None:
        files = [Path(split_name(each)[1]) for each in options["inputs"]]
        check_output(
            trace, filter(None, [request.path, weights_beside(request.path), request.weights, *files])
        )
        check_name(trace, ".json")
    report = profile(request, calls)
    is_timed = "launches" in report
    if trace is not None and not is_timed:
        raise XpucError("the emulator tells nothing about time, so there is no trace", "leave out --trace")
    click.echo(json.dumps(report, indent=2) if as_json else (_format if is_timed else _format_counts)(report))
    if trace is not None:
        with replacing(trace) as file:
            file.write(json.dumps(as_trace(report)).encode())


def _format(report: dict[str, Any]) -> str:
    ceilings, total = report["ceilings"], report["kernels_us"]
    launches = count(len(report["launches"]), "launch", "launches")
    summary = [
        *heading(report),
        ("time", f"{format_time(total)} in {launches}, of a call of {format_time(report['call_us'])}"),
        ("ceilings", f"{ceilings['gflops']:,.0f} GFLOP/s in float32, {ceilings['gbps']:,.1f} GB/s"),
    ]
    rows = [_format_kernel(row, total) for row in report["kernels"]]
    return f"{format_table(summary)}\n\n{format_table([_COLUMNS, *rows])}"


def _format_counts(report: dict[str, Any]) -> str:
    kernels = report["kernels"]
    kinds = sorted({kind for row in kernels for kind in row["bytes"]})
    instructions, dpas = (sum(row[key] for row in kernels) for key in ("instructions", "dpas"))
    summary = [
        *heading(report),
        (
            "counts",
            f"{instructions:,} instructions, {dpas:,} of them dpas; the columns after those are bytes",
        ),
    ]
    rows = [
        (
            PurePosixPath(row["kernel"]).stem,
            row["launches"],
            *(
                f"{n:,}" if n else "-"
                for n in (row["instructions"], row["dpas"], *map(row["bytes"].get, kinds))
            ),
            _format_operators(row),
        )
        for row in kernels
    ]
    columns = ("kernel", "launches", "instructions", "dpas", *kinds, "operators")
    return f"{format_table(summary)}\n\n{format_table([columns, *rows])}"


def _format_operators(row: Row) -> str:
    return list_some((name.removeprefix("aten.") for name in row["operators"]), limit=5)


def _format_kernel(row: Row, total: float) -> tuple[object, ...]:
    return (
        PurePosixPath(row["kernel"]).stem,
        row["launches"],
        format_time(row["time_us"]),
        f"{row['time_us'] / total:.1%}" if total else "-",
        _format_rate(row["gflops"], row["compute_share"]),
        _format_rate(row["gbps"], row["bandwidth_share"]),
        _format_operators(row),
    )


def _format_rate(rate: float | None, share: float | None) -> str:
    if not rate:
        return "-"
    return f"{rate:,.1f}" + ("" if share is None else f" ({share:.0%})")
