"""Stages of the compiler on MLIR text, for `xpuc opt`."""

import re
from collections.abc import Sequence

from torch_mlir import ir

from xpuc.compiler.options import CompileOptions
from xpuc.compiler.recursion import deep_recursion
from xpuc.ir.functions import programs
from xpuc.ir.ops import new_context
from xpuc.ir.stages import require_dispatches
from xpuc.passes.order import run_passes
from xpuc.support.errors import XpucError


@deep_recursion()
def run_stages(
    text: str, options: CompileOptions, passes: Sequence[str], *, lower: bool, generate: bool
) -> str:
    """In the pipeline's order: the front end's lowering, the passes, code generation."""
    (target,) = options.profiles
    if re.match(r"\s*spirv\.module\b", text):
        # MLIR prints pointers to wide vectors, and then refuses to parse them.
        raise XpucError(
            "the input is a finished kernel, which no stage takes",
            "to make it again, give --generate the dump that ends in plan-memory.mlir",
        )
    if lower:
        from xpuc.compiler.frontend.lowering.lower import lower_imported

        module = ir.Module.parse(run_passes(text, [], target), new_context())
        lower_imported(module)
        text = module.operation.get_asm(enable_debug_info=" loc(" in text)
    text = run_passes(text, passes, target)
    if not generate:
        return text

    from xpuc.compiler.pipeline import kernel_texts

    module = ir.Module.parse(text, new_context())
    require_dispatches(module, "--generate")
    if not all("xpuc.buffers" in program.op.attributes for program in programs(module)):
        raise XpucError("--generate cannot take a module without buffers", "run the pass plan-memory first")
    return "\n".join(f"// {name}\n{kernel}" for name, kernel in kernel_texts(module, target, options).items())
