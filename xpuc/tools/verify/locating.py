"""From a result that is wrong, or NaN, back to the launch where that began."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from xpuc.format.dtypes import DTYPES, Array
from xpuc.format.manifest import Launch, Variant
from xpuc.ir.functions import INIT
from xpuc.runtime.placement import Placement
from xpuc.tools.verify.calls import Call
from xpuc.tools.verify.differences import Tolerance, compare, largest_size
from xpuc.tools.verify.eager import Eager
from xpuc.tools.verify.intermediates import Operation, Recording
from xpuc.tools.verify.layouts import Reader
from xpuc.tools.verify.matching import Match, match_steps
from xpuc.tools.verify.preparation import computed_sizes, is_prepared_well, preparing_launches
from xpuc.tools.verify.stepping import Step, Stepper

Finding = dict[str, Any]
"""What docs/guide/debugging.md describes under `first_kernel`."""

_SLIGHT = 10
"""Up to this many times the tolerance, a difference may be rounding that later kernels shed again."""


@dataclass(frozen=True)
class Symptom:
    """A result that is wrong, or else has NaN where eager's has."""

    buffer: int
    expected: Array
    tolerance: Tolerance
    is_wrong: bool


def locate(
    placement: Placement, eager: Eager, call: Call, symptoms: Sequence[Symptom], reader: Reader
) -> Finding:
    """Both sides must be in the state from before the call."""
    with closing(placement.candidate.open()) as device:
        stepper = Stepper(device, placement)
        steps = stepper.run(call.entry, call.inputs)
        shown = [each for each in symptoms if not each.is_wrong or _persists(each, stepper)]
        if not shown:
            return {"cause": "order"}
        ends = [stepper.writers[each.buffer] for each in shown if each.buffer in stepper.writers]
        operations = _operations(placement, eager, call, steps, reader)
        matches = match_steps(steps, operations, reader)
        describer = _Describer(placement.variant, call.entry, matches)
        if not symptoms[0].is_wrong:
            birth = _birth_of_nan(ends, matches)
            return {"cause": "unknown"} if birth is None else {"cause": "nan", **describer.step(birth)}

        suspects = _suspects(steps, ends, matches, reader.tolerance)
        culprit = next(
            (step for step in suspects if matches[step].difference or step.is_blank or step in ends), None
        )
        if culprit is None:
            return {"cause": "unknown"}
        behind = _upstream(culprit.parents)
        unchecked = [step for step in suspects if step in behind]
        unknown = []
        init, readers = placement.variant.init, [step.launch for step in (*unchecked, culprit)]
        for index, buffers in preparing_launches(placement.variant, readers).items():
            launch = init.launches[index]
            verdicts = {
                is_prepared_well(launch, each, placement, stepper, operations, reader) for each in buffers
            }
            if False in verdicts:
                return {"cause": "preparation", **describer.launch(INIT, index, launch)}
            if None in verdicts:
                unknown.append(describer.launch(INIT, index, launch))
    return {**describer.divergence(culprit, reader), "unchecked": [*unknown, *map(describer.step, unchecked)]}


def _persists(symptom: Symptom, stepper: Stepper) -> bool:
    expected = symptom.expected
    actual = stepper.read(symptom.buffer, expected.nbytes).view(expected.dtype).reshape(expected.shape)
    return bool(compare(actual, expected, symptom.tolerance).mismatches)


def _operations(
    placement: Placement, eager: Eager, call: Call, steps: Iterable[Step], reader: Reader
) -> list[Operation]:
    sizes = computed_sizes(placement.variant) | {
        data.size for step in steps for data in step.results.values()
    }
    recording = Recording(
        lambda elements: any(elements << shift in sizes for shift in range(4)), reader.tolerance
    )
    recording.run(*eager.graph(placement.artifact.manifest.signatures[call.entry], call.inputs))
    return recording.operations


def _upstream(ends: Iterable[Step]) -> set[Step]:
    found = set(ends)
    pending = list(found)
    while pending:
        parents = set(pending.pop().parents) - found
        found |= parents
        pending += parents
    return found


def _suspects(
    steps: Sequence[Step], ends: Sequence[Step], matches: Mapping[Step, Match], tolerance: Tolerance
) -> list[Step]:
    """In order, the launches behind `ends` that neither agree with eager nor lead to launches that do."""
    relevant, suspects = _upstream(ends), set()
    readers: dict[Step, list[Step]] = {step: [] for step in steps}
    for step in reversed(steps):
        for parent in step.parents:
            readers[parent].append(step)
        difference = matches[step].difference
        is_gross = difference is not None and bool(
            difference.new_nans
            or difference.new_infinities
            or difference.relative_error > _SLIGHT * tolerance.rtol
        )
        sound = [each not in suspects for each in readers[step]]
        is_vouched = any(sound) and (all(sound) or not is_gross)
        if step in ends or not (matches[step].agrees or is_vouched):
            suspects.add(step)
    return [step for step in steps if step in suspects and step in relevant]


def _birth_of_nan(ends: Iterable[Step], matches: Mapping[Step, Match]) -> Step | None:
    def has_nan(step: Step) -> bool:
        values = matches[step].values
        return (
            any(np.isnan(each.array).any() for each in values) if values else any(map(has_nan, step.parents))
        )

    step, earlier = None, list(ends)
    while earlier := list(filter(has_nan, earlier)):
        step = min(earlier, key=lambda each: each.index)
        earlier = list(step.parents)
    return step


@dataclass(frozen=True)
class _Describer:
    variant: Variant
    entry: str
    matches: Mapping[Step, Match]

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

    def step(self, step: Step) -> Finding:
        return self.launch(self.entry, step.index, step.launch, self.matches[step].operations)

    def divergence(self, step: Step, reader: Reader) -> Finding:
        match = self.matches[step]
        finding = {"cause": "mismatch", **self.step(step), "difference": None}
        if step.is_blank:
            return finding | {"cause": "unwritten"}
        if match.difference is None:
            return finding
        finding["difference"] = asdict(match.difference)
        if match.difference.new_nans or match.difference.new_infinities:
            read = [value for parent in step.parents for value in self.matches[parent].values]
            largest = max(largest_size(value.array) for value in (*match.values, *read))
            if reader.narrow == "float16" and largest > np.finfo(DTYPES["float16"]).max:
                finding |= {"cause": "overflow", "largest": largest}
        return finding
