"""Kernels for sequential algorithms, such as factorizations, each written once for every target."""

from xpuc.compiler.codegen.schedules.routines import detection, factorizations, recurrences
from xpuc.compiler.codegen.schedules.routines.team import emit_routine, routine_steps

__all__ = ["detection", "emit_routine", "factorizations", "recurrences", "routine_steps"]
