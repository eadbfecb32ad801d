"""Which of eager's intermediates each launch should have computed, and whether it did."""

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.symbols import Shape
from xpuc.format.weights import same_values
from xpuc.tools.verify.differences import Difference, Tolerance, agrees, compare, is_float, mismatches
from xpuc.tools.verify.intermediates import Intermediate, Operation
from xpuc.tools.verify.stepping import LaunchRun, Written

_NEIGHBOURS = 16
_SAMPLES = 64
_SAMPLED_MISMATCHES = 0.25
"""If more than this share of a sample is wrong, the whole tensor is not compared."""


@dataclass
class Match:
    """A launch with neither `agrees` nor a `difference` has a result that eager never computes."""

    values: list[Intermediate] = field(default_factory=list)
    """What its results are, or should be."""
    agrees: bool = False
    difference: Difference | None = None
    operations: list[Operation] = field(default_factory=list)
    """The operations that lead from the results of the launches that it reads to `values`."""


def match_launches(
    runs: Sequence[LaunchRun], operations: Sequence[Operation], tolerance: Tolerance
) -> dict[LaunchRun, Match]:
    matcher = _Matcher(operations, tolerance)
    for run in runs:
        matcher.matches[run] = matcher.match(run)
    return matcher.matches


def is_comparable(result: Array, expected: Array) -> bool:
    """A kernel may hold a tensor under another shape, and a float in another precision."""
    floats = is_float(result), is_float(expected)
    same_type = all(floats) if any(floats) else result.itemsize == expected.itemsize
    return same_type and result.size == expected.size


def as_expected(result: Array, expected: Array) -> Array:
    """A comparable result in eager's shape, and unsigned where eager's is."""
    return (result if is_float(result) else result.view(expected.dtype)).reshape(expected.shape)


class _Matcher:
    def __init__(self, operations: Sequence[Operation], tolerance: Tolerance) -> None:
        self._operations, self._tolerance = operations, tolerance
        self._known_holders: dict[Operation, set[Operation]] = {}
        self.matches: dict[LaunchRun, Match] = {}

    def match(self, run: LaunchRun) -> Match:
        starts = self._starts(run)
        # Row-major copies, so that each of eager's shapes is a view of them.
        results = [Written(each.array.ravel(), each.is_partial) for each in run.results if each.array.size]
        found = [self._find(each.array, run.launch.operators, starts) for each in results]
        values = [value for value in found if value is not None]
        if len(values) == len(results):
            is_partial = any(each.is_partial for each in results)
            skipped = set() if is_partial else self._skipped(run, values, starts)
            if not skipped or any(self._find(each.array, skipped, starts) for each in results):
                return Match(values, True, operations=_region(run, values, starts))
            values, found = [], [None] * len(results)

        match = Match(values)
        for result, value in zip(results, found, strict=True):
            if value is None and (expected := self._expected(run, result.array, starts)):
                match.values.append(expected)
                match.difference = match.difference or self._difference(result, expected)
        match.operations = _region(run, match.values, starts)
        return match

    def _starts(self, run: LaunchRun) -> set[Operation]:
        """The operations whose values it reads, looking through launches that match none."""
        starts: set[Operation] = set()
        pending, seen = list(run.parents), set(run.parents)
        while pending:
            parent = pending.pop()
            starts.update(*(self._holders(value.operation) for value in self.matches[parent].values))
            if not self.matches[parent].values:
                pending += set(parent.parents) - seen
                seen.update(parent.parents)
        return starts

    def _holders(self, maker: Operation) -> set[Operation]:
        """`maker`, and those that hand its result on unchanged, as dropout does or a multiplication by 1."""
        if maker not in self._known_holders:
            found, pending = {maker}, [maker]
            while pending:
                users = {user for user in pending.pop().users if _hands_on(user, maker)} - found
                found |= users
                pending += users
            self._known_holders[maker] = found
        return self._known_holders[maker]

    def _candidates(
        self, result: Array, operators: Collection[str], starts: set[Operation]
    ) -> Iterator[Intermediate]:
        first = min((each.place for each in starts), default=0)
        for operation in (*self._operations[first:], *self._operations[:first]):
            if operation.operator in operators or not (operators and operation.operator):
                yield from (each for each in operation.values if is_comparable(result, each.array))

    def _find(self, result: Array, operators: Collection[str], starts: set[Operation]) -> Intermediate | None:
        """The first value that it equals, unless one soon after is nearer, as after a small residual."""
        candidates = self._candidates(result, operators, starts)
        first = next((value for value in candidates if self._holds(result, value)), None)
        if first is None:
            return None
        nearest = _nearest(result, (first, *itertools.islice(candidates, _NEIGHBOURS)))
        return nearest if nearest is first or self._holds(result, nearest) else first

    def _holds(self, result: Array, value: Intermediate) -> bool:
        """A sample rules out most values quickly."""
        if mismatches(*_sampled(result, value), self._tolerance, value.scale).mean() > _SAMPLED_MISMATCHES:
            return False
        return agrees(as_expected(result, value.array), value.array, self._tolerance)

    def _skipped(self, run: LaunchRun, values: Sequence[Intermediate], starts: set[Operation]) -> set[str]:
        """Operators of the launch that eager applies only after these values, as if it had stopped short."""
        ends = [value.operation for value in values]
        done = {each.operator for each in _ancestors(ends, starts, None)}
        following = {user.operator for end in ends for user in end.users if not user.is_view}
        return following.intersection(run.launch.operators) - done

    def _expected(self, run: LaunchRun, result: Array, starts: set[Operation]) -> Intermediate | None:
        """What a wrong result should have been: of the comparable values that follow from what the launch
        reads, the first that takes the most of its operators."""
        operators = set(run.launch.operators)
        taken = {value.operation for match in self.matches.values() for value in match.values} - starts
        candidates: dict[Operation, list[Intermediate]] = {}
        for value in self._candidates(result, operators, starts):
            if value.operation not in taken:
                candidates.setdefault(value.operation, []).append(value)

        def fit(operation: Operation) -> tuple[bool, int, bool]:
            region = _ancestors([operation], starts - {operation}, operators)
            covered = {each.operator for each in region - starts} & operators
            return not region.isdisjoint(starts), len(covered), operation not in starts

        best = max(candidates, key=fit, default=None)
        if best is None or (starts and not fit(best)[0]):
            return None
        return _nearest(result, candidates[best])

    def _difference(self, result: Written, value: Intermediate) -> Difference | None:
        """None too for a partial result, if eager has only the operator's finished one to compare with."""
        operation = value.operation
        inner = (each for each in operation.values if each.is_inner and each.array.size == value.array.size)
        if result.is_partial and not operation.is_view and not any(inner):
            return None
        difference = compare(as_expected(result.array, value.array), value.array, self._tolerance)
        return difference if difference.mismatches else None


