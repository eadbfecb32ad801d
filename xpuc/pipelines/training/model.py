"""A training step on a device."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xpuc.format.dtypes import DTYPES, Array
from xpuc.format.manifest import (
    EVALUATE,
    GRADIENTS,
    HYPERPARAMETERS,
    LEARNING_RATE,
    LOSS_SCALE,
    STEP,
    UPDATE,
    Manifest,
    Weight,
)
from xpuc.format.pipelines import Training
from xpuc.format.safetensors import read_tensors, write_tensors
from xpuc.format.schema import ManifestError
from xpuc.format.weights import CHECKPOINT_DIGEST_KEY, RANDOM_STATE, digest_of, initial_state, match_weights
from xpuc.pipelines.training.hyperparameters import Groups, Rates, step_arguments
from xpuc.runtime.leases import SharedDevice
from xpuc.runtime.model import CompiledModel, with_executor
from xpuc.runtime.placement import Placement
from xpuc.support.errors import XpucError
from xpuc.support.files import PathLike, as_path, replacing
from xpuc.support.wording import count, list_some


class TrainingModel(CompiledModel):
    """What `load_compiled` makes of an artifact from `compile_training`. Calling it takes one step.

    The parameters, the buffers and the optimizer's state stay on the device.
    """

    def __init__(self, placement: Placement, shared: SharedDevice | None = None) -> None:
        manifest, training = placement.artifact.manifest, Training.of(placement.artifact.modules)
        updating = manifest.signatures.get(STEP) or manifest.signatures.get(UPDATE)
        if not (training and training.learning_rates and updating and updating.inputs):
            raise ManifestError("the artifact is damaged: it is for training, but has no step")
        self._training, self._rate_dtype = training, DTYPES[updating.inputs[-1].dtype]
        self._saved = saved_weights(manifest)
        settings = (LEARNING_RATE, HYPERPARAMETERS) if self._training.hyperparameters else (LEARNING_RATE,)
        self._arguments = [
            key for key in manifest.signatures[manifest.main].arguments.keys if key not in settings
        ]
        super().__init__(placement, shared)

    def __call__(
        self, /, *args: Any, lr: Rates = None, param_groups: Groups | None = None, **kwargs: Any
    ) -> Any:
        """Train on the model's inputs and then the target, and give the loss from before the update.

        `lr` and `param_groups` hold for this call alone. `lr` is a list with a rate for each parameter group,
        or the first group's rate, to which the others keep their proportion. `param_groups` is the
        optimizer's own, or a dict for each group with some of its options, such as `momentum`.
        """
        if len(args) > len(self._arguments):
            raise XpucError(
                f"the step takes {count(len(self._arguments), 'argument')} by position "
                f"({', '.join(map(str, self._arguments))}), but got {len(args)}",
                "pass a learning rate by name, as in step(x, y, lr=1e-3)",
            )
        settings = self._settings(lr, param_groups)
        if STEP in self._signatures:
            return self._call(STEP, args, kwargs | settings)
        return self._shared.take_turn(self._both_halves, args, kwargs, settings)

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's result in eval mode, with the weights as they are now."""
        return self.entry(EVALUATE)(*args, **kwargs)

    def gradients(self, /, *args: Any, **kwargs: Any) -> Any:
        """The first half of a step that was compiled with `data_parallel=True`.

        It gives the loss, a dict of the gradients, and a dict of the buffers that the forward pass changed.
        """
        return self._call(self._half(GRADIENTS), args, kwargs)

    def update(
        self,
        gradients: Mapping[str, Any],
        buffers: Mapping[str, Any],
        *,
        lr: Rates = None,
        param_groups: Groups | None = None,
    ) -> None:
        """The second half: set the buffers, clip the gradients and step the optimizer."""
        self._call(self._half(UPDATE), (gradients, buffers), self._settings(lr, param_groups))

    @property
    def loss_scale(self) -> float:
        """The present factor of the loss. It is 1 unless the precision is fp16."""
        scale = [weight for weight in self._saved if weight.name == LOSS_SCALE]
        return float(self._read(scale)[LOSS_SCALE]) if scale else 1.0

    def save_checkpoint(self, path: PathLike) -> None:
        """Write all that the next step depends on. A file at `path` stays whole until the new one is."""
        write_checkpoint(as_path(path), self._training.optimizer, self._read(self._saved))

    def load_checkpoint(self, path: PathLike) -> None:
        """Go on from a checkpoint, which `reset` then returns to. One that is refused changes nothing."""
        resume(self, path, stream=0)

    def _both_halves(self, args: tuple[Any, ...], kwargs: dict[str, Any], settings: dict[str, Array]) -> Any:
        """In one turn, or the gradients could be those of weights that another thread has since replaced."""
        loss, gradients, buffers = self._call(self._half(GRADIENTS), args, kwargs, has_turn=True)
        self._call(UPDATE, (gradients, buffers), settings, has_turn=True)
        return loss

    def _read(self, weights: Sequence[Weight]) -> dict[str, Array]:
        return with_executor(self, lambda executor: {w.name: executor.read_weight(w) for w in weights})

    def _settings(self, lr: Rates, param_groups: Groups | None) -> dict[str, Array]:
        return step_arguments(self._training, lr, param_groups, self._rate_dtype)

    def _half(self, entry: str) -> str:
        if entry not in self._signatures:
            raise XpucError("this step was compiled as a whole", "compile it with data_parallel=True")
        return entry


