"""Dynamic dimensions by name and range, as `--input` spells them.

Export refuses a named `Dim` unless it can prove every condition on it. So these are exported without names,
which leaves the conditions to be checked at each call, and the program carries the names beside its graph.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from xpuc.compiler.frontend.graphs import tensors_in
from xpuc.compiler.frontend.tracing.trace import user_inputs

_NOTE, _EMPTY_NOTE = "xpuc.ranges", "xpuc.empty_axes"

Axis: TypeAlias = tuple[int, int]
"""An input's place among the tensors of a call, and one of its axes."""


@dataclass(frozen=True)
class Range:
    """Dimensions of one name are equal. A bound that is left out is whatever the model allows."""

    name: str | None = None
    lower: int | None = None
    upper: int | None = None
    required: bool = True
    """Whether it is an error if the model allows less."""
    terms: tuple[int | str, ...] = ()
    """If it is the sum of other dimensions, their names or their fixed extents."""

    def __str__(self) -> str:
        bounds = "..".join("" if each is None else str(each) for each in (self.lower, self.upper))
        return ":".join(filter(None, [self.name, bounds if self.is_bounded else None])) or "?"

    @property
    def is_bounded(self) -> bool:
        return (self.lower, self.upper) != (None, None)


@dataclass(frozen=True)
class Ranges:
    """A form of `dynamic_shapes`: the ranges of each input tensor in turn, by axis."""

    tensors: tuple[Mapping[int, Range], ...]

    def for_export(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shapes = ShapesCollection()
        for example, ranges in zip(tensors_in((args, kwargs)), self.tensors, strict=True):
            shapes[example] = {axis: _as_dim(each) for axis, each in ranges.items()}
        return shapes.dynamic_shapes(module, args, kwargs)


def _as_dim(declared: Range) -> Any:
    lower = max(declared.lower or 0, 2)
    # Export would fix a size that can only be 2.
    upper = None if declared.upper == lower else declared.upper
    return (Dim.DYNAMIC if declared.required else Dim.AUTO)(min=lower, max=upper)


def note_ranges(program: ExportedProgram, dynamic_shapes: Any) -> None:
    program.graph_module.meta[_NOTE] = dynamic_shapes.tensors if isinstance(dynamic_shapes, Ranges) else ()


def noted_ranges(program: ExportedProgram) -> dict[tuple[str, int], Range]:
    """By the input's name in the graph, and the axis."""
    noted = zip(_tensor_names(program), program.graph_module.meta.get(_NOTE, ()), strict=False)
    return {(name, axis): each for name, ranges in noted for axis, each in ranges.items()}


def note_empty_axes(program: ExportedProgram, axes: Collection[Axis]) -> None:
    names = _tensor_names(program)
    program.graph_module.meta[_EMPTY_NOTE] = [(names[place], axis) for place, axis in axes]


def noted_empty_axes(program: ExportedProgram) -> Collection[tuple[str, int]]:
    """Those that the program was exported to take with an extent of 0 too."""
    noted: Collection[tuple[str, int]] = program.graph_module.meta.get(_EMPTY_NOTE, ())
    return noted


def _tensor_names(program: ExportedProgram) -> list[str]:
    return [name for name, example in user_inputs(program).items() if isinstance(example, torch.Tensor)]
