"""Which token each place of the KV cache holds.

The cache is paged with one token to a page. Its tokens form a prefix tree, so texts that begin alike share
their beginning, and a beam or a rejected draft is only one more branch.

Prefilling and decoding round differently, so a token of a prompt and a generated one have different nodes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from xpuc.format.dtypes import Array

_ROOT = -1
_FREE = np.iinfo(np.int64).max
_RUN = 16
"""A text that cannot go on in the next place starts so many free ones, which keeps its keys together."""
_SLACK = 256
"""Places that are cleared at once, so that few steps have to."""


@dataclass(frozen=True)
class Path:
    """Tokens that were cached, each in a node of the tree."""

    tokens: list[int] = field(default_factory=list)
    nodes: Array = field(default_factory=lambda: np.empty(0, np.int64))
    serial: int = 0
    """A node with a later number than this has been reused since."""

    def __len__(self) -> int:
        return len(self.tokens)


class PrefixTree:
    """It has a node for each place. A node keeps its token when it moves to another place."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._place_of, self._node_at = np.arange(capacity), np.arange(capacity)
        self._serials = np.full(capacity, _FREE)
        self._last_used = np.zeros(capacity, np.int64)
        self._keys = [(_ROOT, 0)] * capacity
        self._children: dict[tuple[int, int], int] = {}
        self._serial = self._step = 0

    def clear(self) -> None:
        self._children.clear()
        self._serials.fill(_FREE)

    def begin_step(self) -> None:
        """Lets go of all that is held."""
        self._step += 1

    def find(self, tokens: list[int], prompt_length: int, near: Path) -> Path:
        """The longest beginning of `tokens` that is cached. `near`, of the same prompt, saves the walk."""
        known, back = min(len(near), len(tokens)), 1
        while near.tokens[:known] != tokens[:known]:
            known, back = max(known - back, 0), 4 * back
        # Leaves are evicted first, so a node that is still there vouches for all before it.
        if known and self._serials[near.nodes[known - 1]] > near.serial:
            known = 0
        nodes, node = [], int(near.nodes[known - 1]) if known else _ROOT
        for label in _labels(tokens, known, prompt_length):
            if (node, label) not in self._children:
                break
            nodes.append(node := self._children[node, label])
        return self._path(tokens, near.nodes[:known], nodes)

    def count_unheld(self, path: Path) -> int:
        return int(np.count_nonzero(self._last_used[path.nodes] != self._step))

    def hold(self, path: Path) -> None:
        """Keep it from being evicted in this step."""
        self._last_used[path.nodes] = self._step

    def make_room(self, count: int) -> None:
        """Evict what was used longest ago, until so many places are free or all others are held."""
        lacking = count - (self.capacity - len(self._children))
        if lacking <= 0:
            return
        nodes = np.flatnonzero((self._serials != _FREE) & (self._last_used != self._step))
        # A child is younger than its parent, and was not used after it.
        evicted = nodes[np.lexsort((-self._serials[nodes], self._last_used[nodes]))[: lacking + _SLACK]]
        self._serials[evicted] = _FREE
        for node in evicted.tolist():
            del self._children[self._keys[node]]

    def extend(self, path: Path, tokens: list[int], prompt_length: int) -> Path:
        """Give nodes to the rest of `tokens`, which begin with the path's. They are held."""
        nodes, node = [], int(path.nodes[-1]) if path else _ROOT
        for label in _labels(tokens, len(path), prompt_length):
            if (key := (node, label)) not in self._children:
                self._children[key] = new = self._free_node_after(node)
                self._serial += 1
                self._keys[new], self._serials[new], self._last_used[new] = key, self._serial, self._step
            nodes.append(node := self._children[key])
        return self._path(tokens, path.nodes, nodes)

    def places(self, path: Path) -> Array:
        places: Array = self._place_of[path.nodes]
        return places

    def bring_to_front(self, path: Path, filled: int) -> tuple[Array, Array]:
        """Give a path the first places, in order. Only so many of its tokens have their keys yet.

        Returns the places that must be copied, all at once, and those that they go to.
        """
        if np.array_equal(self.places(path), np.arange(len(path))):
            return path.nodes[:0], path.nodes[:0]
        self.make_room(_SLACK)
        has_keys = self._serials != _FREE
        front = np.concatenate([path.nodes, self._node_at[~has_keys[self._node_at]][:_SLACK]])
        has_keys[path.nodes[filled:]] = False
        before = self._place_of.copy()
        displaced = np.setdiff1d(self._node_at[: len(front)], front, assume_unique=True)
        self._place_of[displaced] = np.sort(before[front][before[front] >= len(front)])
        self._place_of[front] = np.arange(len(front))
        self._node_at[self._place_of] = np.arange(self.capacity)
        moved = has_keys & (self._place_of != before)
        return before[moved], self._place_of[moved]

    def _path(self, tokens: list[int], known: Array, added: list[int]) -> Path:
        nodes = np.concatenate((known, np.array(added))) if added else known
        return Path(tokens[: len(nodes)], nodes, self._serial)

    def _free_node_after(self, parent: int) -> int:
        place = 0 if parent == _ROOT else self._place_of[parent] + 1
        if place == self.capacity or self._serials[self._node_at[place]] != _FREE:
            is_free = self._serials[self._node_at] == _FREE
            runs = is_free[: self.capacity // _RUN * _RUN].reshape(-1, _RUN).all(1)
            place = runs.argmax() * _RUN if runs.any() else is_free.argmax()
        return int(self._node_at[place])


def _labels(tokens: list[int], start: int, prompt_length: int) -> Iterator[int]:
    """On the tree's edges, for the tokens from `start`. That of a generated one is negative."""
    return (tokens[at] if at < prompt_length else ~tokens[at] for at in range(start, len(tokens)))
