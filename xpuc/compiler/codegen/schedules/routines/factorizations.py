"""Matrix factorizations and solves, with LAPACK's conventions. A team's work-items lie across the columns."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpuc.compiler.codegen.math import floats
from xpuc.compiler.codegen.schedules.routines.team import Array, Team, routine
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.types import BOOL
from xpuc.ir.expr import Expr, minimum

_MOST_SWEEPS = 25
"""Jacobi's method converges quadratically, and takes about 10 at a thousand rows."""


def _cubic(rows: Expr, columns: Expr) -> Expr:
    return rows * columns * minimum(rows, columns)


def _limits(array: Array) -> "np.finfo[Any]":
    return np.finfo(f"float{array.type.bits}")


@routine(steps=_cubic)
def lu(team: Team, source: Array, factors: Array, pivots: Array) -> None:
    """As `getrf`, but the pivots count from 0."""
    a, (rows, columns) = team.workspace(factors, source.at), source.shape
    for j in team.steps(0, minimum(rows, columns)):
        row, _ = _largest(team, j, rows, lambda i: a[i, j])
        team.sync()
        for _ in team.alone():
            pivots[j] = team.k.index(row)
        for column in team.across(0, columns):
            a[j, column], a[row, column] = a[row, column], a[j, column]
        team.sync()
        pivot = a[j, j]
        for i in team.each(j + 1, rows):
            a[i, j] = floats.divide(a[i, j], pivot.equals(0).select(1, pivot))
        team.sync()
        for i in team.steps(j + 1, rows):
            factor = -a[i, j]
            for column in team.across(j + 1, columns):
                a[i, column] = factor.fma(a[j, column], a[i, column])
        team.sync()


def _largest(team: Team, start: Expr, stop: Expr, element: Callable[[Expr], Value]) -> tuple[Expr, Value]:
    """The first place of the largest magnitude in a range that is not empty, and that magnitude."""
    place, largest = Variable(team.k.index(start)), Variable(abs(element(start)))
    for i in team.steps(start + 1, stop):
        size = abs(element(i))
        exceeds = size > largest.get()
        place.set(exceeds.select(team.k.index(i), place.get()))
        largest.set(exceeds.select(size, largest.get()))
    return team.k.bind(place.get(), stop - 1), largest.get()


@routine(steps=lambda rows: rows)
def permute(team: Team, pivots: Array, order: Array, inverse: Array) -> None:
    """Where each row comes from, and where it goes, if each row `j` in turn is exchanged with `pivots[j]`."""
    (rows,), (count,) = order.shape, pivots.shape
    for _ in team.alone():
        for i in team.steps(0, rows):
            order[i] = team.k.index(i)
        for j in team.steps(0, count):
            row, _ = team.evaluator.confine(pivots[j], rows)
            order[j], order[row] = order[row], order[j]
        for i in team.steps(0, rows):
            inverse[team.k.bind(order[i], rows - 1)] = team.k.index(i)


@routine(steps=_cubic)
def cholesky(team: Team, source: Array, factor: Array) -> None:
    """The upper triangle from the upper triangle. Where it fails, the diagonal is 0 or NaN."""
    u, (size, _) = team.workspace(factor, source.at), source.shape
    for j in team.steps(0, size):
        for column in team.across(j, size):
            u[j, column] = _less_products(team, u[j, column], j, lambda i: (u[i, j], u[i, column]))
        team.sync()
        root = floats.sqrt(u[j, j])
        team.sync()
        for column in team.across(j, size):
            u[j, column] = team.k.index(column).equals(team.k.index(j)).select(root, u[j, column] / root)
        team.sync()


@routine(steps=lambda rows, columns: rows * rows * columns)
def substitute(team: Team, lower: Array, right: Array, solution: Array) -> None:
    """Solves a lower triangular system."""
    x, (rows, columns) = team.workspace(solution), solution.shape
    for i in team.steps(0, rows):
        for column in team.across(0, columns):
            rest = _less_products(team, right[i, column], i, lambda j: (lower[i, j], x[j, column]), column)
            x[i, column] = floats.divide(rest, lower[i, i])


def _less_products(
    team: Team,
    start: Value,
    count: Expr,
    factors: Callable[[Expr], tuple[Value, Value]],
    at: Expr | None = None,
) -> Value:
    rest = Variable(start.spread(team.k.lanes_of(at)) if at else start)
    for step in team.steps(0, count):
        left, right = factors(step)
        rest.set((-left).fma(right, rest.get()))
    return rest.get()


@routine(steps=lambda rows, columns: 2 * _cubic(rows, columns))
def householder(team: Team, source: Array, factors: Array, taus: Array) -> None:
    """As `geqrf`."""
    a, (rows, columns) = team.workspace(factors, source.at), source.shape
    for j in team.steps(0, minimum(rows, columns)):
        head, tail = a[j, j], Variable(a.constant(0))
        for i in team.steps(j + 1, rows):
            tail.set(floats.maximum(tail.get(), abs(a[i, j])))
        is_done = tail.get() < float(_limits(a).smallest_normal)
        # The column is scaled to numbers up to 1, whose squares neither overflow nor all vanish.
        scale, squares = floats.maximum(tail.get(), abs(head)), Variable(a.constant(0))
        for i in team.steps(j, rows):
            scaled = a[i, j] / scale
            squares.set(scaled.fma(scaled, squares.get()))
        norm = floats.copy_sign(floats.sqrt(squares.get()), head)
        lead = head / scale + norm
        tau = is_done.select(0, lead / norm)
        team.sync()
        for _ in team.alone():
            a[j, j], taus[j] = is_done.select(head, -norm * scale), tau
        for i in team.each(j + 1, rows):
            a[i, j] = is_done.select(0, a[i, j] / scale / lead)
        team.sync()
        _reflect(team, a, j, tau, a, j + 1)
        team.sync()


