"""Choosing the loader for a path, and the inputs for what it loaded."""

import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend import Source
from xpuc.compiler.frontend.capture.export import quiet
from xpuc.compiler.loading.errors import flags, needs_trust
from xpuc.compiler.loading.examples import Loaded, float_dtype, lacking_inputs, source_for
from xpuc.compiler.loading.exported.aliases import checked_program
from xpuc.compiler.loading.exported.program import load_exported
from xpuc.compiler.loading.kinds import Kind, check_folder, recognize
from xpuc.compiler.loading.modes import Mode, checked_mode, layers_in_training
from xpuc.compiler.loading.pickled.checkpoints import module_in
from xpuc.compiler.loading.pickled.reader import Reader
from xpuc.compiler.loading.pickled.user_code import find_factory, importing_from
from xpuc.compiler.loading.shape_syntax import Input
from xpuc.compiler.loading.torchscript.module import load_torchscript
from xpuc.format.artifact import Artifact
from xpuc.format.tensors import to_torch
from xpuc.format.weights import open_weights
from xpuc.support.errors import XpucError, warn_once
from xpuc.support.extras import importing_gguf, importing_hub, importing_onnx
from xpuc.support.files import PathLike, as_path, hub_name, reading
from xpuc.support.wording import list_some


def load_model(
    given: PathLike,
    factory: object = None,
    trust: bool = False,
    float32: bool = False,
    mode: str | None = None,
    kept: Collection[str] = (),
) -> Loaded:
    """`float32` is for a Hugging Face model, which otherwise has its checkpoint's dtype.

    A causal language model keeps that all the same if it is among `kept`, which saves copying its weights.
    """
    path, asked = as_path(given), checked_mode(mode)
    name = hub_name(given)
    is_file = name is None and not path.is_dir()
    with quiet():
        if is_file:
            loaded = _load_file(path, factory, trust, asked)
        else:
            _require_no_factory(given, factory)
            loaded = _load_pretrained(path if name is None else name, trust, float32, kept)
    if is_file and not trust and isinstance(loaded.model, nn.Module):
        _check_names(loaded.model, path)
    if loaded.warning:
        warn_once(loaded.warning)
    return loaded


def with_inputs(loaded: Loaded, given: Source, inputs: Sequence[Input]) -> Source:
    """What to compile: the loaded model with `inputs`, with the examples in `given`, or with its own."""
    model = loaded.model
    from_file = given.model is not model
    if isinstance(model, ExportedProgram) and not from_file:
        model = checked_program(model)
    has_examples = given.args is not None or given.kwargs is not None
    source = replace(given, model=model)
    if inputs:
        if has_examples or given.dynamic_shapes is not None:
            raise XpucError(
                "inputs takes the place of args, kwargs and dynamic_shapes", "give one or the other"
            )
        if not isinstance(model, nn.Module | ExportedProgram):
            return source
        source = source_for(model, inputs, loaded.default)
    elif not has_examples and loaded.default:
        source = replace(loaded.default, dynamic_shapes=given.dynamic_shapes or loaded.default.dynamic_shapes)
    elif not has_examples and from_file and isinstance(model, nn.Module):
        raise lacking_inputs(given.model, model)
    if not from_file and isinstance(model, nn.Module):
        _warn_of_training_mode(model)
    if from_file and isinstance(model, nn.Module):
        _widen_for(model, pytree.tree_leaves((source.args, source.kwargs)))
    return source


def with_origin(artifact: Artifact, loaded: Loaded) -> Artifact:
    """Records what a load with other weights, or with an adapter, must know of the model."""
    manifest = replace(artifact.manifest, adapter=loaded.adapter)
    if "transformers.modeling_utils" in sys.modules:
        from xpuc.compiler.loading.hugging_face.saved_names import with_saved_names

        manifest = with_saved_names(manifest, loaded.model)
    return artifact if manifest == artifact.manifest else replace(artifact, manifest=manifest)


def _load_file(path: Path, given_factory: object, trust: bool, mode: Mode) -> Loaded:
    kind = recognize(path)
    if kind is Kind.GGUF:
        _require_no_factory(path, given_factory)
        with importing_gguf():
            from xpuc.compiler.loading.gguf import load_gguf
        return load_gguf(path)
    if kind is Kind.ONNX:
        _require_no_factory(path, given_factory)
        with importing_onnx():
            from xpuc.compiler.loading.onnx import load_onnx
        return load_onnx(path)
    if kind in (Kind.EXPORTED, Kind.TORCHSCRIPT):
        _require_no_factory(path, given_factory)
        return (load_exported if kind is Kind.EXPORTED else load_torchscript)(path, trust, mode)
    folders = [Path(), path.parent] if trust else [Path()] if given_factory else []
    with importing_from(*folders):
        factory = None if given_factory is None else find_factory(given_factory)
        if kind is Kind.SAFETENSORS:
            content = {name: to_torch(np.asarray(each)) for name, each in open_weights(path).tensors.items()}
        else:
            with reading(path) as file:
                content = Reader(path, trust, factory).read(file)
        return Loaded(module_in(content, path, factory, mode))


def _load_pretrained(place: Path | str, trust: bool, float32: bool, kept: Collection[str]) -> Loaded:
    if isinstance(place, Path):
        check_folder(place)
    with importing_hub():
        from xpuc.compiler.loading.hugging_face.adapters import load_adapter
        from xpuc.compiler.loading.hugging_face.diffusion import load_diffusers
        from xpuc.compiler.loading.hugging_face.model import load_pretrained
    options = place, trust, float32, kept
    if isinstance(place, Path):
        return load_diffusers(place) or load_adapter(*options) or load_pretrained(*options)
    try:
        return load_pretrained(*options)
    except XpucError:
        # Looked for only now, which spares every other model the requests.
        if loaded := load_diffusers(place) or load_adapter(*options):
            return loaded
        raise


def _require_no_factory(file: object, factory: object) -> None:
    if factory is not None:
        raise XpucError(f"{file} describes its own model", f"leave out {flags('--model', [factory])}")


def _check_names(module: nn.Module, path: Path) -> None:
    """Export writes the names of attributes into Python source."""
    for layer in module.modules():
        for name in (*vars(layer), *layer._modules, *layer._parameters, *layer._buffers):
            if not isinstance(name, str) or re.search(r"""["'\\\n\r]""", name):
                raise needs_trust(path, f"has an attribute named {name!r}")


def _warn_of_training_mode(module: nn.Module) -> None:
    """A module is in training mode until its user says otherwise, so that is seldom meant."""
    if kinds := [type(layer).__name__ for layer in layers_in_training(module).values()]:
        warn_once(
            f"xpuc: {type(module).__name__} is compiled with {list_some(dict.fromkeys(kinds))} "
            "in training mode; for inference, call eval() first"
        )


def _widen_for(module: nn.Module, examples: Sequence[object]) -> None:
    """A checkpoint is often in half precision only to be smaller, and takes float32 if that is given."""
    floats = {each.dtype for each in examples if isinstance(each, torch.Tensor) and each.is_floating_point()}
    if floats == {torch.float32} and float_dtype(module) in (torch.float16, torch.bfloat16):
        module.float()
