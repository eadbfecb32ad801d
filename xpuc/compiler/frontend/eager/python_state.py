"""Refusing a model whose result depends on Python state that its calls change, or on a draw or a clock.

Capture records one call, so every compiled call starts from the Python state of the first. That suits a table
that is built on first use, or a count that nothing reads. Two tests tell those from real state:

- A second call must compute the same from the state that the first one left as from the state that it found.
- Whatever goes on changing, or holds a dynamic size, is replaced by an unknown value. The call must still
  compute the same, whichever way it branches on that value.
"""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
from torch import Generator, Tensor

from xpuc.compiler.frontend.capture.interception import replacing
from xpuc.compiler.frontend.eager.dry_run import CallRecord, DryRun, EagerCall
from xpuc.compiler.frontend.eager.snapshots import Place, differing_places
from xpuc.compiler.frontend.eager.stand_ins import Unknown, UnknownsLog, builtins_taking_unknowns, stand_in
from xpuc.support.errors import XpucError
from xpuc.support.sites import Site
from xpuc.support.wording import list_some

MOST_PROBES = 24
_WARM_UP = "call the model before compiling it, if that changes only once"


def refuse_python_state(dry_run: DryRun) -> None:
    for writer, first in dry_run.firsts.values():
        if first.changes or dry_run.snapshot.unrepeatable or dry_run.sizes:
            _check_calls_after(writer, first, dry_run)


def refuse_kept_sizes(dry_run: DryRun) -> None:
    """Repeats the check for Python state, if export has left a dynamic size in a variable."""
    if dry_run.sizes:
        refuse_python_state(dry_run)


def _check_calls_after(writer: EagerCall, first: CallRecord, dry_run: DryRun) -> None:
    as_left = partial(dry_run.snapshot.restore, first.changes)
    second = dry_run.run(writer, first, as_left)
    same = partial(_same, first.memory | second.memory)
    changed = differing_places(first.changes, second.changes, same)
    # What is drawn from one of PyTorch's generators is drawn on the device.
    moving = [place for place in changed if not isinstance(place.get(), Generator)]
    dry_run.moving += moving
    moving += [*dry_run.snapshot.unrepeatable, *dry_run.sizes]
    for reader, _ in dry_run.firsts.values():
        compiled = dry_run.run(reader, first)
        eager = second if reader is writer else dry_run.run(reader, first, as_left)
        if moving:
            _probe(reader, first, eager, moving, dry_run)
        if not eager.computes_as(compiled):
            names = dict.fromkeys(place.name for place in differing_places({}, first.changes, same))
            raise _state_error(writer, first, list(names), _parting_site(eager, compiled))


def _probe(
    call: EagerCall, first: CallRecord, eager: CallRecord, moving: Sequence[Place], dry_run: DryRun
) -> None:
    # A cache that misses may read again what the first call read to fill it.
    eager = replace(eager, scalars=eager.scalars | first.scalars)
    unknown = dict.fromkeys(moving)
    plans: list[Mapping[str, bool]] = [{}]
    for count in itertools.count(1):
        probe = UnknownsLog(plans.pop())
        with builtins_taking_unknowns(), _unknown_items(probe, eager, moving[0].name, dry_run):
            outcome = dry_run.run(call, first, partial(_hide, list(unknown), first, probe, dry_run))
        if probe.is_stuck or not outcome.computes_as(eager) or count == MOST_PROBES:
            if not probe.uses:
                raise _state_error(
                    call, first, [place.name for place in moving], _parting_site(outcome, eager)
                )
            raise _use_error(call, first, *probe.last_use())
        same = partial(_same, eager.memory | outcome.memory)
        if reached := set(differing_places(eager.changes, outcome.changes, same)) - set(unknown):
            unknown |= dict.fromkeys(reached)
            plans = [{}]
        else:
            plans += probe.other_answers()
        if not plans:
            return


def _unknown_items(
    probe: UnknownsLog, eager: CallRecord, name: str, dry_run: DryRun
) -> AbstractContextManager[None]:
    """What `item()` reads only on another branch is unknown too. It may be logged, but decide nothing."""
    read = Tensor.item

    def item(tensor: Tensor) -> Any:
        scalars = dry_run.numbering.scalars
        known = scalars | eager.scalars
        value = read(tensor)
        if scalars <= known:
            return value
        scalars &= known
        return Unknown(probe, name, is_drawn=False)

    return replacing(Tensor, "item", item)


def _hide(places: Sequence[Place], first: CallRecord, probe: UnknownsLog, dry_run: DryRun) -> None:
    dry_run.snapshot.restore(first.changes)
    for place in places:
        if place.can_be_set():
            place.set(stand_in(probe, place.name, place.get()))


def _same(memory: Mapping[Any, int], a: Any, b: Any) -> bool:
    """Whether two objects hold the same value, as far as that can be told."""
    if a is b or type(a) is not type(b) or isinstance(a, Unknown):
        return a is b
    if isinstance(a, Tensor):
        held = [(memory.get(x.untyped_storage(), x.data_ptr()), x.shape, x.storage_offset()) for x in (a, b)]
        return held[0] == held[1]
    if isinstance(a, dict):
        return _same(memory, list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(partial(_same, memory), a, b))
    if isinstance(a, np.ndarray | np.generic):
        return bool(a.shape == b.shape and a.tobytes() == b.tobytes())
    return isinstance(a, Number | str | bytes | set | frozenset | range | slice) and bool(a == b)


def _parting_site(a: CallRecord, b: CallRecord) -> Site:
    """The first line that computes something in only one of two calls."""
    sites = (site for x, y in ((a, b), (b, a)) for number, site in x.sites.items() if number not in y.sites)
    return next(sites, Site())


def _use_error(call: EagerCall, first: CallRecord, unknown: Unknown, site: Site) -> XpucError:
    if unknown.is_drawn_:
        return draw_error(call.culprit, unknown, site)
    return _state_error(call, first, [unknown.name_], site)


def draw_error(culprit: str, unknown: Unknown, site: Site) -> XpucError:
    return XpucError(
        f"{culprit} depends on {unknown.name_}{site.at}, which gives another value in "
        "each call; Python runs only while compiling, so a compiled model would keep the first",
        site.hint(
            "draw with torch.rand or torch.randn and choose with torch.where, or make the value an input"
        ),
    )


def _state_error(call: EagerCall, first: CallRecord, names: Sequence[str], site: Site) -> XpucError:
    for holder, contents in first.changes.items():
        if isinstance(holder.subject, Tensor) and contents != holder.first and holder.name in names:
            return XpucError(
                f"{call.culprit} changes {holder.name} in a call by assigning to its .data or resizing it, "
                f"which cannot be captured, and a later call depends on that{site.at}",
                site.hint("give register_buffer a tensor that keeps its shape and dtype", _WARM_UP),
            )
    return XpucError(
        f"{call.culprit} changes {list_some(names) or 'Python state'} in a call, and a later one depends on "
        f"that{site.at}; a compiled model keeps only parameters and buffers between calls, "
        "each in its first shape and dtype",
        site.hint(
            "give register_buffer a tensor of its full size, or make it an input and a result", _WARM_UP
        ),
    )
