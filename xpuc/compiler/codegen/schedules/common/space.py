"""Several loops of a domain, counted through as one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import ZERO, Atom, Expr, Index, delinearize, product, variable

Place: TypeAlias = dict[int, Expr]
"""The values of some of the domain's loops."""

_LIKELY = ((16, 0.25), (128, 0.5), (1024, 1.0))
"""Lengths of a sequence, each with a share of an image's largest side."""
_LONGEST_SIDE = 4096


@dataclass(frozen=True)
class Space:
    dispatch: Dispatch
    dims: tuple[int, ...]
    """From the slowest to the fastest."""

    @staticmethod
    def by_stride(dispatch: Dispatch, dims: Iterable[int], offset: Expr) -> Space:
        """Ordered so that counting walks through memory at `offset`. Loops that do not move it go first."""
        strides = {dim: dispatch.stride(offset, dim) for dim in dims if dispatch.extents[dim] != 1}
        return Space(dispatch, tuple(sorted(strides, key=lambda dim: (strides[dim] > 0, -strides[dim]))))

    @property
    def size(self) -> Expr:
        return product(self.dispatch.extents[dim] for dim in self.dims)

    def at(self, count: Expr) -> Place:
        return dict(
            zip(self.dims, delinearize(count, [self.dispatch.extents[dim] for dim in self.dims]), strict=True)
        )

    def is_contiguous(self, offset: Expr) -> bool:
        return bool(self.dims) and self.dispatch.stride(offset, self.dims[-1]) == 1

    def split(self, offsets: Sequence[Expr]) -> tuple[Space, Space]:
        """An outer and an inner space. The inner one is the longest along which `offsets` move evenly."""
        cut = max(len(self.dims) - 1, 0)
        while cut and Space(self.dispatch, self.dims[cut - 1 :])._moves_evenly(offsets):
            cut -= 1
        return Space(self.dispatch, self.dims[:cut]), Space(self.dispatch, self.dims[cut:])

    def _moves_evenly(self, offsets: Sequence[Expr]) -> bool:
        count = variable("count", 0, self.size - 1)
        values = {v: at for dim, at in self.at(count).items() for v in self.dispatch.loops[dim].variables}
        atoms = {atom for offset in offsets for atom in offset.substitute(values).atoms}
        return all(atom.kind == "variable" or atom.variables.isdisjoint(count.variables) for atom in atoms)


def loops_at(dispatch: Dispatch, *places: Mapping[int, Expr]) -> Index:
    """All the domain's loops. Those that no place sets are zero."""
    merged = {dim: at for place in places for dim, at in place.items()}
    return tuple(merged.get(dim, ZERO) for dim in range(len(dispatch.extents)))


def likely_sizes(sizes: Sequence[Expr]) -> list[tuple[int, ...]]:
    """The values of `sizes` to tune for: one set, or three that span the dynamic ranges."""
    return list(dict.fromkeys(tuple(_near(size, *likely) for size in sizes) for likely in _LIKELY))


def _near(size: Expr, length: int, share: float) -> int:
    """With its widest-ranging symbol at `length`. Any other, such as a batch, stays small.

    Several with the same range, which starts above a batch's, are an image's sides: at `share` of their most.
    """
    ranked = sorted(size.variables, key=lambda symbol: (symbol.interval[1], symbol.name))
    wanted: dict[Atom, float] = {symbol: length if symbol is ranked[-1] else 1 for symbol in ranked}
    sides = [symbol for symbol in ranked if symbol.interval == ranked[-1].interval]
    if sides[1:] and sides[0].interval[0] > 2 and (most := sides[0].interval[1]) <= _LONGEST_SIDE:
        wanted |= dict.fromkeys(sides, share * most)
    values = {
        each: Expr.of(int(min(max(n, each.interval[0]), each.interval[1]))) for each, n in wanted.items()
    }
    return max(size.substitute(values).offset, 1)


def spell_sizes(sizes: Sequence[Expr]) -> str:
    return "x".join(f"{size.typical}{'?' * (size.constant is None)}" for size in sizes)


def divides(divisor: int, size: Expr) -> bool:
    return size.content % divisor == 0


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
