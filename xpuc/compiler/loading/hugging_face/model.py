"""A folder from `save_pretrained`, or `hf:NAME` on the Hugging Face hub."""

import inspect
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file

from xpuc.compiler.frontend import Source
from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.compiler.frontend.capture.weights import dtype_name
from xpuc.compiler.frontend.sizes.ranges import Range
from xpuc.compiler.language import is_causal_language_model
from xpuc.compiler.loading.errors import needs_trust
from xpuc.compiler.loading.examples import Loaded, source_for
from xpuc.compiler.loading.hugging_face.quantized import check_method, load_quantized, stray_scales
from xpuc.compiler.loading.hugging_face.sentence_embedding import PROMPT_LENGTH, read_sentence_embedding
from xpuc.compiler.loading.kinds import recognize
from xpuc.compiler.loading.shape_syntax import Input
from xpuc.format.repository import read_json
from xpuc.format.weights import open_checkpoint
from xpuc.support.errors import XpucError, explaining
from xpuc.support.wording import list_some

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
_PRETRAINING_ONLY = ("masked_spec_embed", "mask_token")
"""Weights that checkpoints leave out, because inference does not read them."""


def load_pretrained(place: Path | str, trust: bool, float32: bool, kept: Collection[str]) -> Loaded:
    """`place` is a folder, or a name on the hub with an optional `@revision`."""
    name, _, revision = (str(place), "", "") if isinstance(place, Path) else place.partition("@")
    shown = place if isinstance(place, Path) else f"hf:{place}"
    options: dict[str, Any] = {"revision": revision or None, "trust_remote_code": trust}
    find = partial(_find, name, options["revision"])
    with silent(), explaining(lambda error: _explain(error, place, shown)):
        embedding = read_sentence_embedding(find, shown)
        folder = options["subfolder"] = embedding.transformer_folder if embedding else ""
        load = partial(_load_model, name, shown, options, has_head=embedding is None)
        model: Any = load("auto") if kept or not float32 else None
        if float32 and not (is_causal_language_model(model) and dtype_name(model.dtype) in kept):
            model = load(torch.float32)
        if embedding:
            embedding.add_to(model, shown)
        has_tokenizer = any(find(folder, file) for file in _TOKENIZER_FILES)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options) if has_tokenizer else None
        processor = find(folder, "preprocessor_config.json")
        settings = json.loads(Path(processor).read_bytes()) if processor else {}
    return Loaded(model, default_source(model, tokenizer, settings), tokenizer, find)


def _load_model(name: str, shown: object, options: dict[str, Any], dtype: Any, has_head: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, **options)
    parts = config, getattr(config, "text_config", None) or config
    stated = [vars(each).pop("quantization_config", None) for each in parts]
    if quantization := stated[0] or stated[1]:
        check_method(quantization, shown)
    # A configuration may name kernels on the hub, which transformers would fetch and run.
    config._attn_implementation = config._experts_implementation = None
    model_class = (_model_class if has_head else _encoder_class)(config)
    if not quantization:
        model, report = model_class.from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, **options
        )
        # Some tools save scales beside float8 weights, and do not say so in the configuration.
        quantization = stray_scales(model, report["unexpected_keys"]) and {"quant_method": "fp8"}
    if quantization:
        find = partial(_find, name, options["revision"], options["subfolder"])
        model, report = load_quantized(model_class, config, quantization, _tensors(find, shown), dtype, shown)
        if find("generation_config.json"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **options)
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


def _tensors(find: Callable[[str], str | None], shown: object) -> Mapping[str, Any]:
    """Those of a checkpoint, still in their files."""
    if not (path := find("model.safetensors") or find("model.safetensors.index.json")):
        raise XpucError(
            f"{shown} is quantized, and has neither model.safetensors nor an index of such files",
            "give its safetensors file that name",
        )
    if path.endswith(".json") and not isinstance(shown, Path):
        for shard in set(read_json(Path(path))["weight_map"].values()):
            find(shard)  # Fetches it from the hub.
    return open_checkpoint(path)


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
def silent() -> Iterator[None]:
    logging: Any = transformers.logging
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


# The inputs of a text, image or audio model of transformers, as its tokenizer or processor makes them.

_BATCH = Range("batch", required=False)
_IMAGE_SIZE = 224
_SHORTEST_SOUND = 1600
"""A tenth of a second at 16 kHz, which is more than a speech model's convolutions span."""


def default_source(model: Any, tokenizer: Any, processor: Mapping[str, Any]) -> Source | None:
    inputs = default_inputs(model, tokenizer, processor)
    return source_for(model, inputs) if inputs else None


def default_inputs(model: Any, tokenizer: Any, processor: Mapping[str, Any]) -> list[Input]:
    """Nothing, for a model of another kind. `processor` is its `preprocessor_config.json`."""
    config, main = model.config, model.main_input_name
    parameters = inspect.signature(model.forward).parameters
    if {"input_ids", "pixel_values"} <= parameters.keys() and not model.can_generate():
        # It compares each text with each image.
        images = _image(getattr(config, "vision_config", config), processor, Range("images", required=False))
        inputs = [*_text(config.get_text_config(), tokenizer), images]
    elif main == "input_ids":
        # A sentence embedding that leaves out the prompt's tokens is told how many they are.
        inputs = [*_text(config.get_text_config(), tokenizer), Input(PROMPT_LENGTH, (_BATCH,), "int64")]
    elif main == "pixel_values" and not hasattr(config, "num_frames"):
        inputs = [_image(getattr(config, "encoder", config), processor, _BATCH)]
    elif main in ("input_features", "input_values"):
        inputs = _sound(main, getattr(config, "encoder", config), processor)
    else:
        return []
    if inputs and getattr(config, "is_encoder_decoder", False):
        decoder = getattr(config, "decoder", config)
        limit = getattr(decoder, "max_target_positions", None) or _positions(decoder)
        tokens = Range("decoder_tokens", upper=limit, required=False)
        inputs.append(Input("decoder_input_ids", (_BATCH, tokens), "int64"))
    return [each for each in inputs if each.name in parameters]


def _positions(config: Any) -> int | None:
    limit = getattr(config, "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def _text(config: Any, tokenizer: Any) -> list[Input]:
    names = getattr(tokenizer, "model_input_names", ["input_ids", "attention_mask"])
    tokens = Range("tokens", upper=_positions(config), required=False)
    return [Input(name, (_BATCH, tokens), "int64") for name in names]


def _image(config: Any, processor: Mapping[str, Any], batch: Range) -> Input:
    cropped = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size: Any = cropped or processor.get("size") or getattr(config, "image_size", _IMAGE_SIZE)
    if isinstance(size, dict):
        edge = size.get("shortest_edge", _IMAGE_SIZE)
        size = size.get("height", edge), size.get("width", edge)
    height, width = (size, size) if isinstance(size, int) else size
    return Input("pixel_values", (batch, getattr(config, "num_channels", 3), height, width))


def _sound(name: str, config: Any, processor: Mapping[str, Any]) -> list[Input]:
    bins = getattr(config, "num_mel_bins", None)
    if bins and hasattr(config, "max_source_positions"):
        # The encoder's convolutions halve the frames.
        return [Input(name, (_BATCH, bins, 2 * config.max_source_positions))]
    if bins and hasattr(config, "max_length"):
        return [Input(name, (_BATCH, config.max_length, bins))]
    if name != "input_values":
        return []
    shape = (_BATCH, Range("samples", _SHORTEST_SOUND, required=False))
    masks = [Input("attention_mask", shape, "int32")] if processor.get("return_attention_mask") else []
    return [Input(name, shape), *masks]
