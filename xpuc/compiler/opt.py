"""Stages of the compiler on MLIR text, for `xpuc opt` and reproducers.

A pass is written `name` or `name{option=value}`.
"""

import re
from collections.abc import Sequence
from dataclasses import Field, fields
from typing import Any, get_args

from torch_mlir import ir

from xpuc.compiler.options import CompileOptions
from xpuc.ir.ops import deep_recursion, new_context
from xpuc.ir.verifier import FUSED, PLANNED, WELL_FORMED
from xpuc.passes.base import Pass
from xpuc.passes.order import PASSES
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


_UNRESTRICTED: dict[object, Sequence[int]] = {bool: (False, True), int: range(1, 2**31)}
"""The values of an option whose type lists none."""


def parse_pass(text: str, target: Target) -> Pass:
    match = re.fullmatch(r"\s*([^\s{}]+)\s*(?:\{([^{}]*)\})?\s*", text)
    settings = [item.partition("=")[::2] for item in (match[2] or "").split()] if match else []
    if match is None or not all(option and value and "=" not in value for option, value in settings):
        raise XpucError(
            f"cannot read the pass {text!r}",
            "write it in quotes as 'name{option=value option=value}', with spaces between the options",
        )
    if (kind := PASSES.get(match[1])) is None:
        raise XpucError(f"unknown pass {match[1]!r}", f"choose from {', '.join(PASSES)}")
    options = _options_of(kind)
    values: dict[str, object] = {field.name: target for field in fields(kind) if field.name == "target"}
    for option, text in settings:
        if option not in options:
            hint = f"choose from {', '.join(options)}" if options else "it takes none"
            raise XpucError(
                f"the pass {kind.name} has no option {option!r}",
                "use --target" if option == "target" else hint,
            )
        field = options[option]
        if field.name in values:
            raise XpucError(f"the option {option} of {kind.name} is given twice", "give it once")
        values[field.name] = _read_value(kind.name, option, text, field.type)
    return kind(**values)


def format_pass(given: Pass) -> str:
    """With the options that differ from their defaults."""
    values = {
        option: getattr(given, field.name)
        for option, field in _options_of(type(given)).items()
        if getattr(given, field.name) != field.default
    }
    return given.name + _braced(values)


def format_defaults(kind: type[Pass]) -> str:
    """Such as `{bits=8 activations=False}`, or nothing for a pass without options."""
    return _braced({option: field.default for option, field in _options_of(kind).items()})


def _braced(values: dict[str, object]) -> str:
    settings = " ".join(f"{option}={value}" for option, value in values.items())
    return f"{{{settings}}}" if settings else ""


def _options_of(kind: type[Pass]) -> dict[str, Field[Any]]:
    return {field.name.replace("_", "-"): field for field in fields(kind) if field.name != "target"}


def _read_value(name: str, option: str, text: str, annotation: object) -> object:
    problem = f"the option {option} of {name} cannot be {text!r}"
    allowed = _UNRESTRICTED.get(annotation) or get_args(annotation)[1]
    if isinstance(allowed, range):
        if not (re.fullmatch("[0-9]{1,10}", text) and int(text) in allowed):
            raise XpucError(problem, f"give a whole number from {allowed[0]} to {allowed[-1]}")
        return int(text)
    choices = {str(choice): choice for choice in allowed}
    if text not in choices:
        raise XpucError(problem, f"choose from {', '.join(choices)}")
    return choices[text]
