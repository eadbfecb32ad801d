"""A LoRA adapter of peft, merged into the base model that it names. Needs no peft."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.compiler.frontend.coded_weights import CodedWeight
from xpuc.compiler.loading.examples import Loaded, source_for
from xpuc.compiler.loading.hugging_face.model import default_inputs, load_pretrained
from xpuc.compiler.loading.pickled.checkpoints import read_state_dict
from xpuc.format.adapters import MERGE_HINT, WEIGHTS, Adapter, read_adapter
from xpuc.format.repository import ADAPTER_CONFIG, Repository, file_within
from xpuc.format.tensors import to_array, to_torch
from xpuc.support.errors import XpucError, explaining
from xpuc.support.wording import list_some

_PICKLED_WEIGHTS = "adapter_model.bin"
_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
"""The tasks for which an adapter brings a head that its base may lack."""


def load_adapter(place: Path | str, trust: bool, float32: bool, kept: Collection[str]) -> Loaded | None:
    """None for what is no adapter."""
    repository = Repository(place)
    if repository.find(ADAPTER_CONFIG) is None:
        return None
    if repository.find("modules.json"):
        raise XpucError(f"{repository} is a sentence embedding with an adapter inside it", MERGE_HINT)
    pickled = None if repository.find(WEIGHTS) else repository.find(_PICKLED_WEIGHTS)
    tensors = read_state_dict(file_within(pickled.parent, pickled.name)) if pickled else None
    adapter = read_adapter(repository, tensors and {name: to_array(t, name) for name, t in tensors.items()})
    base = _base_of(adapter, repository)
    try:
        loaded = load_pretrained(base.place, trust, float32, kept)
    except XpucError as error:
        named = base if isinstance(base.place, Path) else f"{base.name}, which is no model's folder here"
        raise XpucError(
            f"the adapter {repository} names the base {named}: {error.message}",
            f"{error.hint}; or set base_model_name_or_path in {ADAPTER_CONFIG} to its folder",
        ) from error
    layers = loaded.model.modules() if isinstance(loaded.model, nn.Module) else ()
    if any(isinstance(each, CodedWeight) for each in layers):
        raise XpucError(
            f"the adapter {repository} names the base {base}, whose quantized weights cannot be changed",
            f"set base_model_name_or_path in {ADAPTER_CONFIG} to the original model, and use --quantize",
        )
    with explaining(lambda error: XpucError(f"cannot load {repository}: {summary_of(error)}", MERGE_HINT)):
        if repository.find("tokenizer_config.json"):
            options = {"revision": repository.revision, "trust_remote_code": trust}
            loaded = replace(
                loaded, tokenizer=transformers.AutoTokenizer.from_pretrained(repository.name, **options)
            )
        if head := _HEADS.get(str(adapter.config.get("task_type"))):
            model = _with_head(loaded.model, getattr(transformers, head), base, adapter, trust)
            inputs = default_inputs(model, loaded.tokenizer, {})
            loaded = replace(loaded, model=model, default=source_for(model, inputs) if inputs else None)
        _merge(adapter, loaded.model)
    name = Path(os.path.abspath(place)).name if isinstance(place, Path) else ""
    named = adapter.config["base_model_name_or_path"]
    is_guess = isinstance(base.place, Path) and base.place != Path(named)
    warning = f"xpuc: the adapter's base {named} is taken from {base}" if is_guess else ""
    return replace(loaded, adapter=name or str(repository), warning=warning)


def _base_of(adapter: Adapter, repository: Repository) -> Repository:
    """An adapter from the hub cannot name a folder of this machine."""
    name, revision = adapter.config.get("base_model_name_or_path"), adapter.config.get("revision")
    hint = f"set base_model_name_or_path in {ADAPTER_CONFIG} to the base's folder, or to its name on the hub"
    if not (name and isinstance(name, str)):
        raise XpucError(f"the adapter {repository} does not name its base model", hint)
    if isinstance(repository.place, Path) and (folder := _find_folder(name, repository.place)):
        return Repository(folder)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or _is_model(Path(name)):
        problem = "which is not there" if isinstance(repository.place, Path) else "on its author's machine"
        raise XpucError(f"the adapter {repository} names the base {name}, a folder {problem}", hint)
    return Repository(f"{name}@{revision}" if revision else name)


def _find_folder(name: str, adapter: Path) -> Path | None:
    """A relative path starts where the training ran, which is here or else mostly above the adapter."""
    own = Path(os.path.abspath(adapter))
    return next(filter(_is_model, (each / name for each in (Path(), own, *own.parents))), None)


def _is_model(folder: Path) -> bool:
    return any(os.path.isfile(folder / each) for each in ("config.json", "modules.json"))


def _with_head(model: Any, kind: Any, base: Repository, adapter: Adapter, trust: bool) -> Any:
    """The base loaded again, as the class for the adapter's task. The head's last layer tells its labels."""
    config = model.config
    matrices = [each.shape[0] for each in adapter.replaced.values() if len(each.shape) == 2]
    if matrices and min(matrices) != config.num_labels:
        config.num_labels = min(matrices)
    model, report = kind.from_pretrained(
        base.name,
        revision=base.revision,
        trust_remote_code=trust,
        config=config,
        dtype=model.dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    unset = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if missing := sorted(unset - adapter.replaced.keys()):
        raise XpucError(
            f"neither the adapter {adapter.name} nor its base has the weights {list_some(missing)}",
            "train it with those layers in modules_to_save",
        )
    return model.eval()


def _merge(adapter: Adapter, model: Any) -> None:
    """A tied weight is parted if the adapter changes only one of its uses, as peft does while it runs."""
    prefix = adapter.prefix_in(list(model.state_dict()))
    table = model.get_input_embeddings()
    for name, saved in (adapter.bases | adapter.replaced).items():
        is_table = model.get_submodule((prefix + name).rpartition(".")[0]) is table
        if is_table and saved.shape != table.weight.shape and saved.shape[1:] == table.weight.shape[1:]:
            table = model.resize_token_embeddings(saved.shape[0], mean_resizing=False)
    state = model.state_dict(keep_vars=True)
    for name, saved in adapter.bases.items():
        if saved.shape != (weight := state[prefix + name]).shape:
            raise adapter.misfit(
                f"{name} has shape {list(weight.shape)}, and the adapter's {list(saved.shape)}"
            )
        weight.data = to_torch(np.array(saved)).to(weight.dtype)
    for name in adapter.names:
        path, _, attribute = (prefix + name).rpartition(".")
        layer, weight = model.get_submodule(path), state[prefix + name]
        before = to_array(weight, name)
        after = adapter.applied(name, before, isinstance(layer, Conv1D))
        if not np.array_equal(after, before):
            value = to_torch(np.array(after, order="C")).to(weight.dtype)
            setattr(
                layer, attribute, nn.Parameter(value, False) if isinstance(weight, nn.Parameter) else value
            )
        # Or every old weight would be held to the end.
        del state[prefix + name]
