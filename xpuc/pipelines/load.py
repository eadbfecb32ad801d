"""Loading an artifact onto a device."""

from xpuc.format.artifact import Artifact
from xpuc.format.pipelines import Diffusion, Embedding, Language, PipelineSettings, Speech, Training
from xpuc.format.weights import Checkpoint, with_adapter
from xpuc.pipelines.training import TrainingModel
from xpuc.runtime.model import CompiledModel, device_of
from xpuc.runtime.placement import place
from xpuc.runtime.selection import requested_device
from xpuc.runtime.splitting.model import SplitModel, listed_devices, place_layers
from xpuc.support.errors import HostMemoryError, XpucError
from xpuc.support.files import PathLike, hub_name

_USES: dict[type[PipelineSettings], tuple[str, str]] = {
    Language: ("a language model", "`xpuc generate` or load_language_model"),
    Speech: ("a speech recognizer", "`xpuc transcribe` or load_speech_recognizer"),
    Embedding: ("an embedder", "`xpuc embed` or load_embedder"),
    Diffusion: ("an image generator", "`xpuc draw` or load_image_generator"),
}


def open_artifact(
    path: PathLike | Artifact, kind: type[PipelineSettings] | None = None
) -> tuple[Artifact, str]:
    """With what a message calls it. One that is for another pipeline than `kind` is refused."""
    if not isinstance(path, Artifact) and hub_name(path) is not None:
        raise XpucError(
            f"{path} is a model on the hub, not an artifact", "compile it first, with `xpuc compile`"
        )
    artifact, name = (
        (path, "the artifact") if isinstance(path, Artifact) else (Artifact.load(path), str(path))
    )
    for other, (what, use) in _USES.items():
        if kind and kind.member not in artifact.modules and other.member in artifact.modules:
            raise XpucError(f"{name} is not {_USES[kind][0]}, but {what}", f"use {use}")
    return artifact, name


def load_compiled(
    path: PathLike | Artifact,
    device: str | CompiledModel | None = None,
    target: str | None = None,
    weights: Checkpoint | None = None,
    *,
    adapter: PathLike | None = None,
    seed: int | None = None,
    threads: int | None = None,
) -> CompiledModel:
    """Load a compiled model onto a device. What `compile_training` made becomes a `TrainingModel`.

    Args:
        path: A saved artifact, or one that `xpuc.compile` returned.
        device: `level_zero[:N]` (or `xpu[:N]`), `vulkan[:N]`, `opencl[:N]`, `cpu`, `emulator:dg2` or
            `emulator:bmg`. The default is `XPUC_DEVICE`, and then the first to suit of: discrete Intel
            GPU, integrated Intel GPU, other GPU, CPU. A loaded model stands for its device, and the two
            can then exchange `DeviceTensor`s. A list such as `xpu:0,xpu:1` splits a language model's layers.
        target: The variant to run, instead of the best that the device can.
        weights: To use instead of the artifact's own: a safetensors file, a folder from `save_pretrained`
            or the index of its shards, or a mapping such as `model.state_dict()`.
        adapter: A LoRA adapter of peft to add to the weights: its folder, or `hf:NAME`.
        seed: Fixes the random numbers that the model draws. By default each load has a seed of its own.
        threads: The most threads that run kernels on the device `cpu`. The default is `XPUC_THREADS`, and
            then one for each processor that the process may use.
    """
    if threads is not None and isinstance(device, CompiledModel):
        raise XpucError("models that share a device share its threads", "give `threads` to the first of them")
    name, shared = (
        device_of(device) if isinstance(device, CompiledModel) else (requested_device(device), None)
    )
    try:
        artifact, _ = open_artifact(path)
        checkpoint = with_adapter(weights, adapter)
        if devices := listed_devices(name, artifact.manifest):
            stages = place_layers(artifact, devices, target, checkpoint, seed, threads)
            return SplitModel(artifact.manifest, stages)
        placement = place(artifact, name, target, checkpoint, seed, threads)
    except MemoryError as error:
        raise HostMemoryError.of(error) from error
    kind = TrainingModel if Training.member in artifact.modules else CompiledModel
    return kind(placement, shared)
