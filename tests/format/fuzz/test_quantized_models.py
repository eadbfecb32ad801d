"""A spoiled GGUF file or quantized checkpoint is refused with an `XpucError`, or else it loads."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from tests.format.fuzz.mutations import fuzzed, spoiled_bytes, spoiled_json
from tests.helpers import gguf_files
from tests.helpers.checkpoints import CASES
from xpuc import XpucError
from xpuc.compiler.loading.gguf import load_gguf
from xpuc.compiler.loading.gguf.reader import open_gguf
from xpuc.compiler.loading.hugging_face.quantized import check_method, read_layers
from xpuc.format.safetensors import open_tensors

_ODD_VALUES = [
    0,
    1,
    2,
    3,
    33,
    2**16,
    2**31 - 1,
    2**32 - 1,
    0.5,
    -1.0,
    1e38,
    torch.nan,
    True,
    "",
    "yarn",
    [1],
    ["a"],
]


@pytest.fixture(scope="module")
def small():
    """Some families' keys and tensors."""
    families = ("llama", "qwen2", "qwen3moe", "gemma2", "phi2")
    return [gguf_files.contents(each, (Kind.Q4_1, Kind.F16), 256)[:2] for each in families]


@fuzzed
@given(data=st.data())
def test_a_spoiled_gguf_header(small, tmp_path, data):
    path = gguf_files.write(tmp_path / "model.gguf", *small[0])
    content = path.read_bytes()
    end = min(each.rows.span.start for each in open_gguf(path).tensors.values())
    path.write_bytes(data.draw(spoiled_bytes(content[:end])) + content[end:])
    with suppress(XpucError):
        stored = open_gguf(path).tensors.values()
        assert sum(each.rows.nbytes for each in stored) <= path.stat().st_size
        assert load_gguf(path).tokenizer


@fuzzed
@given(data=st.data())
def test_spoiled_gguf_keys(small, tmp_path, data):
    """What loads also runs."""
    metadata, tensors = data.draw(st.sampled_from(small))
    key, value = (
        data.draw(st.sampled_from(list(metadata)[1:])),
        data.draw(st.sampled_from([None, *_ODD_VALUES])),
    )
    spoiled = {name: each for name, each in (metadata | {key: value}).items() if each is not None}
    with suppress(XpucError), torch.no_grad():
        loaded = load_gguf(gguf_files.write(tmp_path / "model.gguf", spoiled, tensors))
        tokens = torch.tensor([[0, *loaded.tokenizer("the cat").input_ids]])
        assert loaded.model(tokens).logits.shape == (*tokens.shape, 272)


@fuzzed
@given(data=st.data())
def test_a_spoiled_quantized_layer(tmp_path, data):
    quantize, settings = data.draw(st.sampled_from([each for each in CASES.values() if each[1]]))
    tensors = {f"layer.{key}": each for key, each in quantize((32, 192), **settings)[1].items()}
    if data.draw(st.booleans()):
        settings = json.loads(data.draw(spoiled_json(json.dumps(settings))))
    else:
        name = data.draw(st.sampled_from(list(tensors)))
        old = tensors.pop(name)
        others = [
            old.flatten(),
            old[None],
            old.double(),
            old.float().byte(),
            old.float().bool(),
            old.float().long() - 99,
        ]
        others += [
            old.flatten()[0],
            old.flatten()[:0],
            *([old[1:], old[..., 1:], old.t()] if old.ndim else []),
        ]
        tensors |= data.draw(st.sampled_from([{}, *({name: each} for each in others)]))
    path = Path(tmp_path, "model.safetensors")
    path.unlink(missing_ok=True)
    save_file({name: each.contiguous() for name, each in tensors.items()}, path)
    with suppress(XpucError):
        check_method(settings, path)
        weights, _ = read_layers(open_tensors(path).tensors, settings, path)
        assert all(
            each().shape == each.shape for each in weights.values() if isinstance(each, torch.nn.Module)
        )
