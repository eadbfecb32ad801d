"""TileTimes the tiles that a tunable artifact offers for each of its GEMMs, convolutions and attentions."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import zip_longest

from xpuc.format.dtypes import as_bytes
from xpuc.format.manifest import Trial
from xpuc.runtime.drivers.protocol import DeviceKernel, Upload, timing_error
from xpuc.runtime.execution.executor import kernel_source
from xpuc.runtime.execution.submissions import Submissions, dispatches, has_groups
from xpuc.runtime.model import with_executor
from xpuc.support.errors import XpucError
from xpuc.support.progress import stage
from xpuc.tools.measure.subject import Request, Subject

_FEWEST_SAMPLES = 3
_SAMPLING_SECONDS = 0.5
_WARM_UP_SECONDS = 0.5
"""A GPU lowers its clock while the host builds kernels, and takes a while to raise it again."""


@dataclass(frozen=True)
class TileTimes:
    problem: str
    target: str
    seconds: dict[str, float]
    """Of one launch, by tile. The first is the compiler's own choice."""

    @property
    def best(self) -> str:
        return min(self.seconds, key=self.seconds.__getitem__)


def tune(request: Request) -> list[TileTimes]:
    with closing(Subject(request, timed=True)) as subject:
        if subject.counter:
            raise timing_error()
        if not subject.variant.trials:
            raise XpucError(
                f"{request.path} offers no tiles to choose from for {subject.variant.target}",
                "compile it with --tunable; only matmuls, convolutions and attention have tiles",
            )
        offered = _trials_by_problem(subject)
        seconds = _time_trials(subject, offered)
    return [
        TileTimes(problem, subject.variant.target, {trial.tile: seconds[trial] for trial in trials})
        for problem, trials in offered.items()
    ]


def _trials_by_problem(subject: Subject) -> dict[str, list[Trial]]:
    """The trials for the kernels that the call launches."""
    variant, offered = subject.variant, defaultdict(list)
    launched = {
        variant.kernels[launch.kernel].module
        for launch in variant.programs[subject.entry].launches
        if has_groups(launch, subject.symbols)
    }
    for trial in variant.trials:
        if trial.instead_of in launched:
            offered[trial.problem].append(trial)
    return offered


def _time_trials(subject: Subject, offered: Mapping[str, list[Trial]]) -> dict[Trial, float]:
    """Within whole calls, so that a tile meets the caches as it will in use. The calls take turns."""
    trials = [trial for each in offered.values() for trial in each]
    sources = [kernel_source(trial.kernel, subject.artifact.modules) for trial in trials]
    kernels = dict(zip(trials, subject.device.build(sources), strict=True))
    samples: dict[Trial, list[float]] = defaultdict(list)
    stage("time the tiles", is_timed=True)
    subject.warm_up(_WARM_UP_SECONDS)
    with ExitStack() as stack:
        calls = [
            stack.enter_context(
                closing(_TrialCall(subject, {trial: kernels[trial] for trial in column if trial}))
            )
            for column in zip_longest(*offered.values())
        ]
        laps, deadline = 0, time.perf_counter() + _SAMPLING_SECONDS
        while laps < _FEWEST_SAMPLES or time.perf_counter() < deadline:
            laps += 1
            for call in calls:
                for trial, seconds in call.time().items():
                    samples[trial].append(seconds)
    return {trial: statistics.median_low(each) for trial, each in samples.items()}


class _TrialCall:
    """A call in which some trials stand in for the compiler's own kernels, at most one for each."""

    def __init__(self, subject: Subject, trials: Mapping[Trial, DeviceKernel]) -> None:
        self._device, self._trials = subject.device, trials
        executor = with_executor(subject.model, lambda own: own)  # No other thread has the model.
        modules = [each.module for each in subject.variant.kernels]
        plan = executor.plan(subject.entry, tuple(array.shape for array in subject.arrays))
        standing = {modules.index(trial.instead_of): trial for trial in trials}
        kernels = [
            trials[standing[place]] if place in standing else own
            for place, own in enumerate(executor.kernels)
        ]
        launches = [
            replace(launch, groups=standing[launch.kernel].groups) if launch.kernel in standing else launch
            for launch in plan.program.launches
        ]
        self._launches = Counter(standing.get(launch.kernel) for launch in launches)
        inputs = [pair for pair in zip(plan.program.inputs, subject.arrays, strict=True) if pair[1].nbytes]
        self._inputs = [as_bytes(array) for _, array in inputs]
        self._submissions = Submissions(
            self._device,
            dispatches(launches, kernels, executor.memory, plan.symbols, self._device),
            [Upload(executor.memory[index], array.nbytes) for index, array in inputs],
        )

    def time(self) -> dict[Trial, float]:
        """The seconds of each trial's average launch."""
        self._device.forget_spans()
        self._submissions.run(self._inputs)
        spent: dict[int, float] = defaultdict(float)
        for span in self._device.spans():
            spent[id(span.dispatch.kernel)] += (span.end - span.start) / 1e9
        return {trial: spent[id(kernel)] / self._launches[trial] for trial, kernel in self._trials.items()}

    def close(self) -> None:
        self._submissions.close()
