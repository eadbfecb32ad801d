"""Whatever `Expr` simplifies or proves must hold for plain integers."""

import contextlib
import itertools
import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xpuc.format.sizes import ROUNDINGS, evaluate
from xpuc.format.symbols import INT32
from xpuc.ir import expr
from xpuc.ir.expr import Expr, variable
from xpuc.ir.views import confine, reshape

N = variable("n", 1, 5)
VARIABLES = {"n": N, "i": variable("i", 0, N - 1), "j": variable("j", 0, 3), "k": variable("k", 2, None)}
POINTS = [
    {"n": n, "i": i, "j": j, "k": k}
    for n, j, k in itertools.product((1, 2, 5), range(4), (2, 3, 8, 2**24 + 1))
    for i in range(n)
]
PLAIN = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}

divisors = st.sampled_from([1, 2, 3, 4, 8, 12, "n", "k", ("*", 4, "n"), ("+", "n", 1), ("*", "n", "k")])
trees = st.recursive(
    st.sampled_from(list(VARIABLES)) | st.integers(-9, 16),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.just("+"), st.tuples(st.just("*"), inner, divisors), inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, divisors)
    ),
    max_leaves=8,
)
factor_lists = st.lists(st.sampled_from([1, 2, 3, 4, "n", "k"]), max_size=5)
randoms = st.randoms(use_true_random=False)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def plain(tree, point):
    if isinstance(tree, tuple):
        return PLAIN[tree[0]](plain(tree[1], point), plain(tree[2], point))
    return point.get(tree, tree)


def build(tree):
    return expr.from_size(tree, VARIABLES)


def values(expression):
    size = expr.to_size(expression)
    return [evaluate(size, point) for point in POINTS]


@seeded
@given(trees)
def test_the_normal_form_has_the_value_and_the_bounds_of_the_original(tree):
    expression, expected = build(tree), [plain(tree, point) for point in POINTS]
    assert values(expression) == expected
    assert expression.interval[0] <= min(expected) and max(expected) <= expression.interval[1]
    assert all(math.gcd(value, expression.content) == expression.content for value in expected)
    assert values(build(expr.to_size(expression))) == expected


roundings = st.sampled_from(list(ROUNDINGS))
reals = st.recursive(
    st.sampled_from(["n", "k", 3, -2, ("ldexp", 6305039478318694, -53), ("+", "n", -3)]),
    lambda inner: st.tuples(st.sampled_from(["fadd", "fmul", "fdiv", "fmin", "fmax"]), inner, inner),
    max_leaves=4,
)


@seeded
@given(roundings, reals)
def test_a_rounded_float_keeps_its_value_and_stays_within_its_bounds(rounding, real):
    expression = build((rounding, real))
    for point in POINTS:
        with contextlib.suppress(ZeroDivisionError):
            if (expected := evaluate((rounding, real), point)) in INT32:
                assert evaluate(expr.to_size(expression), point) == expected
                assert expression.interval[0] <= expected <= expression.interval[1]


@seeded
@given(trees)
def test_no_false_bound_is_proved(tree):
    expected = [plain(tree, point) for point in POINTS]
    assert not expr.is_nonnegative(build(tree) - min(expected) - 1)
    assert not expr.is_nonnegative(max(expected) - 1 - build(tree))


@seeded
@given(trees, trees)
def test_substituting_is_evaluating(tree, inner):
    (atom,) = VARIABLES["j"].variables
    expected = [plain(tree, point | {"j": plain(inner, point) % 4}) for point in POINTS]
    assert values(build(tree).substitute({atom: build(inner) % 4})) == expected


@seeded
@given(trees, divisors)
def test_a_confined_position_is_inside_and_its_conditions_say_whether_it_moved(tree, extent):
    position, conditions = confine(build(tree), build(extent))
    for point, found, *slacks in zip(POINTS, values(position), *map(values, conditions), strict=True):
        wanted, limit = plain(tree, point), plain(extent, point)
        assert 0 <= found < limit
        assert (min(slacks) >= 0) == (0 <= wanted < limit) == (found == wanted)


@seeded
@given(factor_lists, randoms)
def test_a_reshape_keeps_the_place_of_an_element(factors, random):
    def regroup():
        order = random.sample(factors, len(factors)) if random.random() < 0.3 else factors
        cuts = sorted(random.choices(range(len(order) + 1), k=random.randint(0, 3)))
        return tuple(expr.product(map(build, order[a:b])) for a, b in itertools.pairwise([0, *cuts, None]))

    shape, into = regroup(), regroup()
    flat = build(("+", ("*", 7, "i"), ("+", "j", "k"))) % expr.product(shape)
    index = reshape(expr.delinearize(flat, shape), shape, into)
    assert values(expr.linearize(index, into)) == values(flat)
    for position, extent in zip(index, into, strict=True):
        assert min(values(position)) >= 0 and min(values(extent - position)) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("law", "strategies"),
    [
        (test_the_normal_form_has_the_value_and_the_bounds_of_the_original, [trees]),
        (test_a_rounded_float_keeps_its_value_and_stays_within_its_bounds, [roundings, reals]),
        (test_no_false_bound_is_proved, [trees]),
        (test_substituting_is_evaluating, [trees, trees]),
        (test_a_confined_position_is_inside_and_its_conditions_say_whether_it_moved, [trees, divisors]),
        (test_a_reshape_keeps_the_place_of_an_element, [factor_lists, randoms]),
    ],
)
def test_with_many_more_examples(law, strategies):
    @settings(seeded, max_examples=600)
    @given(st.tuples(*strategies))
    def check(arguments):
        law.hypothesis.inner_test(*arguments)

    check()


def test_an_index_that_is_split_and_joined_cancels():
    shape = (Expr.of(3), N, Expr.of(8))
    flat = variable("flat", 0, expr.product(shape) - 1)
    assert expr.linearize(expr.delinearize(flat, shape), shape) == flat


def test_bounds_may_be_symbolic():
    i, j = VARIABLES["i"], VARIABLES["j"]
    assert (i * 4 + j) // (N * 4) == 0
    assert (j * N + i) % N == i
    assert expr.minimum(i, N) == i
