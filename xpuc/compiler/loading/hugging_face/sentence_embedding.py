"""A model of sentence-transformers: a transformer, and the modules after it that modules.json lists."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from torch import nn
from transformers.modeling_utils import load_state_dict

from xpuc.compiler.loading.hugging_face.sentence_modules import (
    MODULES,
    PROMPT_LENGTH,
    SENTENCE,
    TOKENS,
    Pooling,
)
from xpuc.support.errors import XpucError

Finder: TypeAlias = Callable[[str, str], str | None]
"""From a subfolder and a file's name to the file's path, if the model has it."""

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_PLAIN_TEXT = {"method": "forward", "method_output_name": "last_hidden_state"}
_HINT = "load the model in Python, wrap it in a module that takes and returns tensors, and compile that"


@dataclass(frozen=True)
class SentenceEmbedding:
    transformer_folder: str
    modules: nn.ModuleDict
    """By their names in modules.json."""
    truncate_dim: int | None

    def add_to(self, model: Any, shown: object) -> None:
        """The model keeps its results and its weights' names, and gains the result `sentence_embedding`."""
        transformer, signature = model.forward, inspect.signature(model.forward)
        if "decoder_input_ids" in signature.parameters:
            raise XpucError(f"{shown} embeds with a {type(model).__name__}, which has a decoder", _HINT)
        model.sentence_modules = self.modules.to(model.dtype).eval()

        @functools.wraps(transformer)
        def forward(*args: Any, prompt_length: Any = None, **kwargs: Any) -> dict[str, Any]:
            results = dict(transformer(*args, **kwargs))
            features = signature.bind(*args, **kwargs).arguments | results
            features |= {TOKENS: results["last_hidden_state"], PROMPT_LENGTH: prompt_length}
            for module in model.sentence_modules.values():
                module(features)
            return results | {SENTENCE: features[SENTENCE][:, : self.truncate_dim]}

        if any(isinstance(each, Pooling) and not each.include_prompt for each in self.modules.values()):
            added = inspect.Parameter(PROMPT_LENGTH, inspect.Parameter.KEYWORD_ONLY, default=None)
            parameters = sorted([*signature.parameters.values(), added], key=lambda each: each.kind)
            vars(forward)["__signature__"] = signature.replace(parameters=parameters)
        model.forward = forward


def read_sentence_embedding(find: Finder, shown: object) -> SentenceEmbedding | None:
    """None for a plain model of transformers, which a cross-encoder with one module is too."""
    listed = _read_json(find("", "modules.json")) or []
    kinds = [_kind(each) for each in listed]
    if kinds in ([], ["Transformer"]):
        return None
    for place, (kind, entry) in enumerate(zip(kinds, listed, strict=True)):
        if kind not in (MODULES if place else ["Transformer"]):
            raise XpucError(f"{shown} has the module {entry['type']}, which xpuc cannot compile", _HINT)
    if "Pooling" not in kinds:
        raise XpucError(f"{shown} has no Pooling module, so it makes no sentence embedding", _HINT)
    _require_plain_transformer(_read_json(find(listed[0]["path"], "sentence_bert_config.json")) or {}, shown)
    modules = nn.ModuleDict({each["name"]: _load_module(each, find, shown) for each in listed[1:]})
    settings = _read_json(find("", "config_sentence_transformers.json")) or {}
    return SentenceEmbedding(listed[0]["path"], modules, settings.get("truncate_dim"))


def _kind(entry: dict[str, str]) -> str:
    """The package has moved its classes between releases, and kept their names."""
    module, _, name = entry["type"].rpartition(".")
    return name if module.startswith("sentence_transformers.") else entry["type"]


def _read_json(path: str | None) -> Any:
    return json.loads(Path(path).read_bytes()) if path else None


def _require_plain_transformer(config: dict[str, Any], shown: object) -> None:
    text = config.get("modality_config", {"text": _PLAIN_TEXT}).get("text", {})
    departures = {
        "transformer_task": config.get("transformer_task", "feature-extraction") != "feature-extraction",
        "modality_config": not _PLAIN_TEXT.items() <= text.items(),
        **{name: config.get(name) for name in ("config_args", "config_kwargs")},
    }
    if found := [name for name, departs in departures.items() if departs]:
        raise XpucError(f"{shown} sets {found[0]} for its transformer, which xpuc cannot follow", _HINT)


def _load_module(entry: dict[str, str], find: Finder, shown: object) -> nn.Module:
    try:
        module: nn.Module = MODULES[_kind(entry)](**_read_json(find(entry["path"], "config.json")) or {})
        if module.state_dict():
            file = next(filter(None, (find(entry["path"], name) for name in _WEIGHT_FILES)), None)
            if file is None:
                raise ValueError(f"it has no {_WEIGHT_FILES[0]}")
            module.load_state_dict(load_state_dict(file, weights_only=True))
    except (RuntimeError, TypeError, ValueError) as error:
        raise XpucError(
            f"cannot load the module {entry['path']} of {shown}: {error}",
            f"check that the folder is whole, or else {_HINT}",
        ) from error
    return module
