"""Kernels that come out the same for several targets are generated once."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

from xpuc.compiler.codegen.generate import Generated, generate
from xpuc.compiler.codegen.schedules.common.row_spans import RowSpan
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.ops import element_of, values_of, walk
from xpuc.targets.profiles import Target
from xpuc.targets.tuning import Tuning

_USEFUL_LOCAL_MEMORY = 64 * 2**10
"""A larger work-group would have a core to itself. Hiding the rest lets GPUs with more share kernels."""


class KernelCache:
    """A kernel depends on its dispatch's text, its tuning, and the part of the profile that it is shown."""

    def __init__(self, tuning: Tuning, *, keep_text: bool = False) -> None:
        self._tuning, self._keep_text = tuning, keep_text
        self._known: dict[tuple[str, Target], list[tuple[str | None, Generated]]] = defaultdict(list)

    def generate(
        self, text: str, dispatch: Dispatch, target: Target, span: RowSpan | None, reserve: int = 0
    ) -> Generated:
        """`reserve` is for `Target.reserved_registers`. A tile that was timed stays, even if it spills."""
        generated = self._generate(text, dispatch, target, span)
        is_tuned = generated.choice and generated.choice.chosen == self._preferred(generated, target)
        if reserve and not is_tuned:
            return self._generate(text, dispatch, replace(target, reserved_registers=reserve), span)
        return generated

    def _generate(self, text: str, dispatch: Dispatch, target: Target, span: RowSpan | None) -> Generated:
        profile = _relevant_profile(dispatch, target)
        known = self._known[text + (span.name if span else ""), profile]
        for preferred, generated in known:
            if preferred == self._preferred(generated, target):
                return generated
        generated = generate(dispatch, profile, partial(self._tile, target), span, keep_text=self._keep_text)
        known.append((self._preferred(generated, target), generated))
        return generated

    def _tile(self, target: Target, problem: str) -> str | None:
        return self._tuning.get(problem, {}).get(target.name)

    def _preferred(self, generated: Generated, target: Target) -> str | None:
        return self._tile(target, generated.choice.problem) if generated.choice else None


def generate_with(tile: str, dispatch: Dispatch, target: Target, span: RowSpan | None) -> Generated:
    """A kernel to try, which nothing shares."""
    return generate(dispatch, _relevant_profile(dispatch, target), lambda _: tile, span)


def _relevant_profile(dispatch: Dispatch, target: Target) -> Target:
    """The profile without what tells targets apart but has no bearing on this dispatch."""
    profile = replace(
        target,
        name="",
        description="",
        ocloc=None,
        vendor_id=None,
        max_group_size=target.max_group_size if target.flavour == "shader" and dispatch.products else 0,
        local_memory=min(target.local_memory, _USEFUL_LOCAL_MEMORY),
        fp64=target.fp64 and _uses_f64(dispatch),
    )
    multiplies = any(each.right in dispatch.matrix_elements for each in target.matrices)
    return profile if multiplies else replace(profile, matrices=(), has_2d_blocks=False)


def _uses_f64(dispatch: Dispatch) -> bool:
    return any(element_of(value) == "f64" for op in walk(dispatch.function.op) for value in values_of(op))
