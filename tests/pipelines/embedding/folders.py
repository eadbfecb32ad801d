"""Tiny seeded encoders, saved as sentence-transformers and transformers save them."""

import json
import string
from pathlib import Path

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

WIDTH = 16
SMALL = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "initializer_range": 0.3,
}
_CHARACTERS = string.ascii_letters + string.digits + ".,:?é"
_VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_CHARACTERS, *(f"##{c}" for c in _CHARACTERS)]


def tokenizer(**options):
    """A token for each character, which keeps the case."""
    vocabulary = {token: number for number, token in enumerate(_VOCABULARY)}
    return transformers.BertTokenizer(vocabulary, do_lower_case=False, **options)


def save_plain(folder, kind=transformers.BertModel, tokenizer_options=None, **config):
    torch.manual_seed(0)
    config = (
        SMALL | {"vocab_size": len(_VOCABULARY), "max_position_embeddings": 40, "pad_token_id": 0} | config
    )
    kind(kind.config_class(**config)).save_pretrained(folder)
    tokenizer(**tokenizer_options or {}).save_pretrained(folder)
    return str(folder)


def save_embedder(folder, pooling="mean", include_prompt=True, model=None, **settings):
    """`model` is for `save_plain`, and `settings` are SentenceTransformer's."""
    plain = save_plain(Path(f"{folder}-plain"), **model or {})
    modules = [Transformer(plain), Pooling(WIDTH, pooling, include_prompt=include_prompt), Normalize()]
    SentenceTransformer(modules=modules, **settings).save(str(folder), create_model_card=False)
    return str(folder)


def edit(folder, name, **changes):
    path = Path(folder, name)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
