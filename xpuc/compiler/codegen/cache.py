"""Kernels that come out the same for several targets are generated once."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import cast

from xpuc.compiler.codegen.generate import Generated, generate
from xpuc.ir.dispatches import Dispatch
from xpuc.targets.profiles import Target
from xpuc.targets.tuning import SHIPPED_TUNING, Tuning, merged, read_tuning

_USEFUL_LOCAL_MEMORY = 64 * 2**10
"""A larger work-group would have a core to itself. Hiding the rest lets GPUs with more share kernels."""


class KernelCache:
    """A kernel depends on its dispatch's text, its tuning, and the fields of the profile that it read."""

    def __init__(self, tuning: Tuning, *, keep_text: bool = False) -> None:
        self._tuning, self._keep_text = merged(read_tuning(SHIPPED_TUNING), tuning), keep_text
        self._known: dict[str, list[tuple[dict[str, object], str | None, Generated]]] = defaultdict(list)

    def find(self, text: str, target: Target) -> Generated | None:
        profile = _as_schedules_see(target)
        for fields, preferred, generated in self._known[text]:
            is_tuned_alike = preferred == self._preferred(generated, target)
            if is_tuned_alike and all(getattr(profile, name) == value for name, value in fields.items()):
                return generated
        return None

    def generate(self, text: str, dispatch: Dispatch, target: Target) -> Generated:
        watched, prefer = _Watched(_as_schedules_see(target)), partial(self._tile, target)
        generated = generate(dispatch, cast(Target, watched), prefer, keep_text=self._keep_text)
        self._known[text].append((watched.fields_read, self._preferred(generated, target), generated))
        return generated

    def _tile(self, target: Target, problem: str) -> str | None:
        return self._tuning.get(problem, {}).get(target.name)

    def _preferred(self, generated: Generated, target: Target) -> str | None:
        return self._tile(target, generated.choice.problem) if generated.choice else None


def generate_with(tile: str, dispatch: Dispatch, target: Target) -> Generated:
    """A kernel to try, which nothing shares."""
    return generate(dispatch, _as_schedules_see(target), lambda _: tile)


def _as_schedules_see(target: Target) -> Target:
    return replace(target, local_memory=min(target.local_memory, _USEFUL_LOCAL_MEMORY))


class _Watched:
    """Stands in for a profile. A list of the fields that matter would fall behind the schedules."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.fields_read: dict[str, object] = {}

    def __getattr__(self, name: str) -> object:
        value = self.fields_read[name] = getattr(self._target, name)
        return value
