"""The PyTorch model, called as an entry point is: with flat arrays."""

import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from xpuc.compiler.frontend import calling
from xpuc.compiler.frontend.capture.export import Model, Source
from xpuc.compiler.frontend.capture.sources import site_of_exception, summary_of
from xpuc.compiler.frontend.capture.weights import dtype_name
from xpuc.compiler.frontend.entries import dry_run_of
from xpuc.compiler.frontend.model import export_one_path
from xpuc.compiler.frontend.paths.explore import export_paths
from xpuc.compiler.frontend.tracing.trace import parameter_specs
from xpuc.compiler.loading.examples import float_dtype
from xpuc.compiler.loading.load import load_model
from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import Array
from xpuc.format.manifest import DECODE, EVALUATE, MAIN, PREFILL, Manifest, Signature, Weight
from xpuc.format.pipelines import Language, Training
from xpuc.format.tensors import to_array, to_torch
from xpuc.format.weights import as_stored, match_weights, same_values
from xpuc.runtime.arguments import build_tree
from xpuc.support.errors import XpucError


class Eager:
    name = "eager PyTorch"

    def __init__(self, model: Model) -> None:
        self._model = model
        self.module: nn.Module = model.module() if isinstance(model, ExportedProgram) else model
        self.dtypes: set[str] = set()
        """The dtypes of all that it has computed so far. Under autocast, no signature tells them."""

    def call(self, signature: Signature, inputs: Sequence[Array]) -> list[Any]:
        """The leaves of its result, then the new value of each input that the signature says it writes."""
        tensors = _as_tensors(inputs)
        args, kwargs = self._arguments(signature, tensors)
        try:
            with torch.no_grad(), _RecordingDtypes(self.dtypes):
                result = self.module(*args, **kwargs)
        except Exception as error:  # The model is the user's code, and may fail in any way.
            raise XpucError(
                f"the model fails on the artifact's inputs{site_of_exception(error).at}: {summary_of(error)}",
                f"give the model that the artifact was compiled from; its signature is {signature}",
            ) from error
        leaves = [*pytree.tree_leaves(result), *(tensors[index] for index, _ in signature.mutations)]
        return [_as_array(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def graph(self, signature: Signature, inputs: Sequence[Array]) -> tuple[fx.GraphModule, list[Any]]:
        """The operators that such a call runs, as export lists them, and the graph's arguments."""
        args, kwargs = self._arguments(signature, _as_tensors(inputs))
        module: Any = self.module
        if isinstance(self._model, nn.Module):
            source = Source(module, args, kwargs)
            export = partial(export_one_path, source, MAIN, dry_run_of({MAIN: source}))
            module = export_paths(module, export).module()
        return module, pytree.tree_leaves((args, kwargs))

    def tensors(self) -> dict[str, torch.Tensor]:
        """Its parameters and buffers, under all of their names."""
        named = (self.module.named_parameters, self.module.named_buffers)
        return dict(itertools.chain.from_iterable(each(remove_duplicate=False) for each in named))

    def read(self, names: Sequence[str]) -> dict[str, Array]:
        tensors = self.tensors()
        return {name: _as_array(tensors[name]) for name in names}

    def write(self, arrays: Mapping[str, Array]) -> None:
        tensors = self.tensors()
        for name, array in arrays.items():
            tensors[name].detach().copy_(to_torch(array.copy()))

    def _arguments(
        self, signature: Signature, tensors: Sequence[torch.Tensor]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values: dict[str, Any] = build_tree(signature.arguments, tensors, {})
        if isinstance(self._model, ExportedProgram):
            positional = self._model.call_spec.in_spec.child(0).num_children
            order = list(parameter_specs(self._model))
            if set(order) == set(values):
                values = {name: values[name] for name in order}
        else:
            positional = len(list(_by_position(self.module, list(values))))
        return tuple(values.values())[:positional], dict(list(values.items())[positional:])


def _by_position(module: nn.Module, names: Sequence[str]) -> Iterator[str]:
    """The first arguments, up to one that skips a parameter or that only a keyword can pass."""
    declared = inspect.signature(module.forward).parameters
    parameters = list(declared.values())
    has_keywords = any(each.kind is each.VAR_KEYWORD for each in parameters)
    for name in names:
        parameter = parameters[0] if parameters else None
        if parameter is not None and parameter.kind is parameter.VAR_POSITIONAL:
            if not name.startswith(parameter.name) and (name in declared or has_keywords):
                return
        elif parameter is not None:
            is_keyword = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
            if is_keyword or (name != parameter.name and (name in declared or has_keywords)):
                return
            del parameters[0]
        yield name


class _RecordingDtypes(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, dtypes: set[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtypes = dtypes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self._dtypes.add(dtype_name(result.dtype))
        return result


def _as_tensors(arrays: Sequence[Array]) -> list[torch.Tensor]:
    return [to_torch(np.array(array, array.dtype.newbyteorder("="), order="C")) for array in arrays]


def _as_array(tensor: torch.Tensor) -> Array:
    """A copy, since a result may be a view of state."""
    return to_array(tensor, "a result of the model").copy()


# Loading the PyTorch model that an artifact is compared with, and checking that their weights agree.

_HALVES = ("float16", "bfloat16")


def load_reference(
    manifest: Manifest, path: Path, factory: str | None, trust: bool, mode: str | None
) -> Model:
    """A checkpoint in half precision is widened if the artifact's was."""
    scales = _owners_of_scales(manifest)
    dtypes = {each.model_dtype for each in manifest.weights if each.persistent and each.name not in scales}
    is_wide = "float32" in dtypes and dtypes.isdisjoint(_HALVES)
    model = load_model(path, factory, trust, float32=is_wide, mode=mode).model
    if is_wide and isinstance(model, nn.Module) and float_dtype(model) in (torch.float16, torch.bfloat16):
        model.float()
    return model


def text_context(manifest: Manifest, model: Any) -> int | None:
    """The context length, if the entry points are those that xpuc makes to generate text."""
    if not {PREFILL, DECODE} <= manifest.signatures.keys() or not hasattr(model, "generation_config"):
        return None
    return manifest.signatures[DECODE].symbols[0].upper


def _as_any_entry(step: Any) -> nn.Module:
    """A language model's step, whose `forward` takes the arguments of `decode_batch` too."""
    one_text = step.forward

    def forward(input_ids: torch.Tensor, attention_mask: Any = None, places: Any = None) -> Any:
        return one_text(input_ids, attention_mask) if places is None else step.decode_batch(input_ids, places)

    module: nn.Module = step
    module.forward = forward
    return module


def choose_entry(artifact: Artifact, asked: str | None) -> str:
    if Training.member not in artifact.modules:
        return artifact.manifest.main if asked is None else asked
    if asked not in (None, EVALUATE):
        raise XpucError(
            f"{asked!r} cannot be verified: a model file holds neither the loss nor the optimizer",
            f"leave out --entry to verify {EVALUATE!r}, the forward pass in eval mode",
        )
    return EVALUATE


def reference_for(entry: str, artifact: Artifact, model: Model) -> Model:
    """What computes the entry point: `forward`, or else the method or submodule of its name."""
    manifest = artifact.manifest
    if context := text_context(manifest, model):
        from xpuc.compiler.language.step import with_cache

        cache = next(weight for weight in manifest.weights if weight.mutable)
        return _as_any_entry(with_cache(model, context, getattr(torch, cache.dtype), cache.shape[2] - 1))
    if Language.member in artifact.modules and entry != MAIN:
        raise XpucError(
            "the artifact generates text, and the model is not a causal language model",
            "give the Hugging Face folder or the hf:NAME that it was compiled from",
        )
    if entry == MAIN or Training.member in artifact.modules:
        return model
    if not (isinstance(model, nn.Module) and callable(getattr(model, entry, None))):
        raise XpucError(
            f"the model has no method or submodule for the entry point {entry!r}",
            "with --model, give a module that has one of that name",
        )
    return calling(model, entry)


def eager_for(model: Model, path: Path) -> Eager:
    """The package `onnx` is imported only if the model came from such a file."""
    loader = sys.modules.get("xpuc.compiler.loading.onnx")
    if loader and isinstance(model, loader.OnnxModule):
        from xpuc.tools.verify.onnx_reference import OnnxReference

        return OnnxReference(model, path)
    return Eager(model)


def differing_weights(manifest: Manifest, arrays: Mapping[str, Array], eager: Eager) -> list[str]:
    """The weights that are not what compiling the model would store. Other names or shapes are refused."""
    persistent = [weight for weight in manifest.weights if weight.persistent]
    given = {name: each for name, each in eager.module.state_dict().items() if isinstance(each, torch.Tensor)}
    try:
        expected = match_weights(persistent, given)
    except XpucError as error:
        raise XpucError(
            "the model's weights do not fit the artifact\n" + error.message.split("\n", 1)[-1],
            "give the model that the artifact was compiled from",
        ) from error
    differing = [
        each for each in persistent if not _is_stored_alike(arrays[each.name], expected[each.name], each)
    ]
    owners = _owners_of_scales(manifest)
    known = {name for each in manifest.weights for name in (each.name, *each.aliases)}
    extra = [f"{name} (only in the model)" for name in given if name not in known]
    return [*dict.fromkeys(owners.get(each.name, each.name) for each in differing), *extra]


def _is_stored_alike(ours: Array, theirs: Array, weight: Weight) -> bool:
    try:
        return same_values(as_stored(ours, weight), as_stored(theirs, weight))
    except XpucError:  # The model's is too large for the stored dtype.
        return False


def _owners_of_scales(manifest: Manifest) -> dict[str, str]:
    return {each.quantization.scales: each.name for each in manifest.weights if each.quantization}
