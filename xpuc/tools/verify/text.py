"""The report of a verification as text."""

from collections.abc import Iterator

from xpuc.support.wording import count, format_table, list_some
from xpuc.tools.verify.report import Report

_COLUMNS = ("result", "type", "max error", "relative", "")
_CAUSES = {
    "overflow": "float16 ends at 65504, and eager's values there reach {largest:.3g}",
    "preparation": "it prepares weights as the model loads, and its result has wrong elements",
    "unwritten": "it leaves a result unwritten",
}
_MOST_STATES = 4


def format_report(report: Report) -> str:
    return "\n\n".join(_paragraphs(report))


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
        elif "expected_shape" in each:
            yield name, _type(each), "-", "-", f"MISMATCH: eager's has the shape {each['expected_shape']}"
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
        return f"ok: the artifact agrees with {report['reference']} in {count(len(report['calls']), 'call')}"
    if differing := report["differing_weights"]:
        return f"FAILED: the artifact has other weights than the model: {list_some(differing, 3)}"
    return f"FAILED: the artifact does not agree with {report['reference']}"


def _mismatches(difference: Report) -> str:
    kinds = {"NaN": difference["new_nans"], "infinite": difference["new_infinities"]}
    special = "".join(f", {number} {kind}" for kind, number in kinds.items() if number)
    return f"{difference['mismatches']} of {count(difference['elements'], 'element')} wrong{special}"


def _launch(launch: Report) -> str:
    return f"{launch['kernel']}, launch {launch['launch']} of {launch['program']}"


def _type(tensor: Report) -> str:
    return f"{tensor['dtype']}{tensor['shape']}"
