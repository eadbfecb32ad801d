"""From a text encoder and its folder to an artifact that embeds texts, or scores pairs of them.

The main entry point is the model's own, as without this pipeline. So a folder whose way with texts cannot be
followed still compiles, and `load_embedder` gives the reason.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import tokenizers
import torch
from tokenizers import normalizers
from torch import Tensor, nn

from xpuc.compiler.frontend import Source
from xpuc.compiler.frontend.capture.weights import dtype_name
from xpuc.compiler.frontend.sizes.ranges import Range
from xpuc.compiler.loading.examples import Finder, Loaded, source_for
from xpuc.compiler.loading.hugging_face.sentence_embedding import (
    PROMPT_LENGTH,
    SENTENCE,
    TOKENS,
    Pooling,
    read_configs,
)
from xpuc.compiler.loading.shape_syntax import Input
from xpuc.compiler.options import CompileOptions
from xpuc.compiler.pipeline import compile_model
from xpuc.format.artifact import Artifact
from xpuc.format.manifest import MAIN
from xpuc.format.pipelines import TOKENIZER, Embedding
from xpuc.pipelines.embedding import ACTIVATIONS, POOL

_INPUTS = {"input_ids", "attention_mask", "token_type_ids", PROMPT_LENGTH}
_UNLIMITED = 2**31
"""transformers writes 1e30 for a tokenizer without a limit."""
_FOLLOWED_ARGUMENTS = {
    "tokenizer": {"model_max_length", "padding_side", "truncation_side", "trust_remote_code"},
    "model": {"attn_implementation", "dtype", "torch_dtype", "trust_remote_code"},
}


class _UnsupportedError(Exception):
    """Its text is the artifact's `refusal`."""


def is_embedder(loaded: Loaded) -> bool:
    """Whether it is a model from a folder or the hub that takes only what its tokenizer gives."""
    if loaded.tokenizer is None or loaded.find is None or loaded.default is None:
        return False
    inputs = set(loaded.default.kwargs or ())
    return "input_ids" in inputs and inputs <= _INPUTS


def compile_embedder(loaded: Loaded, options: CompileOptions, progress: Callable[[str], None]) -> Artifact:
    assert loaded.default is not None and loaded.find is not None
    sources = {MAIN: loaded.default}
    try:
        settings, members = _describe(loaded.model, loaded.tokenizer, loaded.find)
    except _UnsupportedError as error:
        settings, members = Embedding("logits", refusal=str(error)), {}
    if "attention_mask" not in (loaded.default.kwargs or ()):
        settings = replace(settings, pad_token=None)
    if settings.result == "last_hidden_state":
        sources[POOL] = _pooling_source(loaded.model)
    artifact = compile_model(sources, options, progress)
    return replace(artifact, modules={**artifact.modules, **members, **settings.as_members()})


class _MeanPooling(nn.Module):
    """What sentence-transformers puts behind an encoder that comes without modules."""

    def __init__(self) -> None:
        super().__init__()
        self.pooling = Pooling(embedding_dimension=1, pooling_mode="mean")

    def forward(self, tokens: Tensor, attention_mask: Tensor) -> Any:
        features = {TOKENS: tokens, "attention_mask": attention_mask}
        self.pooling(features)
        return features[SENTENCE]


def _pooling_source(model: Any) -> Source:
    # Symbols of one name share their bounds, and these must not widen the model's.
    rows = (Range("texts"), Range("length"))
    inputs = [Input(None, (*rows, Range("width")), dtype_name(model.dtype)), Input(None, rows, "int64")]
    return source_for(_MeanPooling().eval(), inputs)


