"""Holding the text to a JSON Schema or to a tool call, with llguidance. Grammars are written in Lark."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.pipelines.tokenizer import Tokenizer
from xpuc.support.errors import XpucError

_FORMAT = {"whitespace_pattern": r" |\n[ \t]{0,24}", "lenient": False}
"""A model needs room for its own layout. But one that may write any white space can go on until its limit."""


def json_rule(schema: object) -> str:
    if not isinstance(schema, Mapping):
        raise XpucError(
            f"a JSON Schema cannot be a {type(schema).__name__}", "give a dict, or {} for any JSON"
        )
    try:
        return "%json " + json.dumps({**schema, "x-guidance": _FORMAT}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise XpucError(
            f"the JSON Schema is not JSON: {error}", "use dicts, lists, text and numbers"
        ) from None


def text_rule(text: str, tokenizer: Tokenizer) -> str:
    """The tokenizer's added tokens, such as `<tool_call>`, stand for themselves."""
    parts = tokenizer.split_at_added_tokens(text)
    return " ".join(f"<[{each}]>" if isinstance(each, int) else json.dumps(each) for each in parts)


class Grammar:
    """The whole text must be one of some alternatives."""

    def __init__(self, alternatives: Sequence[str], tokenizer: Tokenizer) -> None:
        from llguidance import LLMatcher

        self._tokenizer = tokenizer
        self._matcher: Any = LLMatcher(tokenizer.guidance, f"start: {' | '.join(alternatives)}", log_level=0)
        # The first mask may take seconds, which the other texts of a batch must not wait for.
        self._matcher.compute_logit_bias()
        self._check()

    def allowed(self, count: int) -> Array | None:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:count] != 0
        self._check()
        return np.pad(mask, (0, count - len(mask)))

    def consume(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        return bool(self._matcher.is_stopped())

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().splitlines()[0]
            raise XpucError(f"the JSON Schema cannot be followed: {reason}", "correct or simplify it")


class LazyGrammar(Grammar):
    """The text is free, but wherever it has written `opening`, it must go on as an alternative does."""

    def __init__(self, alternatives: Sequence[str], tokenizer: Tokenizer, opening: str) -> None:
        super().__init__([f"/[ \\n]*/ ({' | '.join(alternatives)})"], tokenizer)
        self._opening, self._matched = opening.strip().encode(), b""

    def allowed(self, count: int) -> Array | None:
        return super().allowed(count) if self._matched.lstrip().startswith(self._opening) else None

    def consume(self, token: int) -> bool:
        if self._matcher.is_stopped() or not self._takes(token):
            self._restart()
        if self._takes(token):
            self._matched += self._tokenizer.bytes_of(token)
            if super().consume(token):
                self._restart()
        return False

    def _takes(self, token: int) -> bool:
        return token < self._tokenizer.guidance.vocab_size and bool(self._matcher.validate_tokens([token]))

    def _restart(self) -> None:
        self._matcher.reset()
        self._matched = b""
