"""Tracing a result that is wrong, or NaN, back to the launch where that began."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from xpuc.format.dtypes import DTYPES, Array, is_bfloat16
from xpuc.format.manifest import If, Launch, Variant, While
from xpuc.format.symbols import bind_symbols
from xpuc.format.weights import as_stored
from xpuc.ir.functions import INIT
from xpuc.runtime.placement import Placement
from xpuc.tools.verify.differences import Tolerance, agrees, compare, largest_size
from xpuc.tools.verify.eager import Eager
from xpuc.tools.verify.intermediates import EagerTrace, Operation
from xpuc.tools.verify.matching import Match, as_expected, is_comparable, match_launches
from xpuc.tools.verify.results import Call
from xpuc.tools.verify.stepping import LaunchRun, Stepper

Finding = dict[str, Any]
"""What docs/guide/debugging.md describes under `first_kernel`."""

_SLIGHT = 10
"""Up to this many times the tolerance, a difference may be rounding that later kernels shed again."""

_MOVING = {
    *(f"aten.{name}" for name in ("linear", "matmul", "mm", "addmm")),
    *(f"aten.{name}" for name in ("conv1d", "conv2d", "conv3d", "convolution")),
    *(f"aten.{name}" for name in ("embedding", "t", "transpose", "permute", "view", "reshape")),
}
"""Operators that change no element of a weight on its way into a GEMM or a convolution."""


@dataclass(frozen=True)
class Symptom:
    """A result that is wrong, or else has NaN where eager's has."""

    buffer: int
    expected: Array
    tolerance: Tolerance
    is_wrong: bool


def locate(
    placement: Placement,
    eager: Eager,
    call: Call,
    symptoms: Sequence[Symptom],
    tolerance: Tolerance,
    precision: str,
) -> Finding:
    """Both sides must be in the state from before the call. `precision` is the coarsest float type."""
    variant = placement.variant
    program, signature = variant.programs[call.entry], placement.artifact.manifest.signatures[call.entry]
    symbols = bind_symbols(signature, [each.shape for each in call.inputs])
    is_second_form = program.split_at(symbols) is not program.cases[0]
    if is_second_form or any(isinstance(each, If | While) for each in program.at(symbols).instructions):
        return {
            "cause": "unknown",
            "reason": "launches cannot be matched with eager through a branch or a loop",
        }
    with closing(placement.candidate.open()) as device:
        stepper = Stepper(device, placement)
        runs = stepper.run(call.entry, call.inputs)
        shown = [each for each in symptoms if not each.is_wrong or _persists(each, stepper)]
        if not shown:
            return {"cause": "order"}
        ends = [stepper.writers[each.buffer] for each in shown if each.buffer in stepper.writers]
        prepared = {buffer: stepper.prepared(buffer) for buffer in _derived_buffers(variant, runs)}

    sizes = {result.array.size for run in runs for result in run.results}
    sizes |= {array.size for index, array in prepared.values() if not _copied_weight(variant, index, array)}
    trace = EagerTrace(sizes, tolerance)
    trace.run(*eager.graph(placement.artifact.manifest.signatures[call.entry], call.inputs))
    matches = match_launches(runs, trace.operations, tolerance)
    describer = _Describer(variant, call.entry, matches)
    if not symptoms[0].is_wrong:
        birth = _birth_of_nan(ends, matches)
        return {"cause": "unknown"} if birth is None else {"cause": "nan", **describer.run(birth)}

    suspects = _suspects(runs, ends, matches, tolerance)
    culprit = next((run for run in suspects if matches[run].difference or run.is_blank or run in ends), None)
    if culprit is None:
        return {"cause": "unknown"}
    behind = _upstream(culprit.parents)
    unchecked = [run for run in suspects if run in behind]
    unknown = {}
    for buffer in _derived_buffers(variant, [*unchecked, culprit]):
        index, array = prepared[buffer]
        described = describer.launch(INIT, index, variant.init.launches[index])
        match _is_prepared_well(placement, index, array, trace):
            case False:
                return {"cause": "preparation", **described}
            case None:
                unknown[index] = described
    listed = [*unknown.values(), *map(describer.run, unchecked)]
    return {**describer.divergence(culprit, precision), "unchecked": listed}


def _persists(symptom: Symptom, stepper: Stepper) -> bool:
    expected = symptom.expected
    actual = stepper.read(symptom.buffer, expected.nbytes).view(expected.dtype).reshape(expected.shape)
    return bool(compare(actual, expected, symptom.tolerance).mismatches)


def _derived_buffers(variant: Variant, runs: Iterable[LaunchRun]) -> list[int]:
    """Those that `runs` read, which `init` computed from weights."""
    read = {buffer for run in runs for buffer in run.launch.buffers}
    return sorted(buffer for buffer in read if variant.buffers[buffer].kind == "derived")


