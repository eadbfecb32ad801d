"""`xpuc verify`"""

import gc
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from xpuc.api import fewer_collections
from xpuc.cli.common import FILE, Command, loading_options, mode_option, parse_sizes, printable_lines
from xpuc.format.artifact import Artifact
from xpuc.support.errors import XpucError
from xpuc.support.extras import importing_compiler
from xpuc.support.wording import count, format_table, list_some

Report = dict[str, Any]

_COLUMNS = ("result", "type", "max error", "relative", "")
_CAUSES = {
    "overflow": "float16 ends at 65504, and eager's values there reach {largest:.3g}",
    "preparation": "it prepares weights as the model loads, and its result has wrong elements",
    "unwritten": "it leaves a result unwritten",
}
_MOST_STATES = 4


@click.command("verify", cls=Command)
@click.argument("path", metavar="ARTIFACT", type=FILE)
@click.argument("model", type=FILE)
@click.argument("files", nargs=-1, metavar="[[NAME=]INPUT]...")
@click.option(
    "--input", "inputs", multiple=True, metavar="[NAME=]SHAPE", help="An input's shape, or a file of arrays."
)
@click.option("--size", "sizes", multiple=True, metavar="NAME=N", help="Set a dynamic dimension.")
@click.option(
    "--seed", type=click.IntRange(0, 2**63 - 1), default=0, metavar="N", help="Of the generated inputs."
)
@click.option("--calls", type=click.IntRange(1), metavar="N", help="Compare at least this many calls.")
@click.option("--entry", metavar="NAME", help="Verify this entry point instead of the main one.")
@click.option("--rtol", type=float, metavar="X", help="The relative tolerance.  [default: by precision]")
@click.option(
    "--atol", type=float, metavar="X", help="The absolute one.  [default: RTOL times a result's mean size]"
)
@click.option("--model", "factory", metavar="MODULE:CALLABLE", help="As for `xpuc compile`.")
@click.option("--trust", is_flag=True, help="Let MODEL run code of its own as it loads.")
@mode_option
@loading_options
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def verify_command(
    path: Path,
    model: Path,
    files: tuple[str, ...],
    inputs: tuple[str, ...],
    sizes: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Compare ARTIFACT with MODEL in eager PyTorch, and name the first kernel that diverges.

    MODEL is anything that `xpuc compile` takes. Inputs that are not given are generated.
    """
    for name in ("rtol", "atol"):
        if not 0 <= (options[name] or 0) < math.inf:
            raise XpucError(f"a tolerance cannot be {options[name]}", f"give --{name} a number from 0 up")
    artifact, fixed = Artifact.load(path), parse_sizes(sizes)
    with fewer_collections():
        with importing_compiler():
            from xpuc.tools.verify import Options, verify

        report = verify(artifact, model, Options((*files, *inputs), fixed, **options))
    gc.freeze()  # Python would spend a second collecting PyTorch's objects as it exits.
    click.echo(json.dumps(report, indent=2) if as_json else printable_lines("\n\n".join(_paragraphs(report))))
    if not report["ok"]:
        sys.exit(1)


def _paragraphs(report: Report) -> Iterator[str]:
    yield format_table(list(_heading(report)))
    for number, call in enumerate(report["calls"]):
        inputs = list_some(f"{each['name']}: {_type(each)}" for each in call["inputs"])
        rows = [_COLUMNS, *_result_rows(call["results"])]
        yield f"call {number + 1}: {call['entry']}({inputs})\n{format_table(rows, '  ')}"
    if finding := report["first_kernel"]:
        yield "\n".join(_finding(finding))
    yield "\n".join([*(f"note: {note}" for note in report["notes"]), _verdict(report)])


def _heading(report: Report) -> Iterator[tuple[str, str]]:
    yield "device", f"{report['device']} ({report['device_name']}), target {report['target']}"
    atol = "rtol times the mean size" if report["atol"] is None else f"{report['atol']:g}"
    yield "tolerance", f"rtol {report['rtol']:g}, atol {atol}; the precision is {report['precision']}"
    if differing := report["differing_weights"]:
        yield "weights", f"{len(differing)} of them not the model's: {list_some(differing)}"
    if (error := report["quantization_error"]) is not None:
        yield "quantized", f"eager has the same quantized weights, which move its results by {error:.1e}"


def _result_rows(results: list[Report]) -> Iterator[tuple[str, ...]]:
    """Of many states that agree, only the worst."""
    states = [each for each in results if each["kind"] == "state" and each["status"] == "ok"]
    hidden = sorted(states, key=lambda each: each["relative_error"])[:-_MOST_STATES]
    for each in results:
        name = each["name"] if each["kind"] == "output" else f"{each['name']} ({each['kind']})"
        if each["status"] == "random":
            yield name, _type(each), "-", "-", "random, not compared"
        elif each not in hidden:
            status = f"MISMATCH: {_mismatches(each)}" if each["mismatches"] else "ok"
            status += f"; {each['shared_nans']} NaN as in eager" if each["shared_nans"] else ""
            unbounded = "nan" if each["new_nans"] else "inf" if each["new_infinities"] else None
            errors = (unbounded or f"{each[key]:.1e}" for key in ("max_error", "relative_error"))
            yield name, _type(each), *errors, status
    if hidden:
        yield count(len(hidden), "more state"), "", "", "", "ok"


def _finding(finding: Report) -> Iterator[str]:
    cause = finding["cause"]
    if cause == "order":
        yield "no kernel diverges when they run one at a time: the fault may be a race, or unwritten memory"
    elif cause == "unknown":
        yield f"no kernel can be named: {finding.get('reason', 'none computes that result')}"
    else:
        what = "with NaN, which eager has too" if cause == "nan" else "that diverges"
        yield f"the first kernel {what}, in call {finding['call'] + 1}:"
        yield format_table(list(_kernel_rows(finding)), "  ")
    if unchecked := finding.get("unchecked"):
        yield "it reads from kernels that could not be checked, so the fault may lie there:"
        yield format_table([(_launch(each), list_some(each["operators"])) for each in unchecked], "  ")
    if cause == "overflow":
        yield "hint: compile with the precision bf16 or fp32"


def _kernel_rows(finding: Report) -> Iterator[tuple[str, str]]:
    yield "kernel", f"{_launch(finding)}: {finding['schedule']}"
    if finding["operators"]:
        yield "operators", ", ".join(finding["operators"])
    for place, source in enumerate(finding["sources"]):
        yield "" if place else "source", source
    if finding["layers"]:
        yield "layers", list_some(finding["layers"])
    if difference := finding.get("difference"):
        is_finite = not (difference["new_nans"] or difference["new_infinities"])
        error = f"; relative error {difference['relative_error']:.1e}" if is_finite else ""
        yield "result", _mismatches(difference) + error
    if finding["cause"] in _CAUSES:
        yield "cause", _CAUSES[finding["cause"]].format_map(finding)


def _verdict(report: Report) -> str:
    if report["ok"]:
        return f"ok: the artifact agrees with eager PyTorch in {count(len(report['calls']), 'call')}"
    if differing := report["differing_weights"]:
        return f"FAILED: the artifact has other weights than the model: {list_some(differing, 3)}"
    return "FAILED: the artifact does not agree with eager PyTorch"


def _mismatches(difference: Report) -> str:
    kinds = {"NaN": difference["new_nans"], "infinite": difference["new_infinities"]}
    special = "".join(f", {number} {kind}" for kind, number in kinds.items() if number)
    return f"{difference['mismatches']} of {count(difference['elements'], 'element')} wrong{special}"


def _launch(launch: Report) -> str:
    return f"{launch['kernel']}, launch {launch['launch']} of {launch['program']}"


def _type(tensor: Report) -> str:
    return f"{tensor['dtype']}{tensor['shape']}"
