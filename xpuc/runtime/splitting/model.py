"""Sharing a language model's layers among devices, and calling it."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import Array
from xpuc.format.manifest import DECODE, Manifest, Weight
from xpuc.format.weights import Checkpoint, as_state_dict
from xpuc.runtime.execution.executor import Executor
from xpuc.runtime.fit import USABLE, lack_of_room, way_to_split, ways_to_fit_all, working_bytes
from xpuc.runtime.leases import SharedDevice
from xpuc.runtime.model import CompiledModel, with_executor
from xpuc.runtime.placement import Placement, choose, weights_for
from xpuc.runtime.splitting.stages import cut, find_layers, layer_bytes
from xpuc.support.errors import XpucError
from xpuc.support.wording import count


class Room(NamedTuple):
    """What a device has for layers."""

    nbytes: int
    is_processor: bool
    layers: Sequence[int]
    """The bytes that each of the model's layers would take there."""


def listed_devices(name: str | None, manifest: Manifest) -> list[str]:
    """Those of a list, if `name` is one and the model has layers to share among them."""
    return name.split(",") if name and "," in name and DECODE in manifest.signatures else []


def place_layers(
    artifact: Artifact,
    devices: Sequence[str],
    target: str | None,
    weights: Checkpoint | None,
    seed: int | None,
    threads: int | None,
) -> list[Placement]:
    """As `place` does, with a stage for each device."""
    arrays, manifest = weights_for(artifact, weights, seed), artifact.manifest
    chosen = [choose(artifact, device, target, threads, is_whole=False) for device in devices]
    candidates, variants = [each for each, _ in chosen], [each for _, each in chosen]
    layers = find_layers(artifact, variants[0])
    if len(layers) < len(devices):
        raise XpucError(
            f"the model has {count(len(layers), 'layer')}, too few for {len(devices)} devices", "list fewer"
        )
    listed = Counter(each.info for each in candidates)
    free = [each.free_memory() // listed[each.info] for each in candidates]
    rooms = [
        Room(
            nbytes - working_bytes(variant, manifest),
            candidate.info.kind == "cpu",
            layer_bytes(artifact, variant, layers),
        )
        for nbytes, (candidate, variant) in zip(free, chosen, strict=True)
    ]
    spans = share_layers(rooms)
    owners = {state: number for number, span in enumerate(spans) for i in span for state in layers[i]}

    stages, placements = cut(artifact, variants, owners), []
    for candidate, span, stage in zip(candidates, spans, stages, strict=True):
        share = f"{count(len(span), 'layer')} of {len(layers)}"
        logging.getLogger("xpuc").info("xpuc: %s takes %s", candidate, share)
        if shortage := lack_of_room(stage.variant, stage.manifest, candidate):
            shares = [(each.variant, each.manifest, room) for each, room in zip(stages, free, strict=True)]
            raise XpucError(
                f"the model does not fit these devices: with {share}, {candidate} {shortage}",
                way_to_split(stage.variant, stage.manifest, candidate.info)
                or ways_to_fit_all(shares, "list more devices"),
            )
        placements.append(
            Placement(replace(artifact, manifest=stage.manifest), candidate, stage.variant, arrays)
        )
    return placements


def share_layers(rooms: Sequence[Room]) -> list[range]:
    """One or more for each device. Cards fill alike, and a processor takes what they cannot hold."""
    layers = len(rooms[0].layers)
    sums = [[0, *accumulate(room.layers)] for room in rooms]

    @functools.cache
    def best(device: int, start: int) -> tuple[tuple[float, ...], tuple[int, ...]]:
        """For the devices and the layers from these on: the least costs, the gravest first, and the ends."""
        room, later = rooms[device], len(rooms) - device - 1
        choices = []
        for end in range(start + 1, layers - later + 1) if later else [layers]:
            nbytes = sums[device][end] - sums[device][start]
            own = (
                max(nbytes - room.nbytes, 0),
                max(nbytes - int(room.nbytes * USABLE), 0),
                (end - start) * room.is_processor,
                nbytes**2 / max(room.nbytes, 1),
            )
            costs, ends = best(device + 1, end) if later else ((0,) * len(own), ())
            choices.append((tuple(map(sum, zip(own, costs, strict=True))), (end, *ends)))
        return min(choices)

    return [range(*pair) for pair in pairwise((0, *best(0, 0)[1]))]


class SplitModel(CompiledModel):
    """It is the last stage, and calls the earlier ones first. Its turn covers theirs."""

    def __init__(
        self,
        manifest: Manifest,
        stages: Sequence[Placement],
        open_device: Callable[[Placement], SharedDevice | None] = lambda _: None,
    ) -> None:
        """`open_device` gives each stage what `CompiledModel` takes as `shared`."""
        with ExitStack() as loaded:
            self._earlier = [loaded.enter_context(CompiledModel(s, open_device(s))) for s in stages[:-1]]
            super().__init__(stages[-1], open_device(stages[-1]))
            loaded.pop_all()
        self._stage_signatures, self._signatures = self._signatures, manifest.signatures
        self._dtypes = {
            name: self._dtypes[name][: len(each.inputs)] for name, each in self._signatures.items()
        }
        self._weights = manifest.weights
        self._holders = {weight.name: stage for stage in self._earlier for weight in stage._weights}

    @property
    def device(self) -> str:
        return ",".join([*(stage.device for stage in self._earlier), self._device_name])

    @property
    def target(self) -> str:
        """If the devices run different variants, one for each."""
        targets = [*(stage.target for stage in self._earlier), self._target]
        return ",".join(targets) if len(set(targets)) > 1 else self._target

    def _run(
        self, entry: str, inputs: list[Any], staying: Collection[int]
    ) -> tuple[Sequence[Any], dict[str, int]]:
        self._open_executor()
        passed: dict[str, Array] = {}
        for stage in self._earlier:
            signature = stage.entries[entry]
            taken = [passed[spec.name] for spec in signature.inputs[len(inputs) :]]
            given = stage.entry(entry)(*inputs, *taken)
            passed.update(zip((spec.name for spec in signature.outputs), given, strict=True))
        taken = [passed[spec.name] for spec in self._stage_signatures[entry].inputs[len(inputs) :]]
        return super()._run(entry, inputs + taken, staying)

    def state_dict(self) -> dict[str, Array]:
        def read(last: Executor, weight: Weight) -> Array:
            if stage := self._holders.get(weight.name):
                return with_executor(stage, lambda executor: executor.read_weight(weight))
            return last.read_weight(weight)

        return with_executor(self, lambda last: as_state_dict(self._weights, functools.partial(read, last)))

    def reset(self, *, seed: int | None = None) -> None:
        def reset_all(last: Executor) -> None:
            for stage in self._earlier:
                stage.reset(seed=seed)
            last.reset(seed)

        with_executor(self, reset_all)

    def _is_torn(self) -> bool:
        return super()._is_torn() or any(stage._is_torn() for stage in self._earlier)

    def _release(self) -> None:
        super()._release()
        for stage in self._earlier:
            stage.close()
