"""A tokenizer that is written in Python over SentencePiece, as members that need no transformers."""

from typing import Any

from tokenizers import Tokenizer, decoders, models

from xpuc.format.pipelines import TOKENIZER, Pieces
from xpuc.pipelines.language.pieces import PIECES_MODEL, PieceEncoder
from xpuc.support.errors import XpucError

_TRIAL_TEXTS = ("Hello, World!", ">>fr<< It's  \N{LATIN SMALL LIGATURE FI}ne:\n3½ Äpfel, 猫 ", " the end")
_ANY_TOKEN = -1


def sentencepiece_of(tokenizer: Any) -> Any:
    """The model that it splits a source with, unless the tokenizers library runs it."""
    if hasattr(tokenizer, "backend_tokenizer"):
        return None
    return getattr(tokenizer, "spm_source", getattr(tokenizer, "sp_model", None))


def save_pieces(tokenizer: Any) -> dict[str, bytes]:
    """Its class may do anything, so the result is tried against it."""
    added = list(dict.fromkeys([*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens]))
    vocabulary = tokenizer.get_vocab() | dict(zip(added, tokenizer.convert_tokens_to_ids(added), strict=True))
    vocabulary |= getattr(tokenizer, "lang_token_to_id", {})
    frame = tokenizer.build_inputs_with_special_tokens([_ANY_TOKEN])
    pieces = Pieces(
        vocabulary,
        tokenizer.unk_token_id,
        added_tokens=() if tokenizer.split_special_tokens else tuple(added),
        prefix=tuple(frame[: frame.index(_ANY_TOKEN)]),
        suffix=tuple(frame[frame.index(_ANY_TOKEN) + 1 :]),
        has_language_tags=hasattr(tokenizer, "remove_language_code"),
    )
    members = {PIECES_MODEL: sentencepiece_of(tokenizer).serialized_model_proto(), **pieces.as_members()}
    encode, decoder = PieceEncoder(pieces, members), _decoder(tokenizer, vocabulary)
    for text in (*_TRIAL_TEXTS, f"a {tokenizer.eos_token} b"):
        tokens = tokenizer(text_target=text).input_ids
        is_decoded = (
            decoder.decode(tokens).split()
            == tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).split()
        )
        if encode(text, True) != tokenizer(text).input_ids or not is_decoded:
            raise XpucError(
                f"its {type(tokenizer).__name__} does more than SentencePiece does, as with {text!r}",
                "use a tokenizer with a tokenizer.json",
            )
    return members | {TOKENIZER: decoder.to_str().encode()}


def _decoder(tokenizer: Any, source_vocabulary: dict[str, int]) -> Any:
    """A tokenizer that serves only to turn the target's tokens into text."""
    vocabulary = getattr(tokenizer, "target_encoder", source_vocabulary)
    decoder: Any = Tokenizer(models.WordLevel(vocabulary, tokenizer.unk_token))
    decoder.add_special_tokens([text for text in tokenizer.all_special_tokens if text in vocabulary])
    decoder.decoder = decoders.Metaspace()
    return decoder
