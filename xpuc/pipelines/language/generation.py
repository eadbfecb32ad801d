"""What `generate` returns: the chosen tokens as text, up to a stop string and without the tool calls."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Literal

from xpuc.pipelines.decoding.engine import ActiveSearch, Engine
from xpuc.pipelines.decoding.search import Choice
from xpuc.pipelines.language.tools import CallReader, CallSyntax, Tool, ToolCall
from xpuc.pipelines.tokenizer import Marks, Tokenizer

StopReason = Literal["end_token", "stop_string", "max_new_tokens", "context_length", "closed"]


@dataclass(frozen=True)
class Logprob:
    """A token, and the logarithm of the probability that the model gave it."""

    token: int
    text: str
    bytes: bytes
    """Its text in UTF-8, of which it may hold part of a character."""
    logprob: float
    top: tuple["Logprob", ...] = ()
    """The likeliest tokens in its place."""


@dataclass(frozen=True)
class Stops:
    strings: Sequence[str]
    """The caller's, which are left out of the text."""
    kept_strings: Sequence[str]
    """The checkpoint's, which end the text after the token that completes them."""
    end_tokens: Sequence[int]
    at_limit: StopReason


class Generation(Iterator[str]):
    """An iterator over pieces of new text. `LanguageModel.generate` makes one."""

    prompt_tokens: list[int]
    tokens: list[int]
    """The new tokens so far, the end token among them."""
    logprobs: list[Logprob]
    """One for each of `tokens`, if they were asked for."""
    tool_calls: list[ToolCall]
    """Filled when it stops."""

    def __init__(
        self,
        engine: Engine,
        search: ActiveSearch[Choice],
        tokenizer: Tokenizer,
        prompt: list[int],
        context: list[int],
        stops: Stops,
        tools: Sequence[Tool] = (),
        syntax: CallSyntax | None = None,
    ) -> None:
        """`context` are the tokens that the new ones follow, which with an encoder are not the prompt."""
        # The generators must not refer to this object, so that dropping it ends the search at once.
        self._search, self._reader = search, _Reader(tokenizer, context, stops)
        self.prompt_tokens, self.tokens, self.logprobs = prompt, self._reader.tokens, self._reader.logprobs
        marks = tokenizer.marks_for([*stops.strings, *(astuple(syntax) if syntax else ())])
        pieces, self.tool_calls = self._reader.pieces(engine, search, marks), []
        if syntax:
            pieces = CallReader(syntax, tools, marks).without_calls(pieces, self.tool_calls)
        self._pieces = marks.removed_from(pieces)

    @property
    def stop_reason(self) -> StopReason | None:
        """`None` until it has stopped."""
        return self._reader.stop_reason

    def __next__(self) -> str:
        if self.stop_reason == "closed":
            raise StopIteration
        return next(self._pieces)

    def close(self) -> None:
        """Stop early, and leave the batch. Any thread may call it."""
        self._reader.stop_reason = self.stop_reason or "closed"
        self._search.is_over = True


class _Reader:
    def __init__(self, tokenizer: Tokenizer, context: list[int], stops: Stops) -> None:
        self._tokenizer, self._context, self._stops = tokenizer, context, stops
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []
        self.stop_reason: StopReason | None = None

    def pieces(self, engine: Engine, search: ActiveSearch[Choice], marks: Marks) -> Iterator[str]:
        """Text that may be the start of a stop string is held back until that is known."""
        strings, held = [*self._stops.strings, *map(marks.put_into, self._stops.strings)], ""
        try:
            for piece in self._tokenizer.stream(
                self._context, self._tokens_of(engine.results(search)), marks
            ):
                held += piece
                if places := [held.index(each) for each in strings if each in held]:
                    held, self.stop_reason = held[: min(places)], "stop_string"
                    break
                if safe := _start_of_any(strings, held):
                    yield held[:safe]
                    held = held[safe:]
        finally:
            search.is_over = True
        if held:
            yield held

    def _tokens_of(self, choices: Iterator[Choice]) -> Iterator[int]:
        stops, reason = self._stops, self._stops.at_limit
        for choice in choices:
            self.tokens.append(choice.token)
            if choice.logprobs:
                own, *top = choice.logprobs
                self.logprobs.append(self._logprob(*own, tuple(self._logprob(*each) for each in top)))
            if choice.token not in stops.end_tokens:
                yield choice.token
            if choice.is_last:
                reason = "end_token"
            elif stops.kept_strings and self._tokenizer.completes(
                self._context + self.tokens, stops.kept_strings
            ):
                reason = "stop_string"
                break
        self.stop_reason = self.stop_reason or reason

    def _logprob(self, token: int, value: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        content = self._tokenizer.bytes_of(token)
        return Logprob(token, content.decode(errors="replace"), content, value, top)


def _start_of_any(strings: Sequence[str], text: str) -> int:
    """The first place from which the rest of `text` begins one of them, or else its end."""
    starts = (place for place in range(len(text)) if any(each.startswith(text[place:]) for each in strings))
    return next(starts, len(text))
