"""Which scalar ops a target computes with software float64, and what they cost."""

from torch_mlir import ir

from xpuc.compiler.codegen.math.arithmetic import TRANSCENDENTAL
from xpuc.compiler.codegen.math.functions import has_f64_library
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import ZERO, Expr, product
from xpuc.ir.ops import element_of, values_of
from xpuc.targets.profiles import Target

_COSTS = {
    **dict.fromkeys((*TRANSCENDENTAL, "arith.remf"), 2000),
    "math.rsqrt": 1000,
    **dict.fromkeys(("arith.divf", "math.sqrt"), 500),
    "math.fma": 300,
    **dict.fromkeys(("arith.addf", "arith.subf", "arith.mulf"), 150),
}
"""In multiply-adds: rough counts of a GPU's 32-bit instructions."""

_OTHER_COST = 50
"""Of a conversion, a comparison or a rounding."""

_MOVES = ("arith.constant", "arith.select", "arith.bitcast")


def computes_f64(op: ir.Operation) -> bool:
    is_arithmetic = op.name.startswith(("arith.", "math.")) and op.name not in _MOVES
    return is_arithmetic and "f64" in map(element_of, values_of(op))


def is_emulated(op: ir.Operation, target: Target) -> bool:
    return computes_f64(op) and not (has_f64_library(target) if op.name in TRANSCENDENTAL else target.fp64)


def emulation_work(dispatch: Dispatch, target: Target) -> Expr:
    """In multiply-adds."""
    work = ZERO
    for op in dispatch.function.operations:
        if op.name == "linalg.generic":
            generic = dispatch.shapes.generic(op)
            costs = [
                _COSTS.get(step.name, _OTHER_COST) for step in generic.steps if is_emulated(step, target)
            ]
            work += product(dispatch.shapes.extents(generic)) * sum(costs)
    return work
