"""How the elements of a tensor lie in its buffer."""

from dataclasses import dataclass

from xpuc.ir.expr import Expr, Index, ceil_div, linearize, maximum, product

WORDS_PER_STEP = 8
"""The 32-bit words along K that a matrix instruction takes of a column."""


@dataclass(frozen=True)
class Layout:
    """The dimensions from outermost to innermost.

    With a `panel`, the outermost is cut into pieces of that many, and the place in the piece goes innermost.
    The last piece is padded with whatever memory held. The `stacked` first dimensions stay outside all that,
    so that each of a mixture's experts lies in one piece.

    Matrix and dot product instructions want a word to hold steps of K. So the `joined` last dimensions count
    as one, padded to whole instructions. Its elements lie `per_word` together, inside the place in the panel.
    """

    order: tuple[int, ...]
    panel: int = 0
    joined: int = 0
    per_word: int = 1
    stacked: int = 0

    @property
    def is_row_major(self) -> bool:
        return not self.panel and list(self.order) == sorted(self.order)

    def _stored_shape(self, shape: Index) -> list[Expr]:
        extents = [shape[dim] for dim in self.order]
        if self.joined:
            steps = ceil_div(product(extents[-self.joined :]), WORDS_PER_STEP * self.per_word)
            extents[-self.joined :] = [steps * WORDS_PER_STEP]
        if self.panel:
            extents[self.stacked] = ceil_div(extents[self.stacked], self.panel)
            extents.append(Expr.of(self.panel))
        return extents + [Expr.of(self.per_word)] * bool(self.joined)

    def offset(self, index: Index, shape: Index) -> Expr:
        place = [index[dim] for dim in self.order]
        in_word = []
        if self.joined:
            depth = linearize(place[-self.joined :], [shape[dim] for dim in self.order[-self.joined :]])
            place[-self.joined :], in_word = [depth // self.per_word], [depth % self.per_word]
        if self.panel:
            place.append(place[self.stacked] % self.panel)
            place[self.stacked] //= self.panel
        return linearize(place + in_word, self._stored_shape(shape))

    def count(self, shape: Index) -> Expr:
        """Elements to allocate, so that an index which is confined to an empty dimension is safe to read."""
        return product(maximum(extent, confined_reach(extent)) for extent in self._stored_shape(shape))


def confined_reach(extent: Expr) -> int:
    """The bound on an index that `views.confine` gives, should `extent` turn out to be zero."""
    return max(extent.content, 1)
