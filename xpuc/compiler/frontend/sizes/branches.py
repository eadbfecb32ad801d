"""Proving that a branch on a size of 1 makes no difference, as `is_causal = length > 1 and ...` often does.

The model is exported again, on the same symbolic tensors, while its comparisons come out as they would with
some sizes at 1. If it gives the same graph, that graph also serves all sizes that give those answers.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import sympy
from torch._dynamo.exc import UserError
from torch.export import ExportedProgram

from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.compiler.frontend.sizes.assumptions import (
    Assumptions,
    noted_assumptions,
    pretended_sizes,
    shape_env_of,
)
from xpuc.compiler.frontend.sizes.checks import guards_of, is_binding
from xpuc.compiler.frontend.sizes.graph_equality import are_same_graphs
from xpuc.compiler.frontend.sizes.symbols import Symbols, at_one

_MOST_EXPORTS = 7
"""Enough for all combinations of three symbols. Branches that are left untried stay refused."""


def compare_branches(
    program: ExportedProgram, symbols: Symbols, export: Callable[[], ExportedProgram]
) -> None:
    """Widens the program's noted branches by the other paths through the model that give the same graph."""
    noted = noted_assumptions(program)
    assert noted is not None
    noted.branches = {each: why for each, why in noted.branches.items() if is_binding(each, symbols)}
    paths = []
    for ones in itertools.islice(_cases(noted, symbols), _MOST_EXPORTS):
        token = pretended_sizes.set(_sizes(program, ones))
        try:
            other = export()
            if are_same_graphs(program, other, ones):
                paths.append(_path(other, program, ones, symbols))
        except Exception as error:  # The model is the user's code, and may fail in any way.
            _note_failure(noted, ones, error.__cause__ or error)
        finally:
            pretended_sizes.reset(token)
    noted.branches = {
        sympy.Or(condition, *paths): reason
        for condition, reason in noted.branches.items()
        if condition not in noted.requirements
    }


def _note_failure(noted: Assumptions, ones: Sequence[sympy.Symbol], error: BaseException) -> None:
    """Sizes at which the model raises an error need no graph, and so are no reason to refuse a range."""
    if not isinstance(error, UserError):  # That is export's own, about the declared ranges.
        for condition, reason in noted.branches.items():
            if at_one(condition, ones) is sympy.false:
                noted.requirements[condition] = f"{reason}: {summary_of(error)}"


def _cases(noted: Assumptions, symbols: Symbols) -> Iterator[Sequence[sympy.Symbol]]:
    """The sets of symbols that change a branch by being 1."""
    candidates = symbols.may_be_one(sympy.Tuple(*noted.branches))
    for count in range(1, len(candidates) + 1):
        for ones in itertools.combinations(candidates, count):
            if any(at_one(condition, ones) is sympy.false for condition in noted.branches):
                yield ones


def _sizes(program: ExportedProgram, ones: Sequence[sympy.Symbol]) -> dict[sympy.Symbol, sympy.Integer]:
    """Also for the symbols that tracing will find to be equal to others. Each export names them alike."""
    shape_env = shape_env_of(program)
    assert shape_env is not None
    example = shape_env.backed_var_to_val
    sizes = example | dict.fromkeys(ones, sympy.S.One)
    return {symbol: shape_env.replace(symbol).xreplace(sizes) for symbol in example}


def _path(
    other: ExportedProgram, program: ExportedProgram, ones: Sequence[sympy.Symbol], symbols: Symbols
) -> sympy.Basic:
    """The condition under which the model runs as it did for `other`."""
    noted = noted_assumptions(other)
    assert noted is not None
    # A guard of both exports is checked for all sizes.
    guards = set(guards_of(other)) - set(guards_of(program))
    conditions = [
        at_one(each, ones) for each in (*noted.branches, *noted.squeezes, *noted.requirements, *guards)
    ]
    binding = [each for each in conditions if is_binding(each, symbols)]
    return sympy.And(*(sympy.Eq(symbol, 1) for symbol in ones), *binding)
