"""The manifest's form of an entry point whose tensors are in parts, in all calls or in the larger ones."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from xpuc.format.manifest import Cut, If, Program, Split
from xpuc.format.sizes import Size
from xpuc.ir.dialect import LARGER_CALLS, ValueAttributes
from xpuc.ir.dispatches import dispatches_of
from xpuc.ir.expr import ONE, apply, from_size, maximum, to_size
from xpuc.ir.functions import Function
from xpuc.ir.limits import Limits, input_symbols
from xpuc.ir.ops import element_bytes
from xpuc.ir.shapes import Shapes

_Values: TypeAlias = Sequence[tuple[int, ValueAttributes]]
"""Arguments or results of a function, each with its buffer."""


def with_buffers(program: Program, inputs: _Values, outputs: _Values) -> Program:
    split = Split(1, _cuts(inputs), _cuts(outputs))
    if split.has_parts:
        return replace(program, splits=(split,))
    return replace(program, inputs=split.input_buffers, outputs=split.output_buffers)


def _cuts(values: _Values) -> tuple[Cut, ...]:
    """The parts of a tensor stand together, in their order."""
    cuts = []
    for buffer, attributes in values:
        if attributes.part is None:
            cuts.append(Cut((buffer,)))
            continue
        _, part = attributes.part
        so_far = cuts.pop() if part.start else Cut((), part.axis, (0,))
        cuts.append(Cut((*so_far.buffers, buffer), part.axis, (*so_far.bounds, part.stop)))
    return tuple(cuts)


def call_fits(function: Function, shapes: Shapes, allocation: int) -> Size:
    """A size that is 0 for the calls that the function leaves to its copy for `LARGER_CALLS`."""
    limits = Limits(shapes, allocation, input_symbols(function))
    sizes = [shapes.count(each) * element_bytes(each) for each in function.arguments]
    sizes += (
        each.nbytes(result) for each in dispatches_of(function, shapes).values() for result in each.results
    )
    slacks = [allocation - nbytes for nbytes in dict.fromkeys(sizes) if limits.decides(nbytes)]
    slacks += (from_size(slack, shapes.symbols) for slack in LARGER_CALLS.of(function.op)[1])
    return to_size(maximum(apply("min", [ONE, *(slack + 1 for slack in slacks)]), 0))


def either(condition: Size, first: Program, second: Program) -> Program:
    """Neither updates state, and the faults of the second begin with those of the first."""
    (own,), (other,) = first.cases, second.cases
    branch = If(condition, first.instructions, second.instructions)
    return Program((branch,), faults=second.faults, splits=(replace(own, condition=condition), other))