def _describe(model: Any, tokenizer: Any, find: Finder) -> tuple[Embedding, dict[str, bytes]]:
    whole, transformer = read_configs(find)
    result = _result_of(model, whole)
    given = transformer.get("tokenizer_args") or transformer.get("processor_kwargs") or {}
    _require_followed(transformer, given, tokenizer)
    # sentence-transformers knows these two names for every embedding model.
    prompts = {} if result == "logits" else {"query": "", "document": ""}
    prompts |= {name: text or "" for name, text in (whole.get("prompts") or {}).items()}
    if (default := whole.get("default_prompt_name")) is not None and default not in prompts:
        raise _UnsupportedError(f"its default prompt {default!r} is not among its prompts")
    # A pooling finds the text by the mask, and padding on the right moves no position. So each text gets what
    # it would alone, on whichever side its tokenizer pads. A classifier that wants the left reads the end.
    reads_end = result == "logits" and given.get("padding_side", tokenizer.padding_side) == "left"
    # A decoder that classifies finds its last token by the padding that its configuration names.
    is_known = result != "logits" or getattr(model.config, "pad_token_id", None) == tokenizer.pad_token_id
    settings = Embedding(
        result,
        pad_token=tokenizer.pad_token_id if is_known and not reads_end else None,
        special_tokens=tuple(sorted(tokenizer.all_special_ids)),
        split_special_tokens=bool(getattr(tokenizer, "split_special_tokens", False)),
        prompts=prompts,
        default_prompt=prompts.get(default or "", ""),
        activation=_activation(model.config, whole) if result == "logits" else "Identity",
    )
    return settings, {TOKENIZER: _save_tokenizer(tokenizer, model.config, transformer, given)}


def _result_of(
    model: Any, whole: Mapping[str, Any]
) -> Literal["sentence_embedding", "last_hidden_state", "logits"]:
    kind = type(model).__name__
    if hasattr(model, "sentence_modules"):
        if whole.get("model_type", "SentenceTransformer") != "SentenceTransformer":
            raise _UnsupportedError(f"it is a {whole['model_type']} that pools, which xpuc cannot follow")
        return "sentence_embedding"
    if kind.endswith("ForSequenceClassification"):
        return "logits"
    if model.base_model is model:
        return "last_hidden_state"
    raise _UnsupportedError(
        f"a {kind} gives its head's results. To embed with its encoder, "
        "compile the folder that SentenceTransformer(NAME).save(FOLDER) writes"
    )


def _require_followed(transformer: Mapping[str, Any], tokenizing: Mapping[str, Any], tokenizer: Any) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _UnsupportedError(f"the tokenizers library cannot run its {type(tokenizer).__name__}")
    loading = transformer.get("model_args") or transformer.get("model_kwargs") or {}
    unfollowed = [
        *(name for name in ("processing_kwargs", "tokenizer_name_or_path") if transformer.get(name)),
        *sorted(tokenizing.keys() - _FOLLOWED_ARGUMENTS["tokenizer"]),
        *sorted(loading.keys() - _FOLLOWED_ARGUMENTS["model"]),
    ]
    if unfollowed:
        raise _UnsupportedError(f"its folder sets {unfollowed[0]}, which xpuc cannot follow")
    # Only for a folder that it did not save does sentence-transformers look for a template by itself.
    has_template = not transformer and getattr(tokenizer, "chat_template", None)
    if has_template or "message" in transformer.get("modality_config", ()):
        raise _UnsupportedError("its texts go through a chat template, which xpuc cannot follow")


def _activation(config: Any, whole: Mapping[str, Any]) -> Any:
    """Releases of sentence-transformers have kept it in three places."""
    path = (
        whole.get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or f"torch.nn.{'Sigmoid' if config.num_labels == 1 else 'Identity'}"
    )
    name = str(path.rpartition(".")[2])
    if not path.startswith(f"{torch.__name__}.") or name not in ACTIVATIONS:
        raise _UnsupportedError(f"its activation {path} is none of torch.nn's {', '.join(ACTIVATIONS)}")
    return name


def _save_tokenizer(
    tokenizer: Any, config: Any, transformer: Mapping[str, Any], given: Mapping[str, Any]
) -> bytes:
    saved = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    saved.no_padding()
    saved.no_truncation()
    positions = getattr(config, "max_position_embeddings", None) or -1
    own = min(tokenizer.model_max_length, positions if positions > 0 else _UNLIMITED)
    if (limit := given.get("model_max_length") or transformer.get("max_seq_length") or own) < _UNLIMITED:
        saved.enable_truncation(int(limit), direction=given.get("truncation_side", tokenizer.truncation_side))
    if transformer.get("do_lower_case"):
        first: Any = saved.normalizer
        is_sequence = isinstance(first, normalizers.Sequence)
        steps = list(first) if is_sequence else [] if first is None else [first]
        if not any(isinstance(step, normalizers.Lowercase) for step in steps):
            saved.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return str(saved.to_str()).encode()
