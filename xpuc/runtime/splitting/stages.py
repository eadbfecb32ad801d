"""Cutting a model's programs into stages, which run one after another, each on a device of its own.

Each layer's KV cache belongs to one stage. A task runs in the earliest stage that has its state and comes
after its operands, and later stages get its results through the host.

Two variants fuse differently, so one may never store a tensor that the next reads. That one then computes it,
from tensors that both have.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from xpuc.format.artifact import Artifact
from xpuc.format.debug import debug_member, decode_debug_info
from xpuc.format.manifest import (
    DECODE,
    Buffer,
    Manifest,
    Program,
    Signature,
    TensorSpec,
    Tree,
    Update,
    Variant,
)
from xpuc.format.sizes import evaluate_or_zero
from xpuc.runtime.placement import with_programs
from xpuc.runtime.splitting.dataflow import Dataflow, Task, Tensor
from xpuc.support.errors import XpucError


@dataclass(frozen=True)
class Stage:
    """Its entry points take the call's inputs, and then tensors that earlier stages give under those names.

    Those of the last stage give the call's results.
    """

    manifest: Manifest
    variant: Variant


def find_layers(artifact: Artifact, variant: Variant) -> list[set[str]]:
    """The states of each layer, whose names have its number. Layers that share a state count as one."""
    _require_dataflow(variant)
    flows = {
        entry: Dataflow(variant, each, _states(artifact.manifest)) for entry, each in variant.programs.items()
    }
    numbered: dict[tuple[str, ...], set[str]] = {}
    for state in (state for task in flows[DECODE].tasks for state in sorted(task.states)):
        numbered.setdefault(tuple(re.findall(r"\.(\d+)", state)), set()).add(state)
    owners = {state: number for number, states in enumerate(numbered.values()) for state in states}
    joined = {
        number
        for flow in flows.values()
        for task, stage in _earliest_stages(flow, owners).items()
        for state in task.states
        for number in range(owners.get(state, 0) + 1, stage + 1)
    }
    layers: list[set[str]] = []
    for number, states in enumerate(numbered.values()):
        layers.append(layers.pop() | states if number in joined else states)
    return layers


def layer_bytes(artifact: Artifact, variant: Variant, layers: Sequence[set[str]]) -> list[int]:
    """What each layer keeps on the device. The first has the embedding too, and the last the output layer."""
    owners = {state: number for number, states in enumerate(layers) for state in states}
    named: list[set[int]] = [set() for _ in layers]
    for program in variant.programs.values():
        flow = Dataflow(variant, program, _states(artifact.manifest))
        for task, number in _earliest_stages(flow, owners).items():
            named[number].update(flow.buffers_of(task))
    buffers = [[variant.buffers[index] for index in indices] for indices in named]
    return [sum(evaluate_or_zero(b.nbytes, {}) for b in each if b.kind != "arena") for each in buffers]


def cut(artifact: Artifact, variants: Sequence[Variant], owners: Mapping[str, int]) -> list[Stage]:
    """A stage for each of the variants. `owners` has the number of each state's stage."""
    manifest, states = artifact.manifest, _states(artifact.manifest)
    members = {each.target: artifact.modules.get(debug_member(each.target)) for each in variants}
    described = {name: decode_debug_info(m).results for name, m in members.items() if m and len(members) > 1}
    builders = [_Builder(variant) for variant in variants]
    for entry, signature in manifest.signatures.items():
        parts: list[_Part] = []
        for number, variant in enumerate(variants):
            results = described.get(variant.target, {}).get(entry, ())
            flow = Dataflow(variant, variant.programs[entry], states, results)
            parts.append(_Part(flow, number, owners, list(parts)))
        outputs = parts[-1].flow.program.outputs
        parts[-1].need(filter(None, map(parts[-1].flow.last.get, outputs)))
        for part, builder in zip(reversed(parts), reversed(builders), strict=True):
            builder.add(entry, signature, part, is_last=part is parts[-1])
    return [builder.finish(manifest) for builder in builders]


def _states(manifest: Manifest) -> set[str]:
    return {weight.name for weight in manifest.weights if weight.mutable}


def _leaves(specs: Sequence[TensorSpec]) -> tuple[Tree, ...]:
    return tuple(Tree("tensor", place) for place in range(len(specs)))


def _require_dataflow(variant: Variant) -> None:
    programs = (variant.init, *variant.programs.values())
    if any(program.splits for program in programs):
        raise XpucError(
            "the model's layers cannot be split, since an input or a result is too large for one allocation",
            "use one device",
        )
    if not all(program.is_straight for program in programs):
        raise XpucError(
            "the model's layers cannot be split, since its data decides what runs", "use one device"
        )
    if not all(launch.writes for program in programs for launch in program.launches):
        raise XpucError("the artifact is too old for its layers to be split", "compile the model again")


def _earliest_stages(flow: Dataflow, owners: Mapping[str, int]) -> dict[Task, int]:
    stages: dict[Task, int] = {}
    for task in flow.tasks:
        after = (stages.get(operand.task, 0) for operand in task.operands.values())
        stages[task] = max([0, *after, *(owners.get(state, 0) for state in task.states)])
    return stages


