"""How the elements of a tensor lie in its buffer."""

from dataclasses import dataclass

from xpuc.ir.expr import Expr, Index, ceil_div, linearize, maximum, product

MATRIX_DEPTH = 16
"""The K of one instruction of Intel's matrix unit, for fp16 and bf16."""


@dataclass(frozen=True)
class Layout:
    """The dimensions from outermost to innermost.

    With a `panel`, the outermost is cut into pieces of that many, and the place in the piece goes innermost.
    The last piece is padded with whatever memory held.

    A matrix unit wants two steps of K in a word. So the `paired` last dimensions count as one, padded
    to whole instructions, and each two of its elements lie side by side, inside the place in the panel.
    """

    order: tuple[int, ...]
    panel: int = 0
    paired: int = 0

    @property
    def is_row_major(self) -> bool:
        return not self.panel and list(self.order) == sorted(self.order)

    def _stored_shape(self, shape: Index) -> list[Expr]:
        extents = [shape[dim] for dim in self.order]
        if self.paired:
            pairs = ceil_div(product(extents[-self.paired :]), MATRIX_DEPTH) * (MATRIX_DEPTH // 2)
            extents[-self.paired :] = [pairs]
        if self.panel:
            extents = [ceil_div(extents[0], self.panel), *extents[1:], Expr.of(self.panel)]
        return extents + [Expr.of(2)] * bool(self.paired)

    def offset(self, index: Index, shape: Index) -> Expr:
        place = [index[dim] for dim in self.order]
        in_pair = []
        if self.paired:
            depth = linearize(place[-self.paired :], [shape[dim] for dim in self.order[-self.paired :]])
            place[-self.paired :], in_pair = [depth // 2], [depth % 2]
        if self.panel:
            place = [place[0] // self.panel, *place[1:], place[0] % self.panel]
        return linearize(place + in_pair, self._stored_shape(shape))

    def count(self, shape: Index) -> Expr:
        """Elements to allocate, so that an index which is confined to an empty dimension is safe to read."""
        return product(maximum(extent, confined_reach(extent)) for extent in self._stored_shape(shape))


def confined_reach(extent: Expr) -> int:
    """The bound on an index that `views.confine` gives, should `extent` turn out to be zero."""
    return max(extent.content, 1)
