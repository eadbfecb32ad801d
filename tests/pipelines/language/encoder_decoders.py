"""Tiny encoder-decoders with seeded weights, and a tokenizer of Marian's kind."""

import io
import json

import sentencepiece
import torch
import transformers

CONTEXT = 44
"""More than one step of the attention window, and no multiple of it."""

_SHARED = {
    "vocab_size": 60,
    "pad_token_id": 59,
    "eos_token_id": 0,
    "decoder_start_token_id": 59,
    "d_model": 16,
}
_T5 = {"d_kv": 8, "d_ff": 12, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 2}
_BART = {
    **{f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")},
    "encoder_layers": 1,
    "decoder_layers": 1,
    "max_position_embeddings": CONTEXT,
    "init_std": 0.4,
}
FAMILIES = {
    **dict.fromkeys(["t5", "mt5", "umt5"], _T5 | {"initializer_factor": 2.0}),
    **dict.fromkeys(
        ["bart", "mbart", "marian", "pegasus", "blenderbot", "blenderbot-small", "plbart"], _BART
    ),
    "m2m_100": _BART | {"pad_token_id": 1},
}

_SOURCES = ["the quick brown fox jumps over the lazy dog.", "hello, world! it's fine", "a tall tale"]
_TARGETS = ["le renard brun saute sur le chien.", "bonjour, le monde!", "une drôle d'histoire"]


def build(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SHARED | FAMILIES[family] | changes)
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


def train_pieces(path, texts):
    """Saves a SentencePiece model, and gives its pieces."""
    saved = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts * 9),
        model_writer=saved,
        vocab_size=40,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    path.write_bytes(saved.getvalue())
    model = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())
    return [model.id_to_piece(number) for number in range(3, len(model))]


def marian_tokenizer(folder):
    """As in a real one, the vocabulary has an order of its own, and lacks some of the source's pieces."""
    source, target = (
        train_pieces(folder / "source.spm", _SOURCES),
        train_pieces(folder / "target.spm", _TARGETS),
    )
    pieces = sorted({*source[:-2], *target}) + [f"▁x{number}" for number in range(60)]
    names = ["</s>", "<unk>", ">>fr<<", *pieces[:56], "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({name: token for token, name in enumerate(names)}))
    return transformers.MarianTokenizer(
        *(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    )


def reference(model, tokenizer, prompt, **options):
    """transformers' new tokens."""
    return model.generate(**tokenizer(prompt, return_tensors="pt"), **options)[0, 1:].tolist()
