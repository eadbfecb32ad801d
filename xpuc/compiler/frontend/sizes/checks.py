"""What export assumed about the symbols beyond their bounds, as checks for the host."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions

from xpuc.compiler.frontend.sizes.assumptions import Assumptions, noted_assumptions
from xpuc.compiler.frontend.sizes.symbols import (
    InexpressibleSize,
    Symbols,
    at_one,
    expression_of,
    refusing_the_inexpressible,
)
from xpuc.compiler.frontend.tracing.trace import Trace, parameter_specs, user_inputs
from xpuc.format.manifest import Check, Signature
from xpuc.support.errors import XpucError

# Inputs are made dense before a kernel sees them, so it does not matter how the examples lay in memory.
_LAYOUT = ("stride", "storage_offset", "_base")
_SYNTAX: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.Div: functions.FloatTrueDiv,
    ast.FloorDiv: functions.FloorDiv,
    ast.Mod: functions.PythonMod,
    ast.USub: operator.neg,
    ast.Not: sympy.Not,
    ast.And: sympy.And,
    ast.Or: sympy.Or,
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
}
_CALLS: dict[str, Callable[..., Any]] = {
    "min": functions.Min,
    "max": functions.Max,
    "float": functions.ToFloat,
    "torch.sym_float": functions.ToFloat,
    "math.trunc": functions.TruncToInt,
    "math.floor": functions.FloorToInt,
    "math.ceil": functions.CeilToInt,
    "round": functions.RoundToInt,
}


def describe_checks(
    program: ExportedProgram, conditions: Iterable[sympy.Basic], symbols: Symbols
) -> tuple[Check, ...]:
    with refusing_the_inexpressible():
        guards = [guard for guard in guards_of(program) if not _chooses_strides(guard, program)]
    parts = [part for each in (*conditions, *guards) for part in sympy.And.make_args(each)]
    binding = [part for part in parts if is_binding(part, symbols, least=_least_size(part, program))]
    for part in filter(_fixes_a_size, binding):
        if symbols.is_required(*part.free_symbols):
            raise XpucError(
                f"the model takes only sizes where {symbols.describe(part)}, and not their whole range",
                "give one size; what fixes a size is int(n), a loop over that axis, max_pool1d or the like",
            )
    sums = (Check(name, "==", total, "its file declares that sum") for name, total in symbols.sums())
    return tuple(dict.fromkeys([*sums, *(_as_check(part, symbols) for part in binding)]))


def _fixes_a_size(condition: sympy.Basic) -> bool:
    """As `n // 2 == 8` does, which export lets pass though it refuses `n == 16`."""
    is_equation = isinstance(condition, sympy.Eq) and condition.count(sympy.Symbol) == 1
    return is_equation and all(isinstance(f, functions.FloorDiv) for f in condition.atoms(sympy.Function))


def guards_of(program: ExportedProgram) -> Iterator[sympy.Basic]:
    """The branches that tracing took on sizes. They are kept as Python text, which is read and never run."""
    leaves = iter(user_inputs(program).values())
    inputs: dict[str, Any] = {}
    declared = parameter_specs(program)
    for name, spec in declared.items():
        inputs[name] = pytree.tree_unflatten([next(leaves) for _ in range(spec.num_leaves)], spec)
    for name, value in list(inputs.items()):
        # The members of `*args` are the parameters `args_0`, `args_1`, ...
        if (member := re.fullmatch(r"(.+)_(\d+)", name)) and member[1] not in declared:
            inputs.setdefault(member[1], {})[int(member[2])] = value
    for code in program._guards_code:
        try:
            guard = ast.parse(code, mode="eval").body
            if not any(getattr(node, "attr", "") in _LAYOUT for node in ast.walk(guard)):
                yield sympy.sympify(_read(guard, inputs), strict=True)
        except (SyntaxError, LookupError, AttributeError, TypeError, ValueError):
            raise InexpressibleSize(code) from None


def _read(node: ast.expr, inputs: dict[str, Any]) -> Any:
    def read(*nodes: ast.expr) -> list[Any]:
        return [_read(each, inputs) for each in nodes]

    match node:
        case ast.Constant(value=int() | float() as number):
            return sympy.sympify(number)
        case ast.Name(id="L"):
            return inputs
        case ast.Subscript(value=ast.Call(func=ast.Attribute(value=tensor, attr="size")), slice=axis):
            return expression_of(_read(tensor, inputs).shape[ast.literal_eval(axis)])
        case ast.Subscript(value=container, slice=key):
            return _read(container, inputs)[ast.literal_eval(key)]
        case ast.Attribute(value=container, attr=field):
            return _member(_read(container, inputs), field)
        case ast.BinOp(left=left, op=op, right=right):
            return _SYNTAX[type(op)](*read(left, right))
        case ast.UnaryOp(op=op, operand=operand):
            return _SYNTAX[type(op)](*read(operand))
        case ast.BoolOp(op=op, values=values):
            return _SYNTAX[type(op)](*read(*values))
        case ast.Compare(left=left, ops=ops, comparators=others):
            terms = read(left, *others)
            return sympy.And(*(_SYNTAX[type(op)](*terms[i : i + 2]) for i, op in enumerate(ops)))
        case ast.Call(func=function, args=arguments):
            return _CALLS[ast.unparse(function)](*read(*arguments))
    raise ValueError(ast.dump(node))


def _member(container: Any, field: str) -> Any:
    if isinstance(container, torch.Tensor) or field.startswith("_"):
        raise LookupError(field)
    return container[field] if isinstance(container, dict) else getattr(container, field)


def _chooses_strides(guard: sympy.Basic, program: ExportedProgram) -> bool:
    """PyTorch asks of most extents whether they are 1, and the answer changes no result.

    If xpuc exported the model, it has noted the model's own questions. Otherwise those are known only by
    being about something else than a computed extent.
    """
    if not isinstance(guard, sympy.Ne) or 1 not in guard.args:
        return False
    if noted_assumptions(program) is not None:
        return True
    asked = guard.lhs if guard.rhs == 1 else guard.rhs
    values = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    extents = {expression_of(n) for value in values if isinstance(value, torch.Tensor) for n in value.shape}
    factors = {factor for extent in extents for factor in sympy.factor(extent).as_powers_dict()}
    return not asked.is_Symbol and factors.issuperset(sympy.factor(asked).as_powers_dict())


def _least_size(guard: sympy.Basic, program: ExportedProgram) -> int:
    """PyTorch's test for contiguity leaves `extent >= 2`. What else needs that is among the assumptions."""
    is_about_layout = isinstance(guard, sympy.Ge) and guard.rhs == 2
    return 2 if is_about_layout or noted_assumptions(program) is not None else 1


