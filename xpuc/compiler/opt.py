"""Stages of the compiler on MLIR text, for `xpuc opt`."""

import re
from collections.abc import Sequence

from torch_mlir import ir

from xpuc.compiler.options import CompileOptions
from xpuc.compiler.pass_syntax import parse_pass
from xpuc.ir.ops import deep_recursion, new_context
from xpuc.ir.verifier import FUSED, PLANNED, WELL_FORMED
from xpuc.support.errors import XpucError
from xpuc.targets.profiles import Target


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

        module = _parse(text)
        lower_imported(module)
        text = module.operation.get_asm(enable_debug_info=" loc(" in text)
    text = run_passes(text, passes, target)
    if not generate:
        return text

    from xpuc.compiler.pipeline import kernel_texts

    module = _parse(text)
    for invariant in (FUSED, PLANNED):
        invariant.check(module, "--generate cannot take")
    return "\n".join(f"// {name}\n{kernel}" for name, kernel in kernel_texts(module, target, options).items())


def run_passes(text: str, passes: Sequence[str], target: Target) -> str:
    """Locations are printed only if the text had some."""
    parsed, module = [parse_pass(each, target) for each in passes], _parse(text)
    for each in parsed:
        each.run(module)
    return str(module.operation.get_asm(enable_debug_info=" loc(" in text))


def _parse(text: str) -> ir.Module:
    try:
        module = ir.Module.parse(text, new_context())
    except ir.MLIRError as error:
        raise XpucError(
            f"the input is not valid MLIR: {error}",
            "the numbered files from `xpuc compile --dump-ir` are examples",
        ) from None
    WELL_FORMED.check(module, "the input has")
    return module
