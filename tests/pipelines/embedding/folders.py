"""Tiny seeded encoders, saved as sentence-transformers and transformers save them."""

import json
import string
from pathlib import Path

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

from tests.helpers.shared_artifacts import compiled_once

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


def prompted(folder):
    prompts = {"query": "Query: ", "passage": "p "}
    return save_embedder(folder, include_prompt=False, prompts=prompts, default_prompt_name="passage")


def save_ranker(folder):
    return save_plain(folder, transformers.BertForSequenceClassification, num_labels=1)


def compiled_embedder(run_folder):
    def source(folder):
        edit(prompted(folder), "sentence_bert_config.json", max_seq_length=30, do_lower_case=True)
        return folder

    return compiled_once(run_folder, "embedder", source)


def compiled_ranker(run_folder):
    return compiled_once(run_folder, "ranker", save_ranker)
