"""Data-parallel training on `torch.distributed`, with a process for each device."""

import hashlib
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist

from xpuc.format import tensors
from xpuc.format.artifact import Artifact, gather_weights
from xpuc.format.dtypes import Array, as_bytes
from xpuc.format.manifest import GRADIENTS
from xpuc.format.pipelines import Training
from xpuc.format.weights import checked_seed
from xpuc.pipelines.load import load_compiled
from xpuc.pipelines.training.hyperparameters import Groups, Rates, step_arguments
from xpuc.pipelines.training.model import TrainingModel, resume
from xpuc.runtime.arguments import flatten_arguments
from xpuc.runtime.devices import named_devices
from xpuc.runtime.selection import requested_device, select
from xpuc.support.errors import XpucError
from xpuc.support.files import PathLike
from xpuc.support.wording import count, list_some


class DataParallel(AbstractContextManager["DataParallel"]):
    """A training step that the ranks take together, each on its own part of the batch.

    Every rank must make the same calls, except for `evaluate` and `state_dict`. If one fails or dies,
    the others raise an error.
    """

    def __init__(
        self,
        path: PathLike | Artifact,
        device: str | None = None,
        target: str | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        """Load an artifact that was compiled with `data_parallel=True`. All start from rank 0's weights.

        Unless `device` has an index, `LOCAL_RANK` picks among the GPUs of its kind. Rank n draws its random
        numbers from rank 0's `seed` plus n. A gloo process group is made if there is none yet.
        """
        _join()
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        with _together("loading"):
            artifact = path if isinstance(path, Artifact) else Artifact.load(path)
            training = Training.of(artifact.modules)
            if not (training and GRADIENTS in artifact.manifest.signatures):
                raise XpucError(
                    "the artifact was not compiled for data-parallel training",
                    "make it with xpuc.compile_training(..., data_parallel=True)",
                )
            self._training = training
            weights = dict(sorted(gather_weights(artifact).items()))
            seeds = {"": np.array(secrets.randbits(64) if seed is None else checked_seed(seed), np.uint64)}
        with _communicating():
            _require_one_model(weights)
            weights, seed = from_first_rank(weights), int(from_first_rank(seeds)[""])
        with _together("loading"):
            artifact = replace(artifact, weights=weights, weights_file=None)
            device = _own_device(artifact, device, target)
            local = load_compiled(artifact, device, target, seed=(seed + self.rank) % 2**64)
            self.local = cast(TrainingModel, local)
            """This rank's own step."""

    def __call__(
        self, /, *args: Any, lr: Rates = None, param_groups: Groups | None = None, **kwargs: Any
    ) -> Any:
        """Take a step, and give the loss of the joined batch.

        The ranks' losses and gradients count by the sizes of their batches. The buffers become rank 0's.
        """
        with _together("a step"):
            # If these are refused on one rank, no other may update.
            step_arguments(self._training, lr, param_groups, float)
            loss, gradients, buffers = self.local.gradients(*args, **kwargs)
            first = flatten_arguments(self.local.signature, args, kwargs)[0]
        with _communicating():
            size = (*tensors.to_array(first, "input").shape, 1)[0]
            sums = torch.tensor([size, size * loss.item()], dtype=torch.float64)
            dist.all_reduce(sums)
            total, losses = sums.tolist()
            gradients = weighted_sums(_arrays(gradients), size / total)
            buffers = from_first_rank(_arrays(buffers))
        with _together("an update"):
            self.local.update(gradients, buffers, lr=lr, param_groups=param_groups)
        loss[...] = losses / total
        return loss

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.local.evaluate(*args, **kwargs)

    def state_dict(self) -> dict[str, Array]:
        return self.local.state_dict()

    def save_checkpoint(self, path: PathLike) -> None:
        """Rank 0 writes the file, and the others wait until it has."""
        with _together("saving a checkpoint"):
            if self.rank == 0:
                self.local.save_checkpoint(path)

    def load_checkpoint(self, path: PathLike) -> None:
        """Every rank reads the file."""
        with _together("loading a checkpoint"):
            resume(self.local, path, stream=self.rank)

    def close(self) -> None:
        """Release the device. The process group stays."""
        self.local.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def _join() -> None:
    if not dist.is_initialized():
        if missing := sorted({"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} - os.environ.keys()):
            raise XpucError(
                f"there is no process group, and the environment lacks {', '.join(missing)}",
                "start the script with torchrun, or call torch.distributed.init_process_group('gloo') first",
            )
        with _communicating():
            dist.init_process_group("gloo")


def _own_device(artifact: Artifact, device: str | None, target: str | None) -> str:
    best, _ = select(artifact.manifest, device, target, artifact.skipped)
    if best.info.kind == "cpu" or ":" in (requested_device(device) or ""):
        return best.name
    kind = (best.info.kind, best.info.vendor_id)
    peers = [
        each for each in named_devices(best.info.driver) if (each.info.kind, each.info.vendor_id) == kind
    ]
    local_rank = os.environ.get("LOCAL_RANK", "0")
    if not local_rank.isdecimal() or int(local_rank) >= len(peers):
        raise XpucError(
            f"LOCAL_RANK is {local_rank}, and the machine has {count(len(peers), 'GPU')}: {list_some(peers)}",
            f"start one rank for each GPU, or share one with device={best.name!r}",
        )
    return peers[int(local_rank)].name


def _require_one_model(weights: dict[str, Array]) -> None:
    """Gloo ends the process if the ranks' messages differ in size."""
    outline = repr([(name, array.dtype.name, array.shape) for name, array in weights.items()])
    marks = _from_each_rank(int.from_bytes(hashlib.sha256(outline.encode()).digest()[:7], "little"))
    if others := [rank for rank, mark in enumerate(marks) if mark != marks[0]]:
        raise XpucError(
            f"rank {list_some(others)} has other weights or optimizer state than rank 0, by name or by shape",
            "give every rank the same artifact",
        )


@contextmanager
def _together(work: str) -> Iterator[None]:
    """No rank goes on from work that another has failed at, even if that one handles its error."""
    try:
        yield
    except Exception:
        with _communicating():
            _from_each_rank(1)
        raise
    with _communicating():
        failed = [rank for rank, mark in enumerate(_from_each_rank(0)) if mark]
    if failed:
        raise XpucError(f"{work} failed on rank {list_some(failed)}", "its own error names the cause")


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise XpucError(
            f"another rank has died or does not answer: {''.join(str(error).strip().splitlines()[:1])}",
            "look at its output, and restart all ranks from the last checkpoint",
        ) from error


def _from_each_rank(number: int) -> list[int]:
    numbers = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    numbers[dist.get_rank()] = number
    dist.all_reduce(numbers)
    return numbers.tolist()


def _arrays(values: dict[str, Any]) -> dict[str, Array]:
    return {name: tensors.to_array(value, name) for name, value in values.items()}


# Collectives on many arrays, a few large messages at a time.

BUCKET_BYTES = 25 * 2**20


def weighted_sums(arrays: Mapping[str, Array], share: float) -> dict[str, Array]:
    """The sums over the ranks of each one's arrays times its share."""

    def start(flat: Array) -> Any:
        flat *= share
        return dist.all_reduce(torch.from_numpy(flat), async_op=True)

    return _exchange(arrays, start)


def from_first_rank(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return _exchange(arrays, lambda flat: dist.broadcast(torch.from_numpy(as_bytes(flat)), 0, async_op=True))


def _exchange(arrays: Mapping[str, Array], start: Callable[[Array], Any]) -> dict[str, Array]:
    """A bucket travels while the next is filled. The results are views of the buckets."""
    results: dict[str, Array] = {}
    pending = []
    for names in _buckets(arrays):
        flat = np.concatenate([arrays[name].ravel() for name in names])
        pending.append(start(flat))
        pieces = np.split(flat, np.cumsum([arrays[name].size for name in names[:-1]], dtype=np.int64))
        results |= {
            name: piece.reshape(arrays[name].shape) for name, piece in zip(names, pieces, strict=True)
        }
    for work in pending:
        work.wait()
    return results


def _buckets(arrays: Mapping[str, Array]) -> Iterator[list[str]]:
    """Each has one dtype, and ends with the array that fills it."""
    for dtype in dict.fromkeys(array.dtype for array in arrays.values()):
        names, nbytes = [], 0
        for name in (name for name, array in arrays.items() if array.dtype == dtype):
            names.append(name)
            nbytes += arrays[name].nbytes
            if nbytes >= BUCKET_BYTES:
                yield names
                names, nbytes = [], 0
        if names:
            yield names