def _is_prepared_well(placement: Placement, index: int, result: Array, trace: EagerTrace) -> bool | None:
    """Whether launch `index` of `init` gave the right elements. None if there is nothing to compare with.

    Their order is not checked, because such a launch may also transpose its weight for the kernel.
    """
    if name := _copied_weight(placement.variant, index, result):
        weight = next(each for each in placement.artifact.manifest.weights if each.name == name)
        pair = as_stored(placement.arrays[name], weight), result
        expected, actual = (_sorted(each.view(f"u{each.itemsize}")) for each in pair)
        return np.array_equal(actual, expected)

    launch = placement.variant.init.launches[index]
    values = [
        value.array for each in trace.operations if each.operator in launch.operators for value in each.values
    ]
    verdicts = [
        agrees(_sorted(as_expected(result, each)), _sorted(each), trace.tolerance)
        for each in values
        if result.size and is_comparable(result, each)
    ]
    return any(verdicts) or (False if verdicts and launch.flops else None)


def _copied_weight(variant: Variant, index: int, result: Array) -> str | None:
    """The name of the weight, if all that launch `index` of `init` does is to copy one whole."""
    launch = variant.init.launches[index]
    source = variant.buffers[launch.buffers[0]]
    is_whole = not source.part and source.nbytes == result.nbytes and launch.nbytes == 2 * result.nbytes
    only_moves = len(launch.buffers) == 2 and not launch.flops and _MOVING.issuperset(launch.operators)
    return source.name if source.kind == "weight" and is_whole and only_moves else None


def _sorted(array: Array) -> Array:
    return np.sort(array.astype(np.float32) if is_bfloat16(array.dtype) else array, axis=None)


def _upstream(ends: Iterable[LaunchRun]) -> set[LaunchRun]:
    found = set(ends)
    pending = list(found)
    while pending:
        parents = set(pending.pop().parents) - found
        found |= parents
        pending += parents
    return found


def _suspects(
    runs: Sequence[LaunchRun],
    ends: Sequence[LaunchRun],
    matches: Mapping[LaunchRun, Match],
    tolerance: Tolerance,
) -> list[LaunchRun]:
    """In order, the launches behind `ends` that neither agree with eager nor lead to launches that do."""
    relevant, suspects = _upstream(ends), set()
    readers: dict[LaunchRun, list[LaunchRun]] = {run: [] for run in runs}
    for run in reversed(runs):
        for parent in run.parents:
            readers[parent].append(run)
        difference = matches[run].difference
        is_gross = difference is not None and bool(
            difference.new_nans
            or difference.new_infinities
            or difference.relative_error > _SLIGHT * tolerance.rtol
        )
        sound = [each not in suspects for each in readers[run]]
        is_vouched = any(sound) and (all(sound) or not is_gross)
        if run in ends or not (matches[run].agrees or is_vouched):
            suspects.add(run)
    return [run for run in runs if run in suspects and run in relevant]


def _birth_of_nan(ends: Iterable[LaunchRun], matches: Mapping[LaunchRun, Match]) -> LaunchRun | None:
    def has_nan(run: LaunchRun) -> bool:
        values = matches[run].values
        return (
            any(np.isnan(each.array).any() for each in values) if values else any(map(has_nan, run.parents))
        )

    run, earlier = None, list(ends)
    while earlier := list(filter(has_nan, earlier)):
        run = min(earlier, key=lambda each: each.index)
        earlier = list(run.parents)
    return run


@dataclass(frozen=True)
class _Describer:
    variant: Variant
    entry: str
    matches: Mapping[LaunchRun, Match]

    def launch(
        self, program: str, index: int, launch: Launch, operations: Sequence[Operation] = ()
    ) -> Finding:
        kernel = self.variant.kernels[launch.kernel]
        return {
            "program": program,
            "launch": index,
            "kernel": kernel.module,
            "schedule": kernel.schedule,
            "operators": list(launch.operators),
            "sources": list(launch.sources or dict.fromkeys(each.site for each in operations if each.site)),
            "layers": list(
                dict.fromkeys(each.layer for each in operations if each.layer and not each.is_view)
            ),
        }

    def run(self, run: LaunchRun) -> Finding:
        return self.launch(self.entry, run.index, run.launch, self.matches[run].operations)

    def divergence(self, run: LaunchRun, precision: str) -> Finding:
        match = self.matches[run]
        finding = {"cause": "mismatch", **self.run(run), "difference": None}
        if run.is_blank:
            return finding | {"cause": "unwritten"}
        if match.difference is None:
            return finding
        finding["difference"] = asdict(match.difference)
        if match.difference.new_nans or match.difference.new_infinities:
            read = [value for parent in run.parents for value in self.matches[parent].values]
            largest = max(largest_size(value.array) for value in (*match.values, *read))
            if precision == "float16" and largest > np.finfo(DTYPES["float16"]).max:
                finding |= {"cause": "overflow", "largest": largest}
        return finding