def _nearest(result: Array, values: Iterable[Intermediate]) -> Intermediate:
    def distance(value: Intermediate) -> float:
        with np.errstate(all="ignore"):
            ours, theirs = (each.astype(np.float64) for each in _sampled(result, value))
            ratios = np.fmin(np.abs(ours - theirs) / (np.abs(theirs) + value.scale), 1)
        return float(np.where(ours == theirs, 0, ratios).mean())

    return min(values, key=distance)


def _sampled(result: Array, value: Intermediate) -> tuple[Array, Array]:
    """The same few elements of both."""
    expected = np.atleast_1d(value.array)
    at = _sample(expected.shape)
    return as_expected(result, expected)[at], expected[at]


@functools.lru_cache(maxsize=256)
def _sample(shape: Shape) -> tuple[Array, ...]:
    return np.unravel_index(np.random.default_rng(0).integers(math.prod(shape), size=_SAMPLES), shape)


def _hands_on(user: Operation, maker: Operation) -> bool:
    """Only results count: a launch may be nearest to an inner value that merely rounds differently."""
    given, made = ([each.array for each in op.values if not each.is_inner] for op in (maker, user))
    return any(a.size == b.size and same_values(a.ravel(), b.ravel()) for a in given for b in made)


def _region(run: LaunchRun, values: Iterable[Intermediate], starts: set[Operation]) -> list[Operation]:
    ends, operators = {value.operation for value in values}, run.launch.operators
    inside = _ancestors(ends, starts, operators) - (starts - ends)
    return sorted((each for each in inside if each.operator in operators), key=lambda each: each.place)


def _ancestors(
    ends: Iterable[Operation], starts: set[Operation], operators: Collection[str] | None
) -> set[Operation]:
    """`ends` and the operations that lead to them, back to `starts`.

    If `operators` is given, the search passes only through those and through views.
    """
    found = set(ends)
    pending = list(found - starts)
    while pending:
        for operand in set(pending.pop().operands) - found:
            if operand in starts:
                found.add(operand)
            elif operators is None or operand.operator in operators or operand.is_view:
                found.add(operand)
                pending.append(operand)
    return found