def is_binding(condition: sympy.Basic, symbols: Symbols, least: int = 1) -> bool:
    return symbols.are_named(condition) and not symbols.imply(condition, least)


def _as_check(condition: sympy.Basic, symbols: Symbols, reason: str = "") -> Check:
    with refusing_the_inexpressible():
        message = reason or f"the model was exported for sizes where {symbols.describe(condition)}"
        return Check(*symbols.relation(condition), message)


# Refusing the sizes at which the exported graph is not what the model does, such as a size of 1.


def refusing_size_one(
    signature: Signature, model: object, program: ExportedProgram, traced: Trace, symbols: Symbols
) -> Signature:
    """The signature, narrowed to the sizes that meet all assumptions."""
    noted = noted_assumptions(program) or Assumptions()
    differences = noted.squeezes | traced.assumptions.squeezes | noted.branches
    # A training step is the one program that xpuc has exported itself. It refuses calls, and never a range.
    is_step = not isinstance(model, nn.Module) and noted_assumptions(program) is not None
    reasons = noted.requirements | traced.assumptions.requirements | differences
    checks = {_relation(check): check for check in signature.checks}
    without_one = set()
    for condition, reason in reasons.items():
        if not is_binding(condition, symbols):
            continue
        ruled_out = [
            each for each in symbols.may_be_one(condition) if at_one(condition, [each]) is sympy.false
        ]
        for name in (str(symbols.size(symbol)) for symbol in ruled_out):
            if condition in differences and not is_step and symbols.must_allow_one(name):
                raise XpucError(
                    f"where {name} is 1, {reason}",
                    f"start the range of {name} at 2, and compile again without it for a size of 1",
                )
            without_one.add(name)
            checks.setdefault((name, "!=", 1), Check(name, "!=", 1, reason))
        if is_binding(sympy.Or(condition, *(sympy.Eq(symbol, 1) for symbol in ruled_out)), symbols):
            check = _as_check(condition, symbols, reason)
            checks.setdefault(_relation(check), check)
    narrowed = (replace(each, lower=2) if each.name in without_one else each for each in signature.symbols)
    return replace(signature, symbols=tuple(narrowed), checks=tuple(checks.values()))


def _relation(check: Check) -> tuple[object, ...]:
    return check.left, check.relation, check.right
