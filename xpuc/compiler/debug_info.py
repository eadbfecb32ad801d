"""Recording what the compiler knows of each launch's results, for a variant's debug member."""

import functools
import hashlib
from collections.abc import Iterator, Sequence

import torch
from msgspec.structs import replace
from torch_mlir import ir

from xpuc.compiler.steps import Step
from xpuc.format.debug import DebugInfo, LaunchResult, debug_member, encode_debug_info
from xpuc.format.sizes import Size
from xpuc.ir.dialect import PARTS, TILE
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import Expr, Index, to_size
from xpuc.ir.functions import callee_of
from xpuc.ir.ops import dtype_of, is_tensor, producer
from xpuc.ir.origin import Origin, origins_of
from xpuc.ir.shapes import Shapes
from xpuc.ir.views import RESHAPES, VIEWS

_CONVERSIONS = ("arith.truncf", "arith.extf")


class DebugInfoWriter:
    def __init__(self) -> None:
        self._info = DebugInfo({})

    def add_launches(
        self, program: str, call: ir.Operation, dispatch: Dispatch, steps: Sequence[Step]
    ) -> None:
        """`call` is the op with which `program` launches `dispatch`. Launches come in their order."""
        results = [_describe(dispatch, *pair) for pair in zip(dispatch.results, call.results, strict=True)]
        for step in steps:
            written = results
            if step.finishes != 1:
                shapes = (_shape_if(step.finishes, dispatch.shapes.of(each)) for each in dispatch.results)
                written = [replace(each, shape=shape) for each, shape in zip(results, shapes, strict=True)]
            if step.partials and not step.merges:
                shape = _shape_if(step.splits, step.partials)
                written = [LaunchResult("float32", shape, (0, 1, 2, 3), is_partial=True), *written]
            self._info.results.setdefault(program, []).append(written)

    def members(self, target: str) -> dict[str, bytes]:
        """What the archive gets, for the launches so far."""
        return {debug_member(target): encode_debug_info(self._info)}


def _shape_if(is_written: Expr, shape: Index) -> tuple[Size, ...]:
    """Or else an empty one."""
    return tuple(to_size(extent * is_written) for extent in shape)


def _describe(dispatch: Dispatch, result: ir.Value, in_program: ir.Value) -> LaunchResult:
    shapes, layout = dispatch.shapes, dispatch.layout(result)
    origins = set(origins_of(_computing_op(result, shapes)))
    described = LaunchResult(
        dtype_of(result),
        tuple(map(to_size, shapes.of(result))),
        tuple(layout.order),
        layout.panel,
        layout.joined,
        stacked=layout.stacked,
        is_partial=not origins.isdisjoint(_origins_of_readers(in_program, shapes)),
    )
    if described.is_partial or not (origin := _computing_call(result, shapes)):
        return described
    key = repr((origin.operator, origin.call, origin.site, described))
    return replace(described, value=hashlib.blake2b(key.encode(), digest_size=6).hexdigest())


def _computing_call(result: ir.Value, shapes: Shapes) -> Origin | None:
    """The call whose op computes it, in the order in which it lies, if that call can have no other result."""
    op = producer(result)
    while op is not None and op.name in RESHAPES:
        op = producer(op.operands[0])
    if op is None or op.name in VIEWS or len(op.results) != 1 or len(origins := origins_of(op)) != 1:
        return None
    if TILE.is_on(op) or PARTS.is_on(op):
        return None
    if op.name == "linalg.generic":
        generic = shapes.generic(op)
        if (source := _copied_operand(op, shapes)) is not None:
            is_in_order = all(each == generic.maps[-1] for each in generic.maps)
            return _computing_call(source, shapes) if is_in_order else None
        # Equal fills are one op, with the first one's origin.
        if not any(generic.reads(place) and is_tensor(each) for place, each in enumerate(generic.operands)):
            return None
    return origins[0] if origins[0].call and _has_one_result(origins[0].operator) else None


@functools.cache
def _has_one_result(operator: str) -> bool:
    namespace, _, name = operator.partition(".")
    packet = getattr(torch.ops.aten, name, None) if namespace == "aten" else None
    returns = [getattr(packet, each)._schema.returns for each in packet.overloads()] if packet else [[]]
    return all(len(each) == 1 and str(each[0].type) != "List[Tensor]" for each in returns)


def _origins_of_readers(value: ir.Value, shapes: Shapes) -> Iterator[Origin]:
    """The operator calls whose ops read `value`, inside the dispatches that it is passed to."""
    for use in value.uses:
        if (call := use.owner.operation).name == "func.call":
            argument = shapes.functions[callee_of(call)].arguments[use.operand_number]
            for read in argument.uses:
                yield from origins_of(read.owner)


def _computing_op(result: ir.Value, shapes: Shapes) -> ir.Operation:
    """The op behind any copies and float conversions, which bear the origin of the operator that reads them.

    If the dispatch does nothing but copy, it is the copy.
    """
    value = result
    while (op := producer(value)) is not None:
        if (source := _copied_operand(op, shapes)) is None:
            return op
        value = source
    return result.owner.operation


def _copied_operand(op: ir.Operation, shapes: Shapes) -> ir.Value | None:
    if op.name in VIEWS:
        return op.operands[0]
    if op.name != "linalg.generic" or len(op.results) != 1:
        return None
    generic = shapes.generic(op)
    element = generic.yielded[0]
    while (step := producer(element)) is not None and step.name in _CONVERSIONS:
        element = step.operands[0]
    return dict(zip(generic.body.arguments, generic.operands, strict=True)).get(element)
