"""IEEE 754 binary64 in software, on 64-bit integers. docs/guide/fp64.md says what it promises.

Nothing here branches on the data, so the work-items of a GPU stay in step.
"""

from xpuc.compiler.codegen.math.softfloat.instructions import function, instruction, replaces

__all__ = ["function", "instruction", "replaces"]
