"""A GEMM with a dynamic number of rows may have several kernels, of which each call launches one."""

from dataclasses import dataclass

from xpuc.compiler.codegen.schedules.common.gemm import is_gemv
from xpuc.compiler.codegen.schedules.common.space import Space
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import ONE, Expr, maximum, minimum
from xpuc.ir.shapes import FEW_ROWS
from xpuc.targets.profiles import Target

_SOME_ROWS = 192


@dataclass(frozen=True)
class RowSpan:
    """The calls that one kernel takes."""

    name: str
    likely: tuple[int, ...]
    """Numbers of rows to plan for. A GEMV has one, which a work-group takes at a time."""
    is_taken: Expr
    """1 or 0."""


def row_spans(dispatch: Dispatch, target: Target) -> tuple[RowSpan, ...]:
    """None if one kernel, planned as for any sizes, takes all calls.

    A GEMV's kernels all sum in one order. A GEMM's do not, so it has only one where its rows are invariant.
    """
    if not dispatch.roles:
        return ()
    rows, columns = (Space(dispatch, dims).size for dims in (dispatch.roles.rows, dispatch.roles.columns))
    if is_gemv(dispatch, len(dispatch.products)):
        several = _exceeds(rows, 1)
        spans = RowSpan("", (1,), 1 - several), RowSpan(" several rows", (FEW_ROWS,), several)
        return spans if rows.interval[1] > FEW_ROWS else ()
    if not any(each.right in dispatch.matrix_elements for each in target.matrices):
        return ()
    is_sorted = dispatch.expert is not None and dispatch.reductions[0].has_sorted_rows
    if dispatch.shapes.is_invariant(rows):
        return () if is_sorted else (RowSpan("", (64, 256), ONE),)
    if is_sorted and dispatch.expert is not None:
        rows //= dispatch.extents[dispatch.expert]
    # Over so wide a range, no one tile would keep a matrix unit busy.
    if columns.constant is None or rows.interval[0] > _SOME_ROWS or rows.interval[1] < 2 * _SOME_ROWS:
        return ()
    many = _exceeds(rows, _SOME_ROWS)
    return RowSpan("", (16, 128), 1 - many), RowSpan(" many rows", (512, 4096), many)


def _exceeds(rows: Expr, count: int) -> Expr:
    return minimum(maximum(rows - count, 0), 1)
