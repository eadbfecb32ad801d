"""A model of sentence-transformers: a transformer, and the modules after it that modules.json lists."""

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from xpuc.compiler.loading.examples import Finder
from xpuc.support.errors import XpucError

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_TRANSFORMER_CONFIGS = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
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
    whole, transformer = read_configs(find)
    _require_plain_transformer(transformer, shown)
    modules = nn.ModuleDict({each["name"]: _load_module(each, find, shown) for each in listed[1:]})
    return SentenceEmbedding(listed[0]["path"], modules, whole.get("truncate_dim"))


def read_configs(find: Finder) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of the whole model, and of its transformer. Without modules.json, neither counts."""
    listed = _read_json(find("", "modules.json"))
    if not listed:
        return {}, {}
    configs = (_read_json(find(listed[0]["path"], name)) for name in _TRANSFORMER_CONFIGS)
    return _read_json(find("", "config_sentence_transformers.json")) or {}, next(filter(None, configs), {})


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


# The modules that sentence-transformers runs after a transformer, so that its package is not needed.
#
# Each takes the arguments that its config.json holds, and has its weights under the names that were saved. It
# reads and writes a dict of features, such as `token_embeddings` and `sentence_embedding`.

Features: TypeAlias = dict[str, Any]

SENTENCE, TOKENS, PROMPT_LENGTH = "sentence_embedding", "token_embeddings", "prompt_length"


def _at(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens.gather(1, places[:, None].expand(-1, 1, tokens.shape[2]))[:, 0]


def _mean(tokens: Tensor, weights: Tensor, exponent: float = 1) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** exponent


# Each takes the tokens' embeddings and their weights, `[batch, tokens, 1]`. A token's weight is its number in
# the text, counted from 1, or 0 if it is left out. Where several modes are on, they are joined in this order.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, ranks: _at(tokens, ranks.sign().argmax(1)),
    "max": lambda tokens, ranks: tokens.masked_fill(ranks == 0, -torch.inf).amax(1),
    "mean": lambda tokens, ranks: _mean(tokens, ranks.sign()),
    "mean_sqrt_len_tokens": lambda tokens, ranks: _mean(tokens, ranks.sign(), 0.5),
    "weightedmean": _mean,
    "lasttoken": lambda tokens, ranks: _at(tokens * ranks.sign(), ranks.argmax(1)),
}
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""How most checkpoints spell `pooling_mode`."""


class Pooling(nn.Module):
    def __init__(
        self,
        embedding_dimension: int | None = None,
        word_embedding_dimension: int | None = None,
        pooling_mode: str | Sequence[str] = (),
        include_prompt: bool = True,
        **flags: bool,
    ) -> None:
        super().__init__()
        if not (embedding_dimension or word_embedding_dimension):
            raise ValueError("its config.json is missing, or gives no dimension")
        named = [pooling_mode] if isinstance(pooling_mode, str) else list(pooling_mode)
        if unknown := (set(named) - _POOLINGS.keys()) | (flags.keys() - _POOLING_FLAGS.values()):
            raise ValueError(f"{min(unknown)} is no pooling mode that xpuc knows")
        self.modes = named or [mode for mode, flag in _POOLING_FLAGS.items() if flags.get(flag)] or ["mean"]
        self.include_prompt = include_prompt

    def forward(self, features: Features) -> None:
        tokens, mask = features[TOKENS], features.get("attention_mask")
        mask = torch.ones(tokens.shape[:2]) if mask is None else mask.float()
        # The padding may be on the left.
        ranks = (torch.arange(1, tokens.shape[1] + 1) - mask.argmax(1, keepdim=True)) * mask
        if not self.include_prompt and features.get(PROMPT_LENGTH) is not None:
            ranks = ranks * (ranks > features[PROMPT_LENGTH][:, None])
        pooled = [_POOLINGS[mode](tokens.float(), ranks[..., None]) for mode in self.modes]
        features[SENTENCE] = torch.cat(pooled, -1).to(tokens.dtype)


class WeightedLayerPooling(nn.Module):
    def __init__(
        self,
        embedding_dimension: int | None = None,
        word_embedding_dimension: int | None = None,
        num_hidden_layers: int = 12,
        layer_start: int = 4,
    ) -> None:
        super().__init__()
        self.layer_start = layer_start
        self.layer_weights = nn.Parameter(torch.ones(num_hidden_layers + 1 - layer_start))

    def forward(self, features: Features) -> None:
        """It does nothing unless the transformer's configuration has `output_hidden_states`."""
        if layers := features.get("hidden_states"):
            weighted = torch.stack(layers[self.layer_start :]) * self.layer_weights[:, None, None, None]
            features[TOKENS] = weighted.sum(0) / self.layer_weights.sum()


class Dense(nn.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation_function: str = "torch.nn.Tanh",
        use_residual: bool = False,
        module_input_name: str = SENTENCE,
        module_output_name: str | None = None,
    ) -> None:
        super().__init__()
        activation = getattr(nn, activation_function.rpartition(".")[2], None)
        if not (activation_function.startswith("torch.nn.") and isinstance(activation, type)):
            raise ValueError(f"its activation {activation_function} is not a class of torch.nn")
        self.linear, self.activation_function = nn.Linear(in_features, out_features, bias), activation()
        self.residual: nn.Module | None = None
        if use_residual:
            is_square = in_features == out_features
            self.residual = nn.Identity() if is_square else nn.Linear(in_features, out_features, bias=False)
        self.source, self.result = module_input_name, module_output_name or module_input_name

    def forward(self, features: Features) -> None:
        x = features[self.source]
        y = self.activation_function(self.linear(x))
        features[self.result] = y if self.residual is None else y + self.residual(x)


class Normalize(nn.Module):
    def __init__(self, module_input_name: str = SENTENCE, module_output_name: str | None = None) -> None:
        super().__init__()
        self.source, self.result = module_input_name, module_output_name or module_input_name

    def forward(self, features: Features) -> None:
        features[self.result] = nn.functional.normalize(features[self.source], dim=-1)


class LayerNorm(nn.Module):
    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dimension)

    def forward(self, features: Features) -> None:
        features[SENTENCE] = self.norm(features[SENTENCE])


class Dropout(nn.Module):
    def __init__(self, dropout: float = 0.2) -> None:
        super().__init__()

    def forward(self, features: Features) -> None:
        """It is off in inference."""


MODULES = {
    kind.__name__: kind for kind in (Pooling, WeightedLayerPooling, Dense, Normalize, LayerNorm, Dropout)
}
