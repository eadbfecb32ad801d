"""A GGUF file as a causal model of transformers, whose quantized tensors stay codes."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from gguf.constants import MODEL_ARCH_NAMES
from gguf.tensor_mapping import get_tensor_name_map
from torch import Tensor, nn

from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.compiler.frontend.coded_weights import HalfWeight
from xpuc.compiler.loading.examples import Loaded
from xpuc.compiler.loading.gguf.blocks import CODED, FLOATS, coded_weight
from xpuc.compiler.loading.gguf.config import ROPE_FACTORS, ROPE_TENSORS, Positive, read_config, rope_factors
from xpuc.compiler.loading.gguf.reader import GgufFile, StoredTensor, damaged, open_gguf
from xpuc.compiler.loading.gguf.tokenizer import Vocabulary
from xpuc.compiler.loading.hugging_face.assembly import assemble
from xpuc.compiler.loading.hugging_face.model import default_source, silent
from xpuc.format.dtypes import Array
from xpuc.support.errors import XpucError, explaining
from xpuc.support.wording import count, list_some

_INTERLEAVED = ("llama", "mistral3")
"""They rotate neighbouring elements of a head, where transformers pairs its two halves."""
_QKV = ("attn_q", "attn_k", "attn_v")
_EXPERTS = {"gate_up_proj": "ffn_gate_up_exps", "down_proj": "ffn_down_exps"}


def load_gguf(path: Path) -> Loaded:
    file = open_gguf(path)
    with silent(), explaining(partial(_explain, path)):
        config = read_config(file)
        _check_types(file)
        with torch.device("meta"):
            model_class = type(skeleton := transformers.AutoModelForCausalLM.from_config(config))
        tensors, vocabulary = _Tensors(file, skeleton), Vocabulary(file)
        if len(vocabulary.tokens) > config.vocab_size:
            raise damaged(path, f"it has {len(vocabulary.tokens)} tokens, and {config.vocab_size} embeddings")
        tokenizer = vocabulary.tokenizer()
        model, _ = assemble(model_class, config, tensors.read(), torch.float32, path)
        if ROPE_FACTORS in file.tensors:
            rotary, factors = model.base_model.rotary_emb, torch.from_numpy(rope_factors(file, ROPE_FACTORS))
            rotary.inv_freq /= factors
            rotary.original_inv_freq /= factors
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=vocabulary.ends,
        repetition_penalty=file.get("general.sampling.penalty_repeat", Positive, None),
    )
    return Loaded(model, default_source(model, tokenizer, {}), tokenizer)


def _explain(path: Path, error: Exception) -> XpucError:
    return XpucError(f"cannot load {path}: {summary_of(error)}", "check that llama.cpp loads it")


def _check_types(file: GgufFile) -> None:
    others = Counter(each.kind.name for each in file.tensors.values() if each.kind not in CODED | FLOATS)
    if others:
        listed = list_some(f"{count(number, 'tensor')} in {name}" for name, number in others.items())
        raise XpucError(
            f"{file.path} has {listed}, which xpuc cannot keep",
            f"take the model in one of {', '.join(each.name for each in FLOATS | CODED)}",
        )


class _Tensors:
    """A file's tensors under the model's names. All their shapes are checked before any is read."""

    def __init__(self, file: GgufFile, skeleton: Any) -> None:
        self._file, self._config = file, skeleton.config
        self._architecture = file.get("general.architecture", str)
        (number,) = (each for each, name in MODEL_ARCH_NAMES.items() if name == self._architecture)
        self._map = get_tensor_name_map(number, self._config.num_hidden_layers)
        self._shapes = {name: tuple(each.shape) for name, each in skeleton.named_parameters()}
        self._sources = {name: self._sources_of(name) for name in self._shapes}
        self._check_names()
        for name, sources in self._sources.items():
            self._check_shapes(name, sources)

    def read(self) -> dict[str, Tensor | nn.Module]:
        return {name: self._read(name) for name in self._shapes}

    def _own_name(self, name: str) -> str:
        """That of a parameter in a file which stores it by itself."""
        stem, _, last = name.rpartition(".")
        if last in _EXPERTS:
            return f"blk.{name.split('.')[2]}.{_EXPERTS[last]}.weight"
        return f"{self._map.get_name(stem) or stem}.{last}"

    def _sources_of(self, name: str) -> list[str]:
        """The tensor that has its rows, or the two that have half of them each."""
        own = self._own_name(name)
        if own in self._file.tensors:
            return [own]
        if "gate_up_exps" in own:
            return [own.replace("gate_up", half) for half in ("gate", "up")]
        fused = (own.replace(f".{each}.", ".attn_qkv.") for each in _QKV)
        return [next(filter(self._file.tensors.__contains__, fused), own)]

    def _check_names(self) -> None:
        wanted = dict.fromkeys(each for sources in self._sources.values() for each in sources)
        missing = [name for name in wanted if name not in self._file.tensors]
        unused = [name for name in self._file.tensors if name not in wanted and name not in ROPE_TENSORS]
        for problem, names in ("lacks", missing), ("has no place in transformers' model for", unused):
            if names:
                raise XpucError(
                    f"{self._file.path} {problem} {count(len(names), 'tensor')}: {list_some(names)}",
                    "convert the model again with llama.cpp, or compile its Hugging Face checkpoint",
                )

    def _check_shapes(self, name: str, sources: list[str]) -> None:
        shape = list(self._shapes[name])
        if self._is_fused(name):
            shape[0] = sum(self._qkv_rows.values())
        if len(sources) > 1:
            shape[1] //= len(sources)
        tensors: Mapping[str, StoredTensor] = {each: self._file.tensors[each] for each in sources}
        for source, tensor in tensors.items():
            # A file leaves out leading axes of 1.
            if [*[1] * (len(shape) - len(tensor.shape)), *tensor.shape] != shape:
                raise damaged(self._file.path, f"{source} is {list(tensor.shape)} instead of {shape}")
        if len({each.kind for each in tensors.values()}) > 1:
            raise XpucError(
                f"{' and '.join(sources)} have different types, and are one tensor in transformers",
                "take the model in another quantization",
            )

    def _is_fused(self, name: str) -> bool:
        return "attn_qkv" in self._sources[name][0] and "attn_qkv" not in self._own_name(name)

    @property
    def _qkv_rows(self) -> dict[str, int]:
        config = self._config
        heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        return {role: each * config.head_dim for role, each in zip(_QKV, heads, strict=True)}

    def _read(self, name: str) -> Tensor | nn.Module:
        tensors, shape = [self._file.tensors[each] for each in self._sources[name]], self._shapes[name]
        kind, role = tensors[0].kind, self._own_name(name).split(".")[-2]
        first, *others = (np.asarray(each.rows) for each in tensors)
        rows = np.concatenate([first, *others], 1) if others else first
        if len(shape) == 1 and kind in FLOATS:
            rows = rows.reshape(-1, FLOATS[kind].itemsize)
        if self._is_fused(name):
            rows = np.split(rows, np.cumsum(list(self._qkv_rows.values())))[_QKV.index(role)]
        if role in _QKV[:2] and self._architecture in _INTERLEAVED:
            rows = _in_halves(rows, self._config.head_dim)
        rows = rows.reshape(*shape[:-1], -1)
        try:
            weight = coded_weight(rows, kind) if kind in CODED else torch.from_numpy(rows).view(FLOATS[kind])
        except ValueError as error:
            raise damaged(self._file.path, f"in {self._sources[name][0]}, {error}") from None
        if len(shape) > 1:
            return HalfWeight(weight) if isinstance(weight, Tensor) and weight.itemsize == 2 else weight
        vector: Tensor = (weight if isinstance(weight, Tensor) else weight()).float()
        # Gemma's norms multiply by one plus their weight, and a file has the sum.
        return vector - 1 if self._architecture.startswith("gemma") and role.endswith("norm") else vector


def _in_halves(rows: Array, head: int) -> Array:
    return rows.reshape(-1, head // 2, 2, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)
