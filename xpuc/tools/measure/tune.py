"""Times the tiles that a tunable artifact offers for each of its GEMMs, convolutions and attentions."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import zip_longest

from xpuc.format.dtypes import as_bytes
from xpuc.format.manifest import Copy, Launch, Trial
from xpuc.runtime.drivers.protocol import Command, DeviceKernel, Upload, timing_error
from xpuc.runtime.execution.executor import Executor, kernel_source
from xpuc.runtime.execution.interpreter import Blocks
from xpuc.runtime.execution.parts import take_apart
from xpuc.runtime.execution.submissions import Submissions, dispatches, has_groups
from xpuc.runtime.model import with_executor
from xpuc.support.errors import XpucError, warn_once
from xpuc.support.progress import stage
from xpuc.support.wording import list_some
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
        executor = with_executor(subject.model, lambda own: own)  # No other thread has the model.
        blocks = _follow_call(subject, executor)
        offered = _trials_by_problem(subject, blocks)
        seconds = _time_trials(subject, executor, blocks, offered)
    return [
        TileTimes(problem, subject.variant.target, {trial.tile: seconds[trial] for trial in trials})
        for problem, trials in offered.items()
    ]


def _follow_call(subject: Subject, executor: Executor) -> Blocks:
    """What a call on the subject's inputs does, with its branches taken and its loops unrolled."""
    blocks: Blocks = []
    for stretch in executor.step_through(subject.entry, subject.arrays):
        with closing(
            Submissions(subject.device, _commands(subject, executor, stretch, executor.kernels))
        ) as once:
            once.run()
        blocks += stretch
    return blocks


def _commands(
    subject: Subject, executor: Executor, blocks: Blocks, kernels: Sequence[DeviceKernel]
) -> Iterator[tuple[Command, int]]:
    for steps, symbols in blocks:
        yield from dispatches(steps, kernels, executor.memory, symbols, subject.device)


def _trials_by_problem(subject: Subject, blocks: Blocks) -> dict[str, list[Trial]]:
    """The trials for the kernels that the call launches."""
    variant, offered = subject.variant, defaultdict(list)
    launched = {
        variant.kernels[step.kernel].module
        for steps, symbols in blocks
        for step in steps
        if isinstance(step, Launch) and has_groups(step, symbols)
    }
    for trial in variant.trials:
        if trial.instead_of in launched:
            offered[trial.problem].append(trial)
    program = variant.programs[subject.entry].at(subject.symbols)
    skipped = {variant.kernels[launch.kernel].module for launch in program.launches} - launched
    if not program.is_straight and (
        missed := {each.problem for each in variant.trials if each.instead_of in skipped}
    ):
        warn_once(f"xpuc: these inputs do not reach the trials for {list_some(sorted(missed))}; others may")
    return offered


def _time_trials(
    subject: Subject, executor: Executor, blocks: Blocks, offered: Mapping[str, list[Trial]]
) -> dict[Trial, float]:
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
                closing(
                    _TrialCall(
                        subject, executor, blocks, {trial: kernels[trial] for trial in column if trial}
                    )
                )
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

    def __init__(
        self, subject: Subject, executor: Executor, blocks: Blocks, trials: Mapping[Trial, DeviceKernel]
    ) -> None:
        self._device, self._trials = subject.device, trials
        modules = [each.module for each in subject.variant.kernels]
        standing = {modules.index(trial.instead_of): trial for trial in trials}
        kernels = [
            trials[standing[place]] if place in standing else own
            for place, own in enumerate(executor.kernels)
        ]

        def tried(step: Launch | Copy) -> Launch | Copy:
            if isinstance(step, Launch) and step.kernel in standing:
                return replace(step, groups=standing[step.kernel].groups)
            return step

        blocks = [(list(map(tried, steps)), symbols) for steps, symbols in blocks]
        split = executor.plan(subject.entry, tuple(array.shape for array in subject.arrays)).split
        parts = zip(split.input_buffers, take_apart(subject.arrays, split.inputs), strict=True)
        inputs = [(index, array) for index, array in parts if array.nbytes]
        self._inputs = [as_bytes(array) for _, array in inputs]
        self._submissions = Submissions(
            self._device,
            _commands(subject, executor, blocks, kernels),
            [Upload(executor.memory[index], array.nbytes) for index, array in inputs],
        )

    def time(self) -> dict[Trial, float]:
        """The seconds of each trial's average launch."""
        self._device.forget_spans()
        self._submissions.run(self._inputs)
        spent: dict[int, float] = defaultdict(float)
        launches: Counter[int] = Counter()
        for span in self._device.spans():
            spent[id(span.dispatch.kernel)] += (span.end - span.start) / 1e9
            launches[id(span.dispatch.kernel)] += span.dispatch.is_first_slice
        return {
            trial: spent[id(kernel)] / (launches[id(kernel)] or 1) for trial, kernel in self._trials.items()
        }

    def close(self) -> None:
        self._submissions.close()