@routine(steps=lambda rows, columns: 2 * _cubic(rows, columns))
def reflect(team: Team, vectors: Array, taus: Array, source: Array, result: Array, transposes: int) -> None:
    """As `ormqr` from the left."""
    c, (count,) = team.workspace(result, source.at), taus.shape
    for step in team.steps(0, count):
        j = step if transposes else count - 1 - step
        _reflect(team, vectors, j, taus[j], c, 0)


def _reflect(team: Team, vectors: Array, j: Expr, tau: Value, c: Array, first: Expr | int) -> None:
    """Applies the reflection whose vector lies below `vectors[j, j]` to the columns from `first` on."""
    rows, columns = c.shape
    for column in team.across(first, columns):
        dot = Variable(c[j, column])
        for i in team.steps(j + 1, rows):
            dot.set(vectors[i, j].fma(c[i, column], dot.get()))
        share = -tau * dot.get()
        c[j, column] += share
        for i in team.steps(j + 1, rows):
            c[i, column] = vectors[i, j].fma(share, c[i, column])


@routine(steps=lambda rows, columns: 32 * _cubic(rows, columns))
def jacobi(team: Team, source: Array, rotated: Array, rotation: Array, failed: Array, symmetric: int) -> None:
    """Finds an orthogonal `rotation` for a square `source` of elements up to 1, and their product `rotated`.

    The rows of that are then orthogonal to each other, or, if `symmetric`, to the other rows of `rotation`.
    Each sweep meets every pair of rows, in the rounds of a tournament, and a work-item takes a pair.
    """
    k, (size, _) = team.k, source.shape
    w = team.workspace(rotated, source.at)
    v = team.workspace(rotation, rotation.identity)
    pairs, is_unsettled = (size + 1) // 2, Variable(k.constant(True, BOOL))
    rounds = 2 * pairs - 1
    for _ in team.steps(0, _MOST_SWEEPS):
        with k.when(is_unsettled.get()):
            is_unsettled.set(k.constant(False, BOOL))
            for turn in team.steps(0, rounds):
                for pair in team.each(size % 2, pairs):
                    p = k.index((turn + pair) % rounds)
                    q = (
                        k.index(pair)
                        .equals(0)
                        .select(k.index(rounds), k.index((turn + rounds - pair) % rounds))
                    )
                    was_far = _rotate(team, w, v, k.bind(p, size - 1), k.bind(q, size - 1), bool(symmetric))
                    is_unsettled.set(is_unsettled.get() | was_far)
                team.sync()
            is_unsettled.set(team.any(is_unsettled.get()))
    for _ in team.alone():
        failed[0] = is_unsettled.get().to("i32")


def _rotate(team: Team, w: Array, v: Array, p: Expr, q: Expr, symmetric: bool) -> Value:
    """Makes the coupling of two rows zero, and tells whether it was above the rounding error of its sum."""
    k, (size, _) = team.k, w.shape
    epsilon = float(_limits(w).eps)

    def terms(i: Expr) -> list[Value]:
        a, b = w[p, i], w[q, i]
        if not symmetric:
            return [a * a, b * b, a * b]
        c, d = v[p, i], v[q, i]
        return [a * c, b * d, (a * d + b * c) * 0.5, (abs(a * d) + abs(b * c)) * 0.5]

    first, second, coupling, *sizes = team.sums(size, [w.constant(0)] * (3 + symmetric), terms)
    noise = (sizes[0] if symmetric else floats.sqrt(first) * floats.sqrt(second)) * epsilon
    # The rows of a singular matrix could shrink for ever, and lose their digits to underflow.
    matters = (abs(coupling) if symmetric else floats.minimum(first, second)) > epsilon**4
    with k.when(matters & (abs(coupling) > noise * 0.5)):
        gap, twice = second - first, coupling * 2
        scale = abs(gap) + abs(twice)
        gap, twice = gap / scale, twice / scale
        tangent = twice / (gap + floats.copy_sign(floats.sqrt(gap * gap + twice * twice), gap))
        secant = floats.sqrt(tangent * tangent + 1)
        # As a correction to each row, a small rotation is not rounded to one that stretches.
        sine, half = tangent / secant, tangent / (secant + 1)
        for i in team.along(size):
            for rows in (w, v):
                a, b = rows[p, i], rows[q, i]
                rows[p, i], rows[q, i] = a - sine * half.fma(a, b), b + sine * (-half).fma(b, a)
    return matters & (abs(coupling) > noise * (floats.sqrt(k.index(size).to(w.type.element)) + 2))
