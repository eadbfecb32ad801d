"""From texts to their next tokens' logits: which entry point runs what, step by step."""

from collections.abc import Sequence

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.manifest import DECODE, PREFILL
from xpuc.format.pipelines import COPY_CACHE, DECODE_BATCH
from xpuc.pipelines.decoding.cache import PrefixTree
from xpuc.pipelines.decoding.stepper import Query, Stepper, finite
from xpuc.runtime.fit import PREFILL_CHUNK
from xpuc.runtime.model import CompiledModel
from xpuc.support.errors import XpucError

_SHORTEST_PREFILL = 2

_WINDOW_STEP = 64
"""Decoding reads the KV cache up to a multiple of this, so one recording serves that many tokens."""


class Decoder(Stepper):
    """For a causal model.

    `prefill` takes a prompt, which must lie in order at the front of the cache. `decode_batch` takes a
    generated token each of many texts, wherever they lie. A token takes the same one when its text is alone,
    and neither depends on how many others it runs, so no text changes a bit of another's logits.

    Without `decode_batch`, the cache holds one text, whose generated tokens take `decode`.
    """

    def __init__(self, model: CompiledModel, context_length: int) -> None:
        super().__init__(model)
        self._context_length = context_length
        self.batches = DECODE_BATCH in model.entries
        self._most_rows = _upper_bound(model, DECODE_BATCH) if self.batches else 1
        self._tree = PrefixTree(_upper_bound(model, COPY_CACHE) if self.batches else context_length)
        self._last = Query([])

    @property
    def capacity(self) -> int:
        """The tokens that the KV cache holds."""
        return self._tree.capacity

    def logits_after(self, tokens: Sequence[int]) -> Array:
        """They are a new prompt, unless they add one token to the last, or to what followed that."""
        text, last = list(tokens), self._last
        if 0 < last.prompt_length < len(text) and text[:-1] == last.tokens[: len(text) - 1]:
            self._last = Query(text, last.path, prompt_length=last.prompt_length)
        else:
            self._last = Query(text, prompt_length=len(text))
        return self.answer([self._last])[0]

    def answer(self, queries: Sequence[Query]) -> list[Array]:
        """All of them, in as many steps as that takes."""
        while pending := [query for query in queries if query.answer is None]:
            self.advance(pending)
        for query in queries:
            if isinstance(query.answer, XpucError):
                raise query.answer
        return [query.answer for query in queries if isinstance(query.answer, np.ndarray)]

    def _step(self, queries: Sequence[Query]) -> None:
        """Where the cache cannot hold all, the first ones go first."""
        admitted = self._admit(queries if self.batches else queries[:1])
        try:
            self._run(admitted)
        except XpucError as error:
            self._forget()
            if len(admitted) == 1:
                admitted[0].answer = error
            # Only a text that fails alone is to blame.
            for query in admitted:
                while query.answer is None:
                    self.advance([query])
        except BaseException:
            self._tree.clear()  # It has nodes whose keys were not written.
            raise

    def _clear(self) -> None:
        self._tree.clear()

    def _admit(self, queries: Sequence[Query]) -> list[Query]:
        """Those that wait may lose their places, and are then run again."""
        tree, admitted, held, new = self._tree, [], 0, 0
        tree.begin_step()
        for query in queries:
            self._find(query)
            unheld, missing = tree.count_unheld(query.path), query.missing
            if held + new + unheld + missing > tree.capacity:
                break
            tree.hold(query.path)
            held, new = held + unheld, new + missing
            admitted.append(query)
        tree.make_room(new if self.batches else tree.capacity)
        return admitted

    def _find(self, query: Query) -> None:
        query.path = self._tree.find(query.tokens, _prefilled(query), query.path)

    def _extend(self, query: Query, end: int) -> None:
        query.path = self._tree.extend(query.path, query.tokens[:end], _prefilled(query))

    def _run(self, queries: list[Query]) -> None:
        rows: list[tuple[Query, int]] = []
        prompts = []
        for query in queries:
            if query.missing > 1:
                # An earlier one may have added a part of it, as the tokens of a draft do for each other.
                self._find(query)
            if (start := _first_to_run(query)) < _prefilled(query):
                prompts.append(query)
            elif self.batches:
                end = min(start + self._most_rows, len(query.tokens))
                rows += [(query, at + 1) for at in range(start, end)]
                self._extend(query, end)
            else:
                self._run_in_front(DECODE, query, start, start + 1, _WINDOW_STEP)
        for start in range(0, len(rows), self._most_rows):
            self._run_batch(rows[start : start + self._most_rows])
        left = PREFILL_CHUNK
        for query in sorted(prompts, key=lambda each: each.missing > PREFILL_CHUNK):
            if left < _SHORTEST_PREFILL:
                break
            self._find(query)
            if _first_to_run(query) < _prefilled(query):
                left -= self._prefill(query, left)

    def _prefill(self, query: Query, most: int) -> int:
        """Gives the number of tokens that it ran. They lie in one chunk, so a token always has one window."""
        start = _first_to_run(query)
        end = min(start + most, _rounded(start + 1, PREFILL_CHUNK, _prefilled(query)))
        start = min(start, end - _SHORTEST_PREFILL)
        self._run_in_front(PREFILL, query, start, end, PREFILL_CHUNK)
        return end - start

    def _run_in_front(self, entry: str, query: Query, start: int, end: int, window_step: int) -> None:
        filled = len(query.path)
        self._extend(query, end)
        self._copy(*self._tree.bring_to_front(query.path, filled))
        mask = (np.arange(_rounded(end, window_step, self._context_length)) < end).astype(np.int64)
        logits = finite(self._call(entry, np.array([query.tokens[start:end]], np.int64), mask[None]))
        if end == len(query.tokens):
            query.answer = logits[0]

    def _run_batch(self, rows: list[tuple[Query, int]]) -> None:
        """A row is the last of a query's first so many tokens."""
        window = _rounded(max(end for _, end in rows), _WINDOW_STEP, self._context_length)
        places = np.full((len(rows), window), -1, np.int32)
        for row, (query, end) in zip(places, rows, strict=True):
            row[-end:] = self._tree.places(query.path)[:end]
        tokens = np.array([query.tokens[end - 1 : end] for query, end in rows], np.int64)
        logits = finite(self._call(DECODE_BATCH, tokens, places))
        for own, (query, end) in zip(logits, rows, strict=True):
            if end == len(query.tokens):
                query.answer = own

    def _copy(self, sources: Array, targets: Array) -> None:
        if count := len(sources):
            padding = 0, _rounded(count, _WINDOW_STEP, self.capacity) - count
            self._call(COPY_CACHE, *(np.pad(each, padding, "edge") for each in (sources, targets)))


def _upper_bound(model: CompiledModel, entry: str) -> int:
    """Of the first axis of the entry point's first input."""
    signature = model.entries[entry]
    upper = next(
        (each.upper for each in signature.symbols if each.name == signature.inputs[0].shape[0]), None
    )
    if upper is None:
        raise XpucError(f"the artifact is damaged: {entry} takes any size", "compile the model again")
    return upper


def _prefilled(query: Query) -> int:
    """How many of its first tokens take `prefill`: the prompt's, unless one is left over for a last chunk."""
    return query.prompt_length - (query.prompt_length % PREFILL_CHUNK == 1)


def _first_to_run(query: Query) -> int:
    """The last token runs even if it is cached, since its logits are not kept."""
    return min(len(query.path), len(query.tokens) - 1)


def _rounded(length: int, step: int, most: int) -> int:
    return min(length + -length % step, most)
