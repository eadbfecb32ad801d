"""Recording the answers about sizes that a trace relied on.

Export takes every dynamic size to be at least 2, and keeps no guard for what follows from that. So it does
not show that the model asked `n == 1`, or that `x[:, :2]` has two columns only if there are as many.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeAlias

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy import functions

from xpuc.compiler.frontend.capture.interception import caller, module_of, replacing, runs_in_eager, site_of
from xpuc.ir.origin import Origin

_NOTE = "xpuc.assumptions"
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_EVALUATING = {"torch", "torch.fx.experimental.sym_node", "torch.fx.experimental.symbolic_shapes"}
_LAYOUT = ("torch._prims_common", "torch._subclasses.fake_tensor", "torch._subclasses.meta_utils")
"""The modules that work out strides and storage."""
_REQUIRING = {"_check_with", "expect_true"}

pretended_sizes: ContextVar[Mapping[sympy.Symbol, sympy.Integer] | None] = ContextVar("sizes", default=None)
"""Where it is set, the model's comparisons come out as they do for these sizes, and not for the example's."""


@dataclass
class Assumptions:
    """Conditions on the symbols, each with the reason to refuse a call that does not meet it."""

    branches: dict[sympy.Basic, str] = field(default_factory=dict)
    """The model's own code would go another way."""
    squeezes: dict[sympy.Basic, str] = field(default_factory=dict)
    """A tensor would lose an axis."""
    requirements: dict[sympy.Basic, str] = field(default_factory=dict)
    """An operator would fail or give another shape, or the model would raise an error."""
    origin: Origin | None = None
    """The call of a graph that is being replayed."""

    def add_squeeze(self, x: torch.Tensor, dim: Any = None) -> None:
        axes = range(x.ndim) if dim is None or not x.ndim else [dim] if isinstance(dim, int) else dim
        for extent in (x.shape[axis] for axis in axes):
            if isinstance(extent, torch.SymInt):
                self.squeezes.setdefault(sympy.Ne(extent, 1), f"squeeze{self.place()} would remove an axis")

    def add_requirement(self, condition: sympy.Basic) -> None:
        if condition not in self.requirements:
            name = self.origin.operator if self.origin else "the code"
            self.requirements[condition] = f"{name}{self.place()} was not compiled for these sizes"

    def settle(self, shape_env: ShapeEnv) -> None:
        """Rewrites the conditions in the symbols that are left once tracing has found some to be equal."""
        self.branches, self.squeezes, self.requirements = (
            {shape_env.replace(condition): reason for condition, reason in conditions.items()}
            for conditions in (self.branches, self.squeezes, self.requirements)
        )

    def place(self) -> str:
        """The model's line, as the end of a phrase."""
        site = self.origin.site if self.origin else site_of(sys._getframe())
        return site and f" at {site}"


def shape_env_of(program: ExportedProgram) -> ShapeEnv | None:
    """None, if all of its inputs are static."""
    values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    extents = (extent for value in values for extent in getattr(value, "shape", ()))
    return next((extent.node.shape_env for extent in extents if isinstance(extent, torch.SymInt)), None)


def note_assumptions(program: ExportedProgram, assumptions: Assumptions) -> None:
    if shape_env := shape_env_of(program):
        assumptions.settle(shape_env)
    program.graph_module.meta[_NOTE] = assumptions


def noted_assumptions(program: ExportedProgram) -> Assumptions | None:
    """None for a program that was exported elsewhere."""
    noted: Assumptions | None = program.graph_module.meta.get(_NOTE)
    return noted


