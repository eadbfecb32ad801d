"""Continuous batching: every step advances all the generations that are under way.

There is no thread of its own. Whichever thread lacks a token takes the next step, for the others too.
"""

import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Generic, TypeAlias, TypeVar

from xpuc.format.dtypes import Array
from xpuc.pipelines.decoding.cache import Path
from xpuc.pipelines.decoding.stepper import Query, Stepper
from xpuc.support import interrupts

_Result = TypeVar("_Result")

Search: TypeAlias = Generator[list[list[int]], Sequence[Array], _Result]
"""A coroutine that yields texts, and is sent the logits of each one's next token, which it may overwrite."""

_MOST_UNREAD = 64
"""A generation that is so many tokens ahead of its reader sits out."""


class ActiveSearch(Generic[_Result]):
    """A search, and the queue into which it puts what it finds."""

    def __init__(
        self, search: Search[None], found: deque[_Result], source: object = None, prompt_length: int = 0
    ) -> None:
        """The prompt is by default the first text that it yields."""
        self._coroutine, self.found, self._source = search, found, source
        self._prompt_length = prompt_length
        self.queries: list[Query] = []
        self.is_over = False
        self.error: Exception | None = None

    def resume(self) -> None:
        """Once all its queries have answers. What goes wrong here is raised in its reader's thread."""
        answers = [query.answer for query in self.queries]
        self.error = next((each for each in answers if isinstance(each, Exception)), None)
        if self.error is None and all(each is not None for each in answers):
            near = self.queries[-1].path if answers else Path()
            try:
                texts = self._coroutine.send(answers or None)  # type: ignore[arg-type]
                self._prompt_length = self._prompt_length or len(texts[0])
                self.queries = [Query(text, near, self._source, self._prompt_length) for text in texts]
            except StopIteration:
                self.is_over = True
            except Exception as error:
                self.error = error
        self.is_over |= self.error is not None


class Engine:
    def __init__(self, decoder: Stepper, *, in_turn: bool = False) -> None:
        """With `in_turn` each search ends before the next starts, for caches that hold only one."""
        self._decoder, self._in_turn = decoder, in_turn
        self._searches: list[ActiveSearch[object]] = []
        self._changed = threading.Condition()
        self._is_stepping = False

    def results(self, search: ActiveSearch[_Result]) -> Iterator[_Result]:
        """It joins the batch when the first is asked for, and leaves when the iterator is dropped."""
        try:
            with self._changed:
                self._searches.append(search)  # type: ignore[arg-type]
            while not search.is_over or search.found:
                if search.found:
                    yield search.found.popleft()
                else:
                    self._wait_or_step(search)
            if search.error:
                raise search.error
        finally:
            search.is_over = True

    def _wait_or_step(self, search: ActiveSearch[_Result]) -> None:
        has_turn = False
        try:
            with self._changed:
                self._changed.wait_for(lambda: search.found or search.is_over or not self._is_stepping)
                if search.found or search.is_over:
                    return
                has_turn = self._is_stepping = True
                self._searches = [each for each in self._searches if not each.is_over]
                ready = [each for each in self._searches if len(each.found) < _MOST_UNREAD]
                searches = self._searches[:1] if self._in_turn else ready
            self._step(searches)
        finally:
            if has_turn:
                with self._changed:
                    self._is_stepping = False
                    self._changed.notify_all()

    def _step(self, searches: list[ActiveSearch[object]]) -> None:
        _resume([search for search in searches if not search.queries])
        running = [search for search in searches if not search.is_over]
        if queries := [query for search in running for query in search.queries if query.answer is None]:
            self._decoder.advance(queries)
        _resume(running)


def _resume(searches: list[ActiveSearch[object]]) -> None:
    """Ctrl-C must not end another thread's search."""
    if searches:
        with interrupts.held():
            for search in searches:
                search.resume()
