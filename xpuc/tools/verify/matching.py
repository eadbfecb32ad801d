"""Which of eager's values each launch should have computed, and whether it did."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from xpuc.format.dtypes import HostBytes
from xpuc.format.weights import same_values
from xpuc.tools.verify.differences import Difference
from xpuc.tools.verify.intermediates import Operation, Value
from xpuc.tools.verify.layouts import Reader
from xpuc.tools.verify.stepping import Step

_NEIGHBOURS = 16


@dataclass
class Match:
    """A launch with neither `agrees` nor a `difference` has a result that eager never computes."""

    values: list[Value] = field(default_factory=list)
    """What its results are, or should be."""
    agrees: bool = False
    difference: Difference | None = None
    operations: list[Operation] = field(default_factory=list)
    """What goes into `values`, since the launches that it reads."""


def match_steps(steps: Sequence[Step], operations: Sequence[Operation], reader: Reader) -> dict[Step, Match]:
    matcher = _Matcher(operations, reader)
    for step in steps:
        matcher.matches[step] = matcher.match(step)
    for step in steps:
        for parent in step.parents:
            if _ends_unseen(matcher.matches[parent], step, matcher.matches[step]):
                matcher.matches[parent].difference = None
    return matcher.matches


def _ends_unseen(match: Match, reader: Step, readers: Match) -> bool:
    """Whether it was held to an operator's result, though it is its reader that finishes that operator."""
    if not (match.difference and readers.values):
        return False
    for value in match.values:
        operation, size = value.operation, value.array.size
        others = {each.operator for each in readers.operations if each is not operation}
        is_split = operation.operator in set(reader.launch.operators) - others and not operation.is_view
        if is_split and not any(each.is_inner and each.array.size == size for each in operation.values):
            return True
    return False


class _Matcher:
    def __init__(self, operations: Sequence[Operation], reader: Reader) -> None:
        self._operations, self._reader = operations, reader
        self._known_holders: dict[Operation, set[Operation]] = {}
        self.matches: dict[Step, Match] = {}

    def match(self, step: Step) -> Match:
        starts = self._starts(step)
        results = [data for data in step.results.values() if data.size]
        found = [self._find(data, step.launch.operators, starts) for data in results]
        values = [value for value in found if value is not None]
        if len(values) == len(results):
            skipped = self._skipped(step, values, starts)
            if not skipped or any(self._find(data, skipped, starts) for data in results):
                return Match(values, True, operations=_region(step, values, starts))
            values, found = [], [None] * len(results)

        match = Match(values)
        for data, value in zip(results, found, strict=True):
            if value is None and (nearest := self._expected(step, data, starts)):
                match.values.append(nearest[0])
                if match.difference is None and nearest[1].mismatches:
                    match.difference = nearest[1]
        match.operations = _region(step, match.values, starts)
        return match

    def _starts(self, step: Step) -> set[Operation]:
        """The operations whose values it reads, through launches that have none."""
        starts: set[Operation] = set()
        pending, seen = list(step.parents), set(step.parents)
        while pending:
            parent = pending.pop()
            starts.update(*(self._holders(value.operation) for value in self.matches[parent].values))
            if not self.matches[parent].values:
                pending += set(parent.parents) - seen
                seen.update(parent.parents)
        return starts

    def _holders(self, maker: Operation) -> set[Operation]:
        """It, and those that hand its result on unchanged, as dropout does or a product with ones."""
        if maker not in self._known_holders:
            found, pending = {maker}, [maker]
            while pending:
                users = {user for user in pending.pop().users if _hands_on(user, maker)} - found
                found |= users
                pending += users
            self._known_holders[maker] = found
        return self._known_holders[maker]

    def _candidates(
        self, data: HostBytes, operators: Collection[str], starts: set[Operation]
    ) -> Iterator[Value]:
        first = min((each.place for each in starts), default=0)
        for operation in (*self._operations[first:], *self._operations[:first]):
            if operation.operator in operators or not (operators and operation.operator):
                yield from (each for each in operation.values if self._reader.fits(data, each))

    def _find(self, data: HostBytes, operators: Collection[str], starts: set[Operation]) -> Value | None:
        """The first value that it holds, unless one soon after is nearer, as after a small residual."""
        candidates, reader = self._candidates(data, operators, starts), self._reader
        first = next((value for value in candidates if reader.holds(data, value)), None)
        if first is None:
            return None
        nearest = min((first, *itertools.islice(candidates, _NEIGHBOURS)), key=partial(reader.distance, data))
        return nearest if nearest is first or reader.holds(data, nearest) else first

    def _skipped(self, step: Step, values: Sequence[Value], starts: set[Operation]) -> set[str]:
        """Operators of the launch that eager applies only after these values, as if it had stopped short."""
        ends = [value.operation for value in values]
        done = {each.operator for each in _ancestors(ends, starts, None)}
        following = {user.operator for end in ends for user in end.users if not user.is_view}
        return following.intersection(step.launch.operators) - done

    def _expected(
        self, step: Step, data: HostBytes, starts: set[Operation]
    ) -> tuple[Value, Difference] | None:
        """The first value of that size to follow from what the launch reads by the most of its operators."""
        operators = set(step.launch.operators)
        taken = {value.operation for match in self.matches.values() for value in match.values} - starts
        candidates: dict[Operation, list[Value]] = {}
        for value in self._candidates(data, operators, starts):
            if value.operation not in taken:
                candidates.setdefault(value.operation, []).append(value)

        def fit(operation: Operation) -> tuple[bool, int, bool]:
            region = _ancestors([operation], starts - {operation}, operators)
            covered = {each.operator for each in region - starts} & operators
            return not region.isdisjoint(starts), len(covered), operation not in starts

        best = max(candidates, key=fit, default=None)
        if best is None or (starts and not fit(best)[0]):
            return None
        value = min(candidates[best], key=partial(self._reader.distance, data))
        return value, self._reader.difference(data, value)


def _hands_on(user: Operation, maker: Operation) -> bool:
    """Results are compared, since a launch may be nearest to an inner value that only rounds differently."""
    given, made = ([each.array for each in op.values if not each.is_inner] for op in (maker, user))
    return any(a.size == b.size and same_values(a.ravel(), b.ravel()) for a in given for b in made)


def _region(step: Step, values: Iterable[Value], starts: set[Operation]) -> list[Operation]:
    ends, operators = {value.operation for value in values}, step.launch.operators
    inside = _ancestors(ends, starts, operators) - (starts - ends)
    return sorted((each for each in inside if each.operator in operators), key=lambda each: each.place)


def _ancestors(
    ends: Iterable[Operation], starts: set[Operation], operators: Collection[str] | None
) -> set[Operation]:
    """`ends` and what leads to them, back to `starts`, and through views and `operators` alone if given."""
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