@contextlib.contextmanager
def recording_model(assumptions: Assumptions) -> Iterator[None]:
    """Records the comparisons of sizes that the model's code makes."""
    undecided: dict[sympy.Basic, tuple[ShapeEnv, str]] = {}

    def recording(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def recorded(left: Any, right: Any) -> Any:
            result = compare(left, right)
            if not isinstance(result, torch.SymBool) or not _is_models(frame := caller()):
                return result
            node, site = result.node, site_of(frame)
            if node.hint is None or not node.expr.free_symbols:
                return result
            answer = _pretended_answer(node.expr, node.hint)
            condition = node.expr if answer else sympy.Not(node.expr)
            reason = f"the model takes another branch{site and f' at {site}'}, which was not compiled"
            if answer == node.hint:
                undecided.setdefault(condition, (node.shape_env, reason))
                return result
            assumptions.branches.setdefault(condition, reason)
            return answer

        return recorded

    with contextlib.ExitStack() as stack:
        for kind in (torch.SymInt, torch.SymFloat):
            for method in (f"__{name}__" for name in _COMPARISONS):
                stack.enter_context(replacing(kind, method, recording(getattr(kind, method))))
        yield
    # A comparison that is still open was only computed with, since a branch on it leaves a guard.
    for condition, (shape_env, reason) in undecided.items():
        is_guard = any(guard.expr == condition for guard in shape_env.guards)
        if is_guard or shape_env._maybe_evaluate_static(condition) is not None:
            assumptions.branches.setdefault(condition, reason)


def _is_models(frame: FrameType) -> bool:
    """Dynamo traces the bodies of `torch.cond` and the loops. It compares for them, and tests guards too."""
    name = frame.f_code.co_name
    if module_of(frame) == "torch._dynamo.utils":
        return name == "run_node"
    return runs_in_eager(frame) and (frame.f_code.co_filename, name) != ("<string>", "guard")


def _pretended_answer(question: sympy.Basic, for_example: bool) -> bool:
    sizes = pretended_sizes.get()
    return for_example if sizes is None else bool(question.xreplace(sizes))


@contextlib.contextmanager
def recording_floor_divisions(assumptions: Assumptions) -> Iterator[None]:
    """Python's `a // b` rounds the exact quotient down, and PyTorch's the nearest float to it."""

    def recording(divide: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[[Any, Any], Any]:
        def recorded(size: Any, other: Any) -> Any:
            result, (a, b) = divide(size, other), (other, size) if is_reflected else (size, other)
            if isinstance(result, torch.SymFloat) and not exact_ratio(sympy.sympify(b)):
                quotient = (a / b).node.expr
                has_fraction = sympy.Ne(functions.FloorToInt(quotient), functions.CeilToInt(quotient))
                reason = f"a // b{assumptions.place()} may be off by one here; write math.floor(a / b)"
                assumptions.requirements.setdefault(has_fraction, reason)
            return result

        return recorded

    with contextlib.ExitStack() as stack:
        for kind in (torch.SymInt, torch.SymFloat):
            for method, is_reflected in (("__floordiv__", False), ("__rfloordiv__", True)):
                stack.enter_context(replacing(kind, method, recording(getattr(kind, method), is_reflected)))
        yield


@contextlib.contextmanager
def recording_operators(assumptions: Assumptions) -> Iterator[None]:
    """Records what the shape functions and decompositions of operators rely on."""
    evaluate = ShapeEnv.evaluate_sym_node

    def recorded(shape_env: ShapeEnv, node: Any, *args: Any, **kwargs: Any) -> Any:
        answer = evaluate(shape_env, node, *args, **kwargs)
        if node.hint is None or not node.expr.free_symbols:
            return answer
        if not node.is_bool():  # As in `range(min(n, 2))`.
            assumptions.add_requirement(sympy.Eq(node.expr, answer))
        elif kwargs.get("fallback_value") != bool(answer):
            # The fallback of `guard_or_false` is a general path, which serves either answer.
            condition = node.expr if answer else sympy.Not(node.expr)
            if _is_relied_on(condition):
                assumptions.add_requirement(condition)
        return answer

    with replacing(ShapeEnv, "evaluate_sym_node", recorded):
        yield


def _is_relied_on(condition: sympy.Basic) -> bool:
    """Whether the operator that has just asked for it would be wrong without it.

    What an operator does for two sizes that differ also serves equal ones, and PyTorch's C++ branches on a
    size of 1 only to choose a layout.
    """
    frame, route = sys._getframe(2), []
    while frame.f_back and module_of(frame) in _EVALUATING:
        route.append((module_of(frame), frame.f_code.co_name))
        frame = frame.f_back
    if isinstance(condition, sympy.Eq) and not condition.has(functions.Min, functions.Max):
        return False  # It is an identity, or else it has left a guard.
    if any(function in _REQUIRING for _, function in route):
        return True
    is_about_layout = module_of(frame).startswith(_LAYOUT) or route[-1][0].endswith("sym_node")
    is_models = runs_in_eager(frame) and not module_of(frame).startswith("xpuc.compiler.frontend.")
    return not (is_about_layout or is_models or isinstance(condition, sympy.Ne))


def dropping_identities() -> contextlib.AbstractContextManager[None]:
    """Export refuses a declared range for a guard that it cannot prove, even one that always holds."""
    produce = ShapeEnv.produce_guards

    def without(shape_env: ShapeEnv, *args: Any, **kwargs: Any) -> Any:
        tables: list[list[Any]] = [shape_env.guards, shape_env.deferred_runtime_asserts.get(None, [])]
        for guards in tables:
            guards[:] = [each for each in guards if not _is_identity_from_one(each.expr)]
        return produce(shape_env, *args, **kwargs)

    return replacing(ShapeEnv, "produce_guards", without)


def _is_identity_from_one(condition: sympy.Basic) -> bool:
    """Such as `n * min(3, 3 * n) == 3 * n`, which `reshape` asks, where no size is 0."""
    if not (isinstance(condition, sympy.Eq) and condition.has(functions.Min, functions.Max)):
        return False
    from_one = {symbol: sympy.Dummy(nonnegative=True) + 1 for symbol in condition.free_symbols}

    def decided(extremum: sympy.Expr) -> sympy.Expr:
        sign = 1 if isinstance(extremum, functions.Min) else -1
        for candidate in extremum.args:
            margins = ((sign * (other - candidate)).xreplace(from_one) for other in extremum.args)
            if all(sympy.expand(margin).is_nonnegative for margin in margins):
                return candidate
        return extremum

    extrema = condition.atoms(functions.Min, functions.Max)
    return bool(sympy.expand((condition.lhs - condition.rhs).xreplace({e: decided(e) for e in extrema})) == 0)


# Arithmetic on sizes in floats that gives the same as arithmetic in fractions, such as `n * 1.5`.

_SHORT = 2**16
"""The product of a size and a ratio of such integers fits in a float's mantissa."""

Ratio: TypeAlias = tuple[sympy.Expr, sympy.Expr]


def exact_quotient(real: sympy.Expr) -> Ratio | None:
    """As integers, if no more than a last division rounds, which never carries it across a whole number."""
    if isinstance(real, functions.IntTrueDiv | functions.FloatTrueDiv):
        top, bottom = map(exact_ratio, real.args)
        return top and bottom and (top[0] * bottom[1], top[1] * bottom[0])
    return exact_ratio(real)


def exact_ratio(real: sympy.Expr) -> Ratio | None:
    """As integers, if float64 computes it without rounding."""
    if isinstance(real, functions.ToFloat):
        return real.args[0], sympy.S.One
    if real.is_Rational:
        return sympy.Integer(real.p), sympy.Integer(real.q)
    if real.is_Float:
        ratio = float(real).as_integer_ratio()
        return (sympy.Integer(ratio[0]), sympy.Integer(ratio[1])) if max(map(abs, ratio)) <= _SHORT else None
    if isinstance(real, functions.IntTrueDiv | functions.FloatTrueDiv):
        is_by_power_of_two = real.args[1].is_Number and abs(math.frexp(real.args[1])[0]) == 0.5
        return exact_quotient(real) if is_by_power_of_two else None
    if not isinstance(real, sympy.Add | sympy.Mul):
        return (real, sympy.S.One) if real.is_integer else None
    parts = [part for part in map(exact_ratio, real.args) if part]
    if len(parts) < len(real.args):
        return None
    denominator = sympy.Mul(*(bottom for _, bottom in parts))
    if isinstance(real, sympy.Mul):
        return sympy.Mul(*(top for top, _ in parts)), denominator
    return sympy.Add(*(top * (denominator / bottom) for top, bottom in parts)), denominator
