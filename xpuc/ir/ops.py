"""Walking, copying and making ops, and converting their attributes."""

import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TypeVar

import msgspec
from torch_mlir import ir
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.passmanager import PassManager

T = TypeVar("T")

_DTYPES = {
    "i1": "bool",
    "index": "int64",
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}

# The bindings search the disk for a dialect's Python module at each of its ops, until they find one.
for _name in (f"torch_mlir.dialects.{dialect}" for dialect in ("xpuc", "tm_tensor", "torch_c")):
    sys.modules.setdefault(_name, ModuleType(_name))


def operations(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block.operations]


def body_of(op: ir.Operation) -> ir.Block:
    return op.regions[0].blocks[0]


def walk(op: ir.Operation) -> list[ir.Operation]:
    """`op` and every op inside it, in the order of the text."""
    ops = []

    def visit(inner: ir.Operation) -> ir.WalkResult:
        ops.append(inner)
        return ir.WalkResult.ADVANCE

    op.walk(visit, ir.WalkOrder.PRE_ORDER)
    return ops


def values_of(op: ir.Operation) -> list[ir.Value]:
    """Its operands, its results and the arguments of its body."""
    arguments = [argument for region in op.regions for block in region for argument in block.arguments]
    return [*op.operands, *op.results, *arguments]


def producer(value: ir.Value) -> ir.Operation | None:
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def is_used(value: ir.Value) -> bool:
    return any(True for _ in value.uses)


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def element_type(type: ir.Type) -> ir.Type:
    """A tensor's element type, or a scalar's own."""
    return type.element_type if isinstance(type, ir.RankedTensorType) else type


def element_of(value: ir.Value) -> str:
    """The name of its element type."""
    return str(element_type(value.type))


def dtype_of(value: ir.Value) -> str:
    """As the manifest spells it. An integer type goes by its signed name."""
    return _DTYPES[element_of(value)]


def element_bytes(value: ir.Value) -> int:
    element = element_of(value)
    return 8 if element == "index" else max(int(element.lstrip("bfi")) // 8, 1)


def with_element_type(type: ir.Type, element: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get(type.shape, element) if isinstance(type, ir.RankedTensorType) else element


def dependencies(op: ir.Operation) -> list[ir.Value]:
    """Its operands, and the values from outside that its body uses."""
    values = dict.fromkeys(op.operands)
    if len(op.regions):
        body = body_of(op)
        inside = set(body.arguments)
        for inner in operations(body):
            values.update(dict.fromkeys(value for value in inner.operands if value not in inside))
            inside.update(inner.results)
    return list(values)


def copy_op(op: ir.Operation, values: dict[ir.Value, ir.Value], at: ir.InsertionPoint) -> ir.Operation:
    """A copy that uses `values[v]` in the place of `v`. The copy's results join `values`."""
    copy = op.clone(at).operation
    for inner in walk(copy):
        for place, operand in enumerate(inner.operands):
            if operand in values:
                inner.operands[place] = values[operand]
    values.update(zip(op.results, copy.results, strict=True))
    return copy


def structure(op: ir.Operation, copies: dict[ir.Value, ir.Value]) -> Hashable:
    """Equal for ops that compute the same from the same values, where `copies` stand for their keys."""
    inside: dict[ir.Value, int] = {}
    parts = []
    for step in walk(op):
        operands = tuple(inside.get(each, copies.get(each, each)) for each in step.operands)
        made = values_of(step)[len(operands) :]
        inside.update({value: len(inside) + place for place, value in enumerate(made)})
        attributes = tuple((name, step.attributes[name]) for name in step.attributes)
        parts.append((step.name, attributes, operands, tuple(value.type for value in made)))
    return tuple(parts)


def create(
    name: str, result: ir.Type | None, *operands: ir.Value, **attributes: ir.Attribute
) -> ir.Operation:
    """A new op at the current insertion point and location."""
    return ir.Operation.create(name, [] if result is None else [result], operands, attributes)


def erase_unused(block: ir.Block) -> None:
    """Upstream's dead-code elimination would keep `xpuc.size`, an op that it does not know."""
    for op in reversed(operations(block)):
        if len(op.results) and not any(map(is_used, op.results)):
            op.erase()


def to_attribute(data: object) -> ir.Attribute:
    """Numbers and strings, nested in sequences, dicts and records. True is the unit attribute."""
    match data:
        case True:
            return ir.UnitAttr.get()
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), data)
        case float():
            return ir.FloatAttr.get_f32(data)
        case str():
            return ir.StringAttr.get(data)
        case dict():
            return ir.DictAttr.get({key: to_attribute(value) for key, value in data.items()})
        case list() | tuple():
            return ir.ArrayAttr.get([to_attribute(item) for item in data])
    return to_attribute(msgspec.to_builtins(data))


def from_attribute(attribute: ir.Attribute) -> object:
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: from_attribute(entry.attr) for entry in attribute}
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(from_attribute, attribute))
    return True if isinstance(attribute, ir.UnitAttr) else getattr(attribute, "value", attribute)


def data_of(op: ir.Operation, name: str, type: type[T]) -> T:
    return msgspec.convert(from_attribute(op.attributes[name]), type)


def new_context() -> ir.Context:
    context = ir.Context()
    torch_dialect.register_dialect(context)
    context.allow_unregistered_dialects = True  # For `xpuc.size`.
    # A pool of threads would not survive a fork, and Python holds up the passes anyway.
    context.enable_multithreading(False)
    # Running a pass loads the dialects that it makes, which the bindings have no other way to ask for.
    empty = ir.Module.create(ir.Location.unknown(context))
    run_upstream(empty, "torch-func-backend-type-conversion", "func.func(convert-torch-to-tmtensor)")
    return context


def run_upstream(module: ir.Module, *passes: str) -> None:
    """Run passes that come with MLIR or torch-mlir, each spelled as in a pass pipeline."""
    manager = PassManager.parse(f"builtin.module({','.join(passes)})", module.context)
    manager.enable_verifier(False)
    manager.run(module.operation)


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Room for following an element by recursion through every op that is fused into it."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 20_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
