"""The inputs of a text, image or audio model of transformers, as its tokenizer or processor makes them."""

import inspect
from collections.abc import Mapping
from typing import Any

from xpuc.compiler.frontend.sizes.ranges import Range
from xpuc.compiler.loading.hugging_face.sentence_modules import PROMPT_LENGTH
from xpuc.compiler.loading.shape_syntax import Input

_BATCH = Range("batch", required=False)
_IMAGE_SIZE = 224
_SHORTEST_SOUND = 1600
"""A tenth of a second at 16 kHz, which is more than a speech model's convolutions span."""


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
