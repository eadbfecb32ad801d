"""Where the scalar types of a module are found, and ops that convert between float types."""

from collections.abc import Iterator

from torch_mlir import ir

from xpuc.ir.functions import functions
from xpuc.ir.generics import make_generic
from xpuc.ir.ops import body_of, create, is_tensor, walk, with_element_type
from xpuc.ir.shapes import Shapes, make_empty

FLOAT_CONVERSIONS = ("arith.extf", "arith.truncf", "arith.convertf")


def nested_ops(module: ir.Module) -> list[ir.Operation]:
    """What the functions compute, in order, with each op before those in its body."""
    return [
        op for op in walk(module.operation) if op.name not in ("builtin.module", "func.func", "func.return")
    ]


def boundary_values(module: ir.Module) -> Iterator[tuple[ir.Value, str]]:
    """The results and the arguments of the functions, each with words for it that a user knows."""
    for function in functions(module).values():
        for index, result in enumerate(function.results):
            yield result, f"result {index}"
        for argument, each in function.takes.items():
            names = {"input": each.input, "weight": each.weight, "buffer": each.state}
            named = (f"the {role} {name!r}" for role, name in names.items() if name is not None)
            yield argument, next(named, f"argument {argument.arg_number}")


def convert_scalar(scalar: ir.Value, type: ir.Type) -> ir.Value:
    return create("arith.extf" if type.width > scalar.type.width else "arith.truncf", type, scalar).result


def convert(value: ir.Value, element: ir.Type, shapes: Shapes) -> ir.Value:
    """A tensor or a scalar."""
    if not is_tensor(value):
        return convert_scalar(value, element)
    empty = make_empty(with_element_type(value.type, element), shapes.of(value))
    return make_generic([value], empty, lambda scalar, _: convert_scalar(scalar, element))


def widened_by(op: ir.Operation, shapes: Shapes) -> ir.Value | None:
    """Its operand, if all that it does is to convert each element to a wider float."""
    if op.name != "linalg.generic":
        return None
    generic = shapes.generic(op)
    if generic.inputs != 1 or [step.name for step in generic.steps] != ["arith.extf"]:
        return None
    source, converts = generic.operands[0], generic.steps[0].operands[0] == generic.body.arguments[0]
    return source if converts and generic.maps[0] == generic.maps[1] else None


def view_again(view: ir.Operation, source: ir.Value, shapes: Shapes) -> ir.Value:
    """The same view of `source`, which has another element type than the view's own."""
    element = source.type.element_type
    type = with_element_type(view.result.type, element)
    if view.name == "linalg.generic":
        maps = view.attributes["indexing_maps"]
        return make_generic([source], make_empty(type, shapes.of(view.result)), lambda x, _: x, maps)
    copy = view.clone().operation
    copy.operands[0] = source
    copy.result.set_type(type)
    if view.name == "tensor.pad":
        terminator = body_of(copy).operations[-1]
        with ir.InsertionPoint(copy):
            terminator.operands[0] = convert_scalar(terminator.operands[0], element)
    return copy.result
