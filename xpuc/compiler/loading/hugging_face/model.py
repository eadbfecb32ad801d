"""A folder from `save_pretrained`, or `hf:NAME` on the Hugging Face hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file

from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.compiler.loading.errors import needs_trust
from xpuc.compiler.loading.examples import source_for
from xpuc.compiler.loading.hugging_face.inputs import default_inputs
from xpuc.compiler.loading.hugging_face.sentence_embedding import read_sentence_embedding
from xpuc.compiler.loading.kinds import recognize
from xpuc.compiler.loading.loaded import Loaded
from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
_PRETRAINING_ONLY = ("masked_spec_embed", "mask_token")
"""Weights that checkpoints leave out, because inference does not read them."""


def load_pretrained(place: Path | str, trust: bool, float32: bool) -> Loaded:
    """`place` is a folder, or a name on the hub with an optional `@revision`."""
    name, _, revision = (str(place), "", "") if isinstance(place, Path) else place.partition("@")
    shown = place if isinstance(place, Path) else f"hf:{place}"
    options: dict[str, Any] = {"revision": revision or None, "trust_remote_code": trust}
    find = partial(_find, name, options["revision"])
    with _silent():
        try:
            embedding = read_sentence_embedding(find, shown)
            folder = options["subfolder"] = embedding.transformer_folder if embedding else ""
            model = _load_model(name, shown, options, torch.float32 if float32 else "auto", embedding is None)
            if embedding:
                embedding.add_to(model, shown)
            has_tokenizer = any(find(folder, file) for file in _TOKENIZER_FILES)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options) if has_tokenizer else None
            processor = find(folder, "preprocessor_config.json")
            settings = json.loads(Path(processor).read_bytes()) if processor else {}
        except XpucError:
            raise
        except Exception as error:
            raise _explain(error, place, shown) from error
    inputs = default_inputs(model, tokenizer, settings)
    return Loaded(model, source_for(model, inputs) if inputs else None, tokenizer)


def _load_model(name: str, shown: object, options: dict[str, Any], dtype: Any, has_head: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, **options)
    if getattr(config, "quantization_config", None):
        raise XpucError(f"{shown} is quantized already", "compile the original model, with --quantize")
    # A configuration may name kernels on the hub, which transformers would fetch and run.
    config._attn_implementation = config._experts_implementation = None
    model, report = (_model_class if has_head else _encoder_class)(config).from_pretrained(
        name, config=config, dtype=dtype, output_loading_info=True, **options
    )
    missing = sorted(key for key in report["missing_keys"] if not key.endswith(_PRETRAINING_ONLY))
    if missing and not has_head and all(key.startswith("pooler.") for key in missing):
        # A checkpoint that was saved from a masked language model has none, and an embedding needs none.
        model.pooler = None
    elif missing:
        raise XpucError(
            f"{shown} lacks weights of {type(model).__name__}: {list_some(missing)}",
            "set `architectures` in config.json to the class that the weights are for",
        )
    for module in model.modules():
        # Or `forward` would return a cache, which is no tensor.
        if getattr(getattr(module, "config", None), "use_cache", False):
            module.config.use_cache = False
    return model.eval()


def _model_class(config: Any) -> Any:
    """The class that the checkpoint was saved from, and so the one with its head."""
    names = config.architectures or []
    remote = getattr(config, "auto_map", {})
    for name in names:
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
        for auto, target in remote.items():
            if auto.startswith("AutoModel") and str(target).endswith(f".{name}"):
                return getattr(transformers, auto)
    # Some classes have been renamed since, and the end of the old name still tells the task.
    for name in names:
        if found := getattr(transformers, f"AutoModelFor{name.rpartition('For')[2]}", None):
            return found
    return transformers.AutoModel


def _encoder_class(config: Any) -> Any:
    """The one that gives an embedding for each token, whichever class the checkpoint was saved from."""
    is_listed = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    has_code = "AutoModel" in getattr(config, "auto_map", {})
    return transformers.AutoModelForTextEncoding if is_listed and not has_code else transformers.AutoModel


def _find(name: str, revision: str | None, folder: str, file: str) -> str | None:
    return cached_file(
        name,
        file,
        revision=revision,
        subfolder=folder,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def _explain(error: Exception, place: Path | str, shown: object) -> XpucError:
    if "trust_remote_code" in str(error):
        return needs_trust(shown, "comes with Python code of its own")
    if isinstance(place, Path):
        for file in sorted([*place.glob("*.safetensors"), *place.glob("pytorch_model*.bin")]):
            try:
                recognize(file)
            except XpucError as broken:
                return broken
    if isinstance(error, ImportError):
        hint = "install what it needs"
    elif isinstance(error, OSError) and not isinstance(place, Path):
        hint = "check the name and the network; a private or gated model needs `hf auth login`"
    else:
        hint = f"check that transformers {transformers.__version__} loads it"
    return XpucError(f"cannot load {shown}: {summary_of(error)}", hint)


@contextmanager
def _silent() -> Iterator[None]:
    logging: Any = transformers.logging
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
