"""A source's tokens by SentencePiece, for a model such as Marian, whose tokenizer has no tokenizer.json."""

import re
from collections.abc import Mapping

from xpuc.format.pipelines import Pieces
from xpuc.support.errors import XpucError, explaining
from xpuc.support.extras import importing_generation

PIECES_MODEL = "source.spm"
"""The archive member that holds SentencePiece's model."""

_LANGUAGE_TAG = re.compile(r"(>>.*?<<)?(.*)", re.DOTALL)


class PieceEncoder:
    def __init__(self, pieces: Pieces, members: Mapping[str, bytes]) -> None:
        with importing_generation():
            import sentencepiece
        self._pieces = pieces
        with explaining(
            lambda error: XpucError(f"cannot read {PIECES_MODEL}: {error}", "compile the model again")
        ):
            self._model = sentencepiece.SentencePieceProcessor(model_proto=members[PIECES_MODEL])
        longest_first = sorted(filter(None, pieces.added_tokens), key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def __call__(self, text: str, add_special_tokens: bool) -> list[int]:
        pieces, names = self._pieces, list[str]()
        for number, part in enumerate(self._added.split(text)):
            names += [part] if number % 2 else self._split(part)
        tokens = [pieces.vocabulary.get(name, pieces.unknown_token) for name in names]
        return [*pieces.prefix, *tokens, *pieces.suffix] if add_special_tokens else tokens

    def _split(self, text: str) -> list[str]:
        found = _LANGUAGE_TAG.match(text) if self._pieces.has_language_tags else None
        tag, rest = found.groups() if found else (None, text)
        return [*filter(None, [tag]), *self._model.encode(rest, out_type=str)]