def resume(step: TrainingModel, path: PathLike, stream: int) -> None:
    """`stream` is added to the saved seed, so that ranks which load one file draw different numbers."""
    arrays = read_checkpoint(as_path(path), step._training.optimizer, step._saved)
    if RANDOM_STATE.name in arrays:
        arrays[RANDOM_STATE.name] = arrays[RANDOM_STATE.name] + initial_state(stream)
    with_executor(step, lambda executor: executor.restart(arrays))


# A checkpoint is a safetensors file: the model's `state_dict()`, and all other state under `xpuc:` names.

_VERSION = "1"
_VERSION_KEY, _OPTIMIZER_KEY = "xpuc.checkpoint_version", "xpuc.optimizer"
_WEIGHTS_ONLY = "to start from its weights alone, pass it to load_compiled as weights="


def saved_weights(manifest: Manifest) -> list[Weight]:
    return [weight for weight in manifest.weights if weight.persistent or weight.mutable]


def write_checkpoint(path: Path, optimizer: str, arrays: Mapping[str, Array]) -> None:
    metadata = {_VERSION_KEY: _VERSION, _OPTIMIZER_KEY: optimizer, CHECKPOINT_DIGEST_KEY: digest_of(arrays)}
    with replacing(path) as file:
        write_tensors(file, arrays, metadata)


def read_checkpoint(path: Path, optimizer: str, wanted: list[Weight]) -> dict[str, Array]:
    arrays, metadata = read_tensors(path)
    if _VERSION_KEY not in metadata:
        raise XpucError(f"{path} was not written by save_checkpoint", _WEIGHTS_ONLY)
    if metadata[_VERSION_KEY] != _VERSION:
        raise XpucError(
            f"{path} is a checkpoint of format {metadata[_VERSION_KEY]}, and this xpuc reads {_VERSION}",
            "install the version of xpuc that wrote it",
        )
    if metadata.get(CHECKPOINT_DIGEST_KEY) != digest_of(arrays):
        raise XpucError(f"{path} is damaged: its tensors have changed since it was saved", "copy it again")
    if metadata.get(_OPTIMIZER_KEY) != optimizer:
        raise XpucError(
            f"{path} is from training with {metadata.get(_OPTIMIZER_KEY)}, and this step has {optimizer}",
            _WEIGHTS_ONLY,
        )
    try:
        found = match_weights(wanted, arrays)
        if surplus := [name for name in arrays if name not in found]:
            raise XpucError(f"\n  this step has no {list_some(surplus)}")
    except XpucError as error:
        details = error.message.partition("\n")[2]
        raise XpucError(
            f"{path} is a checkpoint of another model, or of a step with other options\n{details}",
            f"load the artifact that saved it; or, {_WEIGHTS_ONLY}",
        ) from None
    return found
