"""From a target's table of instructions to the unit that emits one."""

from xpuc.compiler.codegen.schedules.intel.xmx import XmxUnit
from xpuc.compiler.codegen.schedules.matrix.cooperative import CooperativeUnit, OpaqueUnit
from xpuc.compiler.codegen.schedules.matrix.fma import FmaUnit
from xpuc.compiler.codegen.schedules.matrix.unit import MatrixUnit
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.ir.expr import Expr
from xpuc.targets.matrices import MatrixInstruction

_UNITS: dict[str, type[MatrixUnit]] = {"fma": FmaUnit, "cooperative": CooperativeUnit, "xmx": XmxUnit}


def unit_for(kernel: Kernel, instruction: MatrixInstruction, item: Expr, teams: int) -> MatrixUnit:
    unit = _UNITS[instruction.kind] if instruction.layouts else OpaqueUnit
    return unit(kernel, instruction, item, teams)
