"""Between text and tokens."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from xpuc.support.errors import XpucError
from xpuc.support.extras import importing_generation

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def read_tokenizer(saved: bytes, split_special_tokens: bool) -> Any:
    """The library's own object, which pads and truncates as it was saved."""
    with importing_generation():
        import tokenizers
    with reporting(f"tokenizers {tokenizers.__version__} cannot read the artifact's tokenizer"):
        tokenizer = tokenizers.Tokenizer.from_buffer(saved)
    tokenizer.encode_special_tokens = split_special_tokens
    return tokenizer


def check_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise XpucError(f"{what} is a {type(text).__name__}", "give a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        problem = f"{what} is not valid Unicode at character {error.start}"
        raise XpucError(problem, "convert it to UTF-8") from None
    return text


class Tokenizer:
    def __init__(
        self,
        saved: bytes,
        split_special_tokens: bool = False,
        end_tokens: Sequence[int] = (),
        encoder: Callable[[str, bool], list[int]] | None = None,
        cleans_up: bool = False,
    ) -> None:
        """With an `encoder`, the saved tokenizer only decodes."""
        self._end_tokens, self._encoder, self._cleans_up = end_tokens, encoder, cleans_up
        self._tokenizer = read_tokenizer(saved, split_special_tokens)
        # A tokenizer remembers both from its last use, and would cut a long prompt without a word.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        check_text(text, "the prompt")
        with reporting("the artifact's tokenizer fails on the prompt"):
            if self._encoder:
                return self._encoder(text, add_special_tokens)
            # Unlike `encode`, this lets other threads run.
            return list(
                self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
            )

    @cached_property
    def guidance(self) -> Any:
        """The same tokenizer as llguidance takes it, which knows each token's bytes."""
        with importing_generation():
            import llguidance
        ends = [token for token in self._end_tokens if 0 <= token < self._tokenizer.get_vocab_size()]
        with reporting("llguidance cannot read the artifact's tokenizer"):
            saved = json.loads(self._tokenizer.to_str())
            if (decoder := saved["decoder"] or {}).get("type") == "Metaspace":
                # llguidance knows that only in this longer form.
                spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
                saved["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
            return llguidance.LLTokenizer(json.dumps(saved), eos_token=ends or None)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """Without the added tokens."""
        return dict(self._tokenizer.get_vocab(with_added_tokens=False))

    def bytes_of(self, token: int) -> bytes:
        """A model may have more logits than its tokenizer has tokens."""
        return bytes(self.guidance.decode_bytes([token])) if token < self.guidance.vocab_size else b""

    def split_at_added_tokens(self, text: str) -> list[str | int]:
        """Runs of text, and between them the ids of those tokens."""
        ids = {each.content: token for token, each in self._tokenizer.get_added_tokens_decoder().items()}
        present = sorted((each for each in ids if each.strip() and each in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return [ids[each] if each in present else each for each in parts if each]

    def marks_for(self, texts: Iterable[str]) -> "Marks":
        """For the special tokens that are spelled out in them."""
        added = self._tokenizer.get_added_tokens_decoder() if (joined := "\0".join(texts)) else {}
        return Marks(
            {each.content: token for token, each in added.items() if each.special and each.content in joined}
        )

    def stream(
        self, prompt: Sequence[int], tokens: Iterable[int], marks: "Marks | None" = None
    ) -> Iterator[str]:
        """The text that `tokens` add to `prompt`, in pieces of whole characters, without special tokens."""
        pieces = self._pieces(prompt, tokens, marks.by_token if marks else {})
        return _cleaned_up(pieces) if self._cleans_up else pieces

    def _pieces(self, prompt: Sequence[int], tokens: Iterable[int], marks: dict[int, str]) -> Iterator[str]:
        """The token before decides on a token's leading space. So each piece is decoded behind the last."""
        shown, pending = list(prompt), []
        for token in tokens:
            if token in marks:
                yield marks[token]
            pending.append(token)
            piece = self._added_text(shown, pending)
            if piece and not piece.endswith(_INCOMPLETE):
                yield piece
                shown, pending = pending, []
        if piece := self._added_text(shown, pending):
            yield piece

    def completes(self, tokens: Sequence[int], strings: Sequence[str]) -> bool:
        """Whether one of `strings` ends within the text of the last token. It may begin in any before."""
        if not strings:
            return False
        with reporting("the artifact's tokenizer fails on the model's tokens"):
            before, after = (
                self._tokenizer.decode(each, skip_special_tokens=False) for each in (tokens[:-1], tokens)
            )
        start = len(before.rstrip(_INCOMPLETE))
        return any(each in after[max(start - len(each) + 1, 0) :] for each in strings if each)

    def _added_text(self, shown: list[int], pending: list[int]) -> str:
        with reporting("the artifact's tokenizer fails on the model's tokens"):
            before, after = self._tokenizer.decode(shown), self._tokenizer.decode(shown + pending)
            # With byte fallback, a stray byte makes replacement characters of the valid ones before it too.
            return str(after[len(before) :] if after.startswith(before) else self._tokenizer.decode(pending))


class Marks:
    """Characters that stand for special tokens in a stream of text: surrogates, which no text holds."""

    PATTERN = "[\ud800-\udfff]"

    def __init__(self, tokens: dict[str, int]) -> None:
        longest_first = sorted(tokens, key=len, reverse=True)
        self._by_name = dict(zip(longest_first, map(chr, range(0xD800, 0xE000)), strict=False))
        self.by_token = {tokens[name]: mark for name, mark in self._by_name.items()}

    def put_into(self, text: str) -> str:
        for name, mark in self._by_name.items():
            text = text.replace(name, mark)
        return text

    def removed_from(self, pieces: Iterable[str]) -> Iterator[str]:
        return filter(None, (re.sub(self.PATTERN, "", piece) for piece in pieces))


def _cleaned_up(pieces: Iterable[str]) -> Iterator[str]:
    """Without the spaces that transformers removes. Text that may be the start of such a run is held back."""

    def clean(text: str) -> str:
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
        return text

    held = ""
    for piece in pieces:
        held += piece
        if " " not in held[1 - max(map(len, _SPACED)) :]:
            yield clean(held)
            held = ""
    if held:
        yield clean(held)


@contextmanager
def reporting(problem: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # The library raises no narrower type than Exception, and a panic in its Rust is not even that.
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise XpucError(
                f"{problem}: {error}", "upgrade tokenizers, or compile the model again"
            ) from error
        raise