class _Part:
    """What one stage does of one entry point."""

    def __init__(
        self, flow: Dataflow, number: int, owners: Mapping[str, int], earlier: list["_Part"]
    ) -> None:
        self.flow, self._number, self._owners, self._earlier = flow, number, owners, earlier
        self._stages, self._named = _earliest_stages(flow, owners), flow.named()
        self.tasks: set[Task] = set()
        self.taken: dict[Tensor, TensorSpec] = {}
        self.given: dict[Tensor, TensorSpec] = {}
        for task in flow.tasks:
            if task.writes_state and any(map(self.owns, task.states)):
                self.need(self._run(task))

    def owns(self, state: str) -> bool:
        return self._owners.get(state, 0) == self._number

    def need(self, tensors: Iterable[Tensor]) -> None:
        pending = list(tensors)
        while pending:
            tensor = pending.pop()
            if tensor in self.taken or tensor.task in self.tasks:
                continue
            if self._stages.get(tensor.task, 0) < self._number and (spec := self._from_earlier(tensor)):
                self.taken[tensor] = spec
            else:
                pending += self._run(tensor.task)

    def _run(self, task: Task) -> Iterable[Tensor]:
        """Gives what it needs."""
        if not all(map(self.owns, task.states)):
            raise XpucError(
                "the model's layers cannot be split over these devices: their variants share too few tensors",
                "compile the model again, or give a target that all the devices run",
            )
        self.tasks.add(task)
        return task.operands.values()

    def _from_earlier(self, tensor: Tensor) -> TensorSpec | None:
        offers = (part._give(tensor) for part in self._earlier)
        return next(filter(None, offers), None)

    def _give(self, wanted: Tensor) -> TensorSpec | None:
        for own in filter(None, map(self._named.get, wanted.names)):
            if self._stages[own.task] <= self._number:
                if own not in self.given:
                    self.given[own] = TensorSpec(f"{self._number}.{len(self.given)}", "uint8", (own.nbytes,))
                    self.need([own])
                return self.given[own]
        return None


class _Builder:
    """Makes a stage's variant, which has only the buffers and kernels that its tasks name."""

    def __init__(self, variant: Variant) -> None:
        _require_dataflow(variant)
        self._variant = variant
        self._buffers: list[Buffer] = []
        self._numbers: dict[int | Tensor, int] = {}
        """The new number of each of the variant's buffers, and of each tensor that has one to itself."""
        self._programs: dict[str, Program] = {}
        self._signatures: dict[str, Signature] = {}

    def add(self, entry: str, signature: Signature, part: _Part, *, is_last: bool) -> None:
        flow, program, buffers = part.flow, part.flow.program, self._variant.buffers
        updates = [each for each in program.updates if part.owns(buffers[each.state].name)]
        part.need(flow.last[each.source] for each in updates if each.source in flow.last)
        taken = {tensor: spec for tensor, spec in part.taken.items() if tensor.task not in part.tasks}
        # These must last from the start of the stage, or until its end.
        for tensor, spec in (part.given | taken).items():
            self._numbers[tensor if tensor in taken else tensor.oldest] = len(self._buffers)
            self._buffers.append(Buffer("arena", ("max", *spec.shape, tensor.nbytes)))

        def in_the_end(index: int) -> int:
            return self._number(index, flow.last.get(index))

        given = [self._number(tensor.buffer, tensor) for tensor in part.given]
        self._programs[entry] = replace(
            self._restrict(flow, part.tasks),
            inputs=(*map(self._number, program.inputs), *(self._numbers[each] for each in taken)),
            outputs=tuple(map(in_the_end, program.outputs) if is_last else given),
            updates=tuple(Update(self._number(each.state), in_the_end(each.source)) for each in updates),
        )
        inputs = (*signature.inputs, *taken.values())
        outputs = signature.outputs if is_last else tuple(part.given.values())
        arguments = Tree("dict", children=_leaves(inputs), keys=tuple(spec.name for spec in inputs))
        result = Tree("tuple", children=_leaves(outputs))
        self._signatures[entry] = Signature(
            inputs, outputs, arguments, result, symbols=signature.symbols, checks=signature.checks
        )

    def finish(self, manifest: Manifest) -> Stage:
        flow = Dataflow(self._variant, self._variant.init, set())
        part = _Part(flow, 0, {}, [])
        part.need(tensor for index, tensor in flow.last.items() if index in self._numbers)
        init = self._restrict(flow, part.tasks)
        variant = replace(self._variant, buffers=tuple(self._buffers), trials=())
        variant = with_programs(variant, init, self._programs)
        names = {buffer.name for buffer in self._buffers}
        weights = tuple(weight for weight in manifest.weights if weight.name in names)
        own = replace(manifest, signatures=self._signatures, weights=weights, variants=(variant,))
        return Stage(own, variant)

    def _restrict(self, flow: Dataflow, tasks: set[Task]) -> Program:
        """The barrier of a launch that is left out goes to the next that stays."""
        launches, barrier = [], False
        for task in flow.tasks:
            for launch in map(flow.program.launches.__getitem__, task.launches):
                barrier |= launch.barrier
                if task in tasks:
                    tensors = task.operands | task.results
                    numbers = {index: self._number(index, tensors.get(index)) for index in launch.buffers}
                    buffers = tuple(numbers[index] for index in launch.buffers)
                    writes = tuple((numbers[index], nbytes) for index, nbytes in launch.writes)
                    launches.append(replace(launch, buffers=buffers, writes=writes, barrier=barrier))
                    barrier = False
        return Program(tuple(launches), faults=flow.program.faults)

    def _number(self, index: int, tensor: Tensor | None = None) -> int:
        """Of the buffer that takes the place of `index` while that holds `tensor`."""
        for key in (tensor, tensor.oldest) if tensor else ():
            if key in self._numbers:
                return self._numbers[key]
        if index not in self._numbers:
            self._numbers[index] = len(self._buffers)
            self._buffers.append(self._variant.buffers[index])
        return self._numbers[index]
