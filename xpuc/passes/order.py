"""Every pass by name, to run alone on text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import Field, fields, is_dataclass
from typing import Any

from torch_mlir import ir

from xpuc.ir import stages
from xpuc.ir.ops import new_context
from xpuc.passes.base import Pass
from xpuc.passes.eliminate_fp64 import EliminateFp64
from xpuc.passes.expand_scans import ExpandScans
from xpuc.passes.fusion.fuse import Fuse
from xpuc.passes.guard_indices import GuardIndices
from xpuc.passes.hoist import Hoist
from xpuc.passes.layouts import Layouts
from xpuc.passes.legalize_device import LegalizeDevice
from xpuc.passes.lower_precision import LowerPrecision
from xpuc.passes.normalize import Normalize
from xpuc.passes.pack_filters import PackFilters
from xpuc.passes.plan_memory import PlanMemory
from xpuc.passes.quantize import Quantize
from xpuc.passes.resolve_shapes import ResolveShapes
from xpuc.passes.split_k import SplitDepth
from xpuc.passes.split_reductions import SplitReductions
from xpuc.passes.widen_halves import WidenHalves
from xpuc.support.errors import XpucError
from xpuc.targets.profiles import Target

_LEGALIZING = (Normalize, WidenHalves, EliminateFp64, LegalizeDevice)
_EXPANDING = (SplitReductions, ResolveShapes, GuardIndices, ExpandScans, LowerPrecision, Quantize)
_PLANNING = (SplitDepth, Hoist, PackFilters, Fuse, Layouts, PlanMemory)

PASSES: dict[str, type[Pass]] = {each.name: each for each in (*_LEGALIZING, *_EXPANDING, *_PLANNING)}
"""In the order of the pipeline."""

_NEEDS: dict[type[Pass], tuple[Callable[[ir.Module, str], None], ...]] = {
    WidenHalves: (stages.require_generics,),
    SplitReductions: (stages.require_generics,),
    LowerPrecision: (stages.require_generics,),
    Quantize: (stages.require_generics, stages.require_resolved_shapes, stages.require_unfused),
    SplitDepth: (stages.require_generics, stages.require_resolved_shapes, stages.require_unfused),
    Hoist: (stages.require_generics, stages.require_unfused),
    PackFilters: (stages.require_generics, stages.require_resolved_shapes, stages.require_unfused),
    Fuse: (stages.require_generics, stages.require_resolved_shapes, stages.require_unfused),
    Layouts: (stages.require_dispatches,),
    PlanMemory: (stages.require_dispatches,),
}
"""The pipeline sees to these by its order. A person may run any pass on anything."""


def run_passes(text: str, spellings: Sequence[str], target: Target) -> str:
    """A pass is spelled `name` or `name{option=value}`. Locations are printed only if the text had some."""
    passes = [_make(spelling, target) for spelling in spellings]
    try:
        module = ir.Module.parse(text, new_context())
    except ir.MLIRError as error:
        raise XpucError(
            f"the input is not valid MLIR: {error}",
            "the numbered files from `xpuc compile --dump-ir` are examples",
        ) from None
    for each in passes:
        for require in _NEEDS.get(type(each), ()):
            require(module, each.name)
        each.run(module)
    return str(module.operation.get_asm(enable_debug_info=" loc(" in text))


def _make(spelling: str, target: Target) -> Pass:
    name, settings = split_options(spelling)
    if name not in PASSES:
        raise XpucError(f"unknown pass {name!r}", f"choose from {', '.join(PASSES)}")
    return with_options(PASSES[name], settings, target)


# The pipeline gives a pass only values that make sense. A person may type any.
_CHOICES = {
    "element": ("f16", "bf16"),
    "keep": ("f16", "bf16", "f32"),
    "xmx-width": ("0", "8", "16"),
    "bits": ("4", "8"),
    "keeps-weights": ("False", "True"),
    "checks-overflow": ("False", "True"),
}
_LEAST = {"block": 2, "chunk": 2, "xmx-width": 0}
_MOST = 2**31 - 1


def split_options(spelling: str) -> tuple[str, list[tuple[str, str]]]:
    """The pass's name, and each option's name and value."""
    match = re.fullmatch(r"\s*([^\s{}]+)\s*(?:\{([^{}]*)\})?\s*", spelling)
    settings = [item.partition("=")[::2] for item in (match[2] or "").split()] if match else []
    if match is None or not all(option and value and "=" not in value for option, value in settings):
        raise XpucError(
            f"cannot read the pass {spelling!r}",
            "write it in quotes as 'name{option=value option=value}', with spaces between the options",
        )
    return match[1], settings


def with_options(kind: type[Pass], settings: list[tuple[str, str]], target: Target) -> Pass:
    options = _options_of(kind)
    values: dict[str, object] = {field.name: target for field in _fields_of(kind) if field.name == "target"}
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


def spell(given: Pass) -> str:
    """With the options that differ from their defaults."""
    values = {
        option: getattr(given, field.name)
        for option, field in _options_of(type(given)).items()
        if getattr(given, field.name) != field.default
    }
    return given.name + _braced(values)


def format_defaults(kind: type[Pass]) -> str:
    """Such as `{panel=16 xmx-width=0}`, or nothing for a pass without options."""
    return _braced({option: field.default for option, field in _options_of(kind).items()})


def _braced(values: dict[str, object]) -> str:
    settings = " ".join(f"{option}={value}" for option, value in values.items())
    return f"{{{settings}}}" if settings else ""


def _fields_of(kind: type) -> tuple[Field[Any], ...]:
    assert is_dataclass(kind)
    return fields(kind)


def _options_of(kind: type[Pass]) -> dict[str, Field[Any]]:
    return {field.name.replace("_", "-"): field for field in _fields_of(kind) if field.name != "target"}


def _read_value(name: str, option: str, text: str, annotation: object) -> int | str:
    problem = f"the option {option} of {name} cannot be {text!r}"
    if option in _CHOICES and text not in _CHOICES[option]:
        raise XpucError(problem, f"choose from {', '.join(_CHOICES[option])}")
    if annotation is bool:
        return text == "True"
    if annotation is not int:
        return text
    least = _LEAST.get(option, 1)
    if not (re.fullmatch("[0-9]{1,10}", text) and least <= int(text) <= _MOST):
        raise XpucError(problem, f"give a whole number from {least} to {_MOST}")
    return int(text)
