"""Reshapes, slices, pads and concatenations as index arithmetic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects.tensor import collapse_shape, expand_shape, extract_slice, pad

from xpuc.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Index,
    coarsen,
    delinearize,
    is_nonnegative,
    linearize,
    maximum,
    minimum,
    product,
    variable,
)
from xpuc.ir.generics import Generic, make_generic, make_neutral
from xpuc.ir.layout import confined_reach
from xpuc.ir.ops import body_of, create, data_of, dependencies, is_tensor, producer
from xpuc.ir.shapes import Shapes, kept_dims, make_empty, split_sizes, tensor_type

RESHAPES = {"tensor.cast", "tensor.collapse_shape", "tensor.expand_shape", "tensor.reshape"}
VIEWS = RESHAPES | {"tensor.extract_slice", "tensor.pad"}
"""Ops that show one tensor, their first operand, in another way."""
JOINS = {"tensor.concat", "tensor.insert_slice"}


@dataclass(frozen=True)
class Read:
    """An element of `source`, or the scalar `source`. It is always safe to read, wanted or not."""

    source: ir.Value
    index: Index = ()
    conditions: tuple[Expr, ...] = ()
    """The read is the one that counts if none of these is negative."""


def is_view(op: ir.Operation, shapes: Shapes) -> bool:
    return op.name in VIEWS or (op.name == "linalg.generic" and shapes.generic(op).is_copy)


def make_copy(tensor: ir.Value, shapes: Shapes) -> ir.Value:
    return make_generic([tensor], make_empty(tensor.type, shapes.of(tensor)), lambda element, _: element)


def make_slice(source: ir.Value, offsets: Index, shape: Index) -> ir.Value:
    values, constants = zip(*map(split_sizes, (offsets, shape, (ONE,) * len(shape))), strict=True)
    return extract_slice(tensor_type(shape, source.type.element_type), source, *values, *constants)


def make_cut(
    source: ir.Value, axis: int, pieces: Expr | int, shapes: Shapes, length: Expr | None = None
) -> ir.Value:
    """`axis` becomes two: the pieces, and the place in a piece. A dynamic cut needs a piece's `length`."""
    whole = shapes.of(source)
    shape = (*whole[:axis], Expr.of(pieces), length or whole[axis] // pieces, *whole[axis + 1 :])
    type = tensor_type(shape, source.type.element_type)
    return expand_shape(type, source, _pairing(axis, len(whole)), *split_sizes(shape))


def make_joined(source: ir.Value, axis: int, shapes: Shapes) -> ir.Value:
    """`axis` and the next become one."""
    cut = shapes.of(source)
    shape = (*cut[:axis], cut[axis] * cut[axis + 1], *cut[axis + 2 :])
    return collapse_shape(tensor_type(shape, source.type.element_type), source, _pairing(axis, len(shape)))


def _pairing(axis: int, rank: int) -> list[list[int]]:
    return [[dim, dim + 1] if dim == axis else [dim + (dim > axis)] for dim in range(rank)]


def make_zero_padded(source: ir.Value, shape: Index, shapes: Shapes) -> ir.Value:
    """`source`, with zeros after it up to `shape`."""
    zero = make_neutral("arith.addf", source.type.element_type)
    return make_padded(source, (ZERO,) * len(shape), shape, zero, shapes)


def make_padded(source: ir.Value, low: Index, shape: Index, filler: ir.Value, shapes: Shapes) -> ir.Value:
    """`source` from the place `low` on, in a tensor of `shape`."""
    high = tuple(whole - part - at for whole, part, at in zip(shape, shapes.of(source), low, strict=True))
    values, constants = zip(*map(split_sizes, (low, high)), strict=True)
    padded = pad(tensor_type(shape, filler.type), source, *values, *constants)
    with ir.InsertionPoint(padded.owner.regions[0].blocks.append(*[ir.IndexType.get()] * len(shape))):
        create("tensor.yield", None, filler)
    return padded


def reshape(index: Index, shape: Index, into: Index) -> Index:
    """The index in `into` of the same element. Runs of dimensions that hold as many elements map apart."""
    result: list[Expr] = []
    start = 0
    for end in range(1, len(shape)):
        count = product(shape[start:end])
        for stop in range(len(result) + 1, len(into)):
            if count != 1 and product(into[len(result) : stop]) == count:
                result += delinearize(linearize(index[start:end], shape[start:end]), into[len(result) : stop])
                start = end
                break
    return (*result, *delinearize(linearize(index[start:], shape[start:]), into[len(result) :]))


def confine(position: Expr, extent: Expr) -> tuple[Expr, tuple[Expr, ...]]:
    """`position` clamped to `[0, extent)`, and sizes of which none is negative if it was in range."""
    coarse, step, fine = coarsen(position, extent)
    last = extent // step - 1
    return maximum(minimum(coarse, last), 0) * step + fine, (coarse, last - coarse)


def reads(op: ir.Operation, index: Index, shapes: Shapes) -> list[Read]:
    """Where a view or a join finds its element: in the first read whose conditions hold, or else the last."""
    view, source = op.opview, op.operands[0]
    if op.name in RESHAPES:
        return [Read(source, reshape(index, shapes.of(op.result), shapes.of(source)))]
    if op.name == "tensor.pad":
        low = shapes.mixed(op, "static_low", view.low)
        inside = _read_within(source, tuple(at - shift for at, shift in zip(index, low, strict=True)), shapes)
        return [*inside, Read(body_of(op).operations[-1].operands[0])]
    if op.name == "tensor.concat":
        dim, start, found = data_of(op, "dim", int), ZERO, []
        for piece in op.operands:
            found += _read_within(piece, (*index[:dim], index[dim] - start, *index[dim + 1 :]), shapes)
            start += shapes.of(piece)[dim]
        return found

    offsets, strides = (
        shapes.mixed(op, "static_offsets", view.offsets),
        shapes.mixed(op, "static_strides", view.strides),
    )
    if op.name == "tensor.extract_slice":
        steps = dict(zip(kept_dims(op, op.result), index, strict=True))
        sizes = shapes.mixed(op, "static_sizes", view.sizes)
        starts = map(_safe_start, offsets, sizes, strides, shapes.of(source))
        return [Read(source, tuple(at + steps.get(dim, 0) * strides[dim] for dim, at in enumerate(starts)))]

    position, conditions = [], []
    for at, offset, stride, size in zip(
        index, offsets, strides, shapes.mixed(op, "static_sizes", view.sizes), strict=True
    ):
        step, bounds = confine((at - offset) // stride, size)
        position.append(step)
        conditions += [*bounds, -((at - offset) % stride)]
    inserted = Read(source, tuple(position[dim] for dim in kept_dims(op, source)), tuple(conditions))
    return [inserted] * (shapes.count(source) != 0) + [Read(view.dest, index)]


def _safe_start(offset: Expr, size: Expr, stride: Expr, extent: Expr) -> Expr:
    """An empty slice may start past the end, and a pad, a join or a tile still reads its first elements."""
    last = (confined_reach(size) - 1) * stride
    return offset if is_nonnegative(size - 1) else minimum(offset, maximum(extent - 1 - last, 0))


def _read_within(source: ir.Value, index: Index, shapes: Shapes) -> list[Read]:
    if shapes.count(source) == 0:
        return []
    confined = [confine(at, extent) for at, extent in zip(index, shapes.of(source), strict=True)]
    return [Read(source, tuple(at for at, _ in confined), tuple(c for _, bounds in confined for c in bounds))]


def generic_reads(generic: Generic, loops: Index, shapes: Shapes) -> list[Read]:
    """What one step of a generic reads. Indices that its body computes from data are left unknown."""
    found = [
        Read(operand, generic.index(place, loops))
        for place, operand in enumerate(generic.operands)
        if generic.reads(place)
    ]
    for step in generic.steps:
        if step.name == "tensor.extract":
            source, *indices = step.operands
            index = zip(map(producer, indices), anywhere(source, shapes), strict=True)
            found.append(Read(source, tuple(_loop_of(op, loops) or unknown for op, unknown in index)))
    return found + [Read(value) for value in dependencies(generic.op) if not is_tensor(value)]


def _loop_of(op: ir.Operation | None, loops: Index) -> Expr | None:
    return loops[data_of(op, "dim", int)] if op is not None and op.name == "linalg.index" else None


def anywhere(tensor: ir.Value, shapes: Shapes) -> Index:
    """An index that is not known when compiling."""
    return tuple(variable(f"?{dim}", 0, n - 1) for dim, n in enumerate(shapes.of(tensor)))


def trace(wanted: list[Read], is_leaf: Callable[[ir.Value], bool], shapes: Shapes) -> Iterator[Read]:
    """Follow reads through the ops that are computed on the spot, to the arguments and other leaves."""
    seen, pending = set(), list(wanted)
    while pending:
        read = pending.pop()
        if (read.source, read.index) in seen:
            continue
        seen.add((read.source, read.index))
        op = producer(read.source)
        if op is None or is_leaf(read.source):
            yield read
        elif op.name in VIEWS | JOINS:
            pending += reads(op, read.index, shapes)
        elif op.name == "linalg.generic":
            generic = shapes.generic(op)
            loops = generic.loops_at(generic.inputs + read.source.result_number, read.index)
            pending += generic_reads(generic, loops, shapes)
        else:
            pending += [Read(operand, anywhere(operand, shapes)) for operand in op.operands]
