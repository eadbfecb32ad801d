"""Exporting a model once for each way that its Python code can go."""

import contextlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.nn.modules import rnn

from xpuc.compiler.frontend.capture.interception import replacing, site_of
from xpuc.compiler.frontend.capture.sources import site_of_exception, summary_of
from xpuc.compiler.frontend.graphs import calls_in
from xpuc.compiler.frontend.paths.any_size import AnySize
from xpuc.compiler.frontend.paths.conversions import converts_with_builtin, reading_numbers
from xpuc.compiler.frontend.paths.empty_axes import with_unknown_extents
from xpuc.compiler.frontend.paths.join import Path, join
from xpuc.compiler.frontend.paths.loops import Body, BodyNeeded, bodies, revised_bodies
from xpuc.compiler.frontend.paths.oracle import MOST_PATHS, Key, Oracle
from xpuc.compiler.frontend.paths.raising import is_models_own, original
from xpuc.compiler.frontend.paths.reads import ValueReads
from xpuc.compiler.frontend.paths.sequences import Sequences
from xpuc.compiler.frontend.paths.squeezes import with_right_ranks
from xpuc.compiler.frontend.paths.text import leaving_gaps_in_text
from xpuc.compiler.frontend.sizes.ranges import Axis, note_empty_axes
from xpuc.support.errors import XpucError
from xpuc.support.sites import Site
from xpuc.support.wording import list_some

Watcher: TypeAlias = Callable[[], contextlib.AbstractContextManager[Callable[[], None]]]
"""Makes a context for one export, which gives a function to call at each fork."""


def export_paths(
    model: object,
    export: Callable[[], ExportedProgram],
    empty_axes: Collection[Axis] = (),
    watcher: Watcher = lambda: contextlib.nullcontext(lambda: None),
) -> ExportedProgram:
    """`export` exports the model, and leaves it as it was."""
    if not isinstance(model, nn.Module):
        return export()
    program = with_right_ranks(lambda each: _explore(model, each, empty_axes, watcher), export)
    note_empty_axes(program, empty_axes)
    return program


def _explore(
    model: nn.Module, export: Callable[[], ExportedProgram], empty_axes: Collection[Axis], watcher: Watcher
) -> ExportedProgram:
    paths: list[Path] = []
    errors: list[Exception] = []
    plans: list[Mapping[Key, bool]] = [{}]
    converting = [vars(rnn)]  # Its layers take `int(batch_sizes[0])`.
    known: dict[Hashable, Body | Exception] = {}
    while plans:
        oracle, token = Oracle(plan := plans.pop()), bodies.set(known)
        try:
            with (
                watcher() as oracle.at_fork,
                _following(oracle, model, empty_axes),
                reading_numbers(converting),
                _noting_seeds() as seeds,
            ):
                program = export()
        except Exception as error:
            if isinstance(needed := original(error), BodyNeeded):
                known[needed.key] = _export_body(needed)
            elif (reader := oracle.number_reader) and converts_with_builtin(reader, converting):
                converting.append(reader.f_globals)
            else:
                paths.append(Path(oracle.forks, _as_message(error, oracle)))
                errors.append(error)
                plans += _other_plans(plan, oracle)
                continue
            plans.append(plan)
            continue
        finally:
            bodies.reset(token)
            if oracle.error:
                raise oracle.error from None
        if revised := revised_bodies(program):
            known |= revised
            paths, errors, plans = [], [], [{}]
            continue
        if not oracle.has_markers:
            return program
        _refuse_seeded_draws(program, seeds)
        paths.append(Path(oracle.forks, program))
        plans += _other_plans(plan, oracle)
        _limit(paths)
    if len(errors) == len(paths):
        raise errors[0]
    return join(paths)


def _export_body(needed: BodyNeeded) -> Body | Exception:
    try:
        return needed.export(export_paths)
    except XpucError as error:
        return cause if isinstance(cause := original(error), Exception) else error


@contextlib.contextmanager
def _following(oracle: Oracle, model: nn.Module, empty_axes: Collection[Axis]) -> Iterator[None]:
    reads = ValueReads(oracle)

    def begin(_: nn.Module, *arguments: Any) -> Any:
        if site_of(sys._getframe()):  # The model calls itself.
            return None
        oracle.begin_call()
        reads.begin_call()
        return with_unknown_extents(arguments, empty_axes)

    hooks, with_kwargs = model._forward_pre_hooks, model._forward_pre_hooks_with_kwargs
    with (
        replacing(model, "_forward_pre_hooks", OrderedDict({id(begin): begin, **hooks})),
        replacing(model, "_forward_pre_hooks_with_kwargs", OrderedDict({id(begin): True, **with_kwargs})),
        oracle.answering(),
        reads,
        Sequences(),
        AnySize(),
        leaving_gaps_in_text(),
    ):
        yield


@contextlib.contextmanager
def _noting_seeds() -> Iterator[list[Site]]:
    """The call in PyTorch shows only those on the example's path."""
    sites, seed = list[Site](), torch.manual_seed

    def noting(number: int) -> torch.Generator:
        sites.append(site_of(sys._getframe()))
        return seed(number)

    with replacing(torch, "manual_seed", noting), replacing(torch.random, "manual_seed", noting):
        yield sites


def _refuse_seeded_draws(program: ExportedProgram, seeds: list[Site]) -> None:
    tags = (getattr(node.target, "tags", ()) for node in calls_in(program.graph_module))
    if any(seeds) and any(torch.Tag.nondeterministic_seeded in each for each in tags):
        raise XpucError(
            f"the model seeds the generator{seeds[0].at} and draws, and a compiled call would draw anew",
            seeds[0].hint("draw once in __init__ and keep that in a buffer, or leave the seed out"),
        )


def _as_message(error: Exception, oracle: Oracle) -> str:
    """For the check that takes the path's place. An error that a call in PyTorch might not raise goes on."""
    cause = original(error)
    if not oracle.forks or not is_models_own(cause):
        raise error
    site = site_of_exception(cause)
    return f"{summary_of(cause)}{site and ', at '}{site}"


def _other_plans(plan: Mapping[Key, bool], oracle: Oracle) -> Iterator[dict[Key, bool]]:
    answers: dict[Key, bool] = {}
    for fork in oracle.forks:
        if fork.key not in plan:
            yield answers | {fork.key: not fork.answer}
        answers[fork.key] = fork.answer
    if list(answers)[: len(plan)] != list(plan):
        raise XpucError(
            "the model went another way when it was exported a second time with the same answers",
            "look for Python state that a call changes, or for a draw from Python's or NumPy's generator",
        )


def _limit(paths: list[Path]) -> None:
    if sum(isinstance(path.outcome, ExportedProgram) for path in paths) > MOST_PATHS:
        sites = list(dict.fromkeys(fork.site for path in paths for fork in path.forks))
        raise XpucError(
            f"the model has more than {MOST_PATHS} paths through its branches on data, at {list_some(sites)}",
            sites[-1].hint(
                "write some with torch.where or torch.cond, since each `if` in a row doubles the paths"
            ),
        )
