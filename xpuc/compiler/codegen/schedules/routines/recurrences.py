"""Recurrences whose length is too large to unroll, or depends on the data."""

import math
from functools import reduce
from operator import add

from xpuc.compiler.codegen.math import floats, functions
from xpuc.compiler.codegen.schedules.routines.team import Array, Team, routine
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.ir.expr import Expr, maximum


@routine(steps=lambda _: Expr.of(16))
def polynomial(
    team: Team, terms: Array, degree: Array, result: Array, fall: int, rise: int, most: int
) -> None:
    """From `1` and `a`, by `next = ((a + b * n) * last - fall * n * before) / (1 + rise * n)`."""
    a, b = terms[0], terms[1]
    before, last = Variable(a.like(1)), Variable(a)
    for step in team.steps(0, team.evaluator.confine(degree[0] - 1, Expr.of(most))[0]):
        n = team.k.index(step + 1).to(a.type.element)
        following = floats.divide((a + b * n) * last.get() - n * fall * before.get(), n * rise + 1)
        before.set(last.get())
        last.set(following)
    result[0] = last.get()


@routine(steps=lambda rows, columns: 24 * rows * rows * rows)
def exponential(
    team: Team, source: Array, squarings: Array, result: Array, spare: Array, degree: int, most: int
) -> None:
    """Taylor's series by Horner's rule, which is then squared up to `most` times."""
    k, element = team.k, source.type.element
    x, product = team.workspace(result, result.identity), team.workspace(spare)

    def multiply(left: Array) -> None:
        for i, j in team.everywhere(x.shape):
            total = Variable(x.constant(0).spread(k.lanes_of(j)))
            for inner in team.steps(0, x.shape[0]):
                total.set(left[i, inner].fma(x[inner, j], total.get()))
            product[i, j] = total.get()
        team.sync()

    for step in team.steps(0, degree):
        multiply(source)
        team.fill(x, lambda i, j: x.identity(i, j) + product[i, j] / k.index(degree - step).to(element))
    for _ in team.steps(0, team.evaluator.confine(squarings[0], Expr.of(most + 1))[0]):
        multiply(x)
        team.fill(x, product.at)


@routine(steps=lambda frames, states: 8 * frames * states)
def align(team: Team, emissions: Array, classes: Array, result: Array) -> None:
    """CTC's forward pass: the logarithm of the probability of all paths to each frame and state.

    A path stays, moves on by one state, or skips the blank between two labels that differ.
    """
    k, (frames, states), paths = team.k, result.shape, team.workspace(result)
    with k.when(k.below(Expr.of(0), frames)):
        for state in team.across(0, states):
            paths[0, state] = (k.index(state) < 2).select(emissions[0, state], -math.inf)
    for frame in team.steps(1, maximum(frames, 1)):
        team.sync()
        for state in team.across(0, states):
            last, skipped = maximum(state - 1, 0), maximum(state - 2, 0)
            may_skip = (k.index(state) > 1) & ~classes[state].equals(classes[skipped])
            ways = [
                paths[frame - 1, state],
                (k.index(state) > 0).select(paths[frame - 1, last], -math.inf),
                may_skip.select(paths[frame - 1, skipped], -math.inf),
            ]
            paths[frame, state] = _log_sum_exp(ways) + emissions[frame, state]


def _log_sum_exp(terms: list[Value]) -> Value:
    largest = reduce(floats.maximum, terms)
    shift = largest.equals(-math.inf).select(0, largest)
    return functions.call("log", reduce(add, (functions.call("exp", each - shift) for each in terms))) + shift
