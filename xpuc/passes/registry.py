"""Every pass by name, to run alone on text."""

from collections.abc import Callable, Sequence

from torch_mlir import ir

from xpuc.passes import stages
from xpuc.passes.base import Pass
from xpuc.passes.context import new_context
from xpuc.passes.eliminate_fp64 import EliminateFp64
from xpuc.passes.expand_scans import ExpandScans
from xpuc.passes.fuse import Fuse
from xpuc.passes.guard_indices import GuardIndices
from xpuc.passes.hoist import Hoist
from xpuc.passes.layouts import Layouts
from xpuc.passes.legalize_device import LegalizeDevice
from xpuc.passes.lower_precision import LowerPrecision
from xpuc.passes.normalize import Normalize
from xpuc.passes.options import split_options, with_options
from xpuc.passes.pack_filters import PackFilters
from xpuc.passes.plan_memory import PlanMemory
from xpuc.passes.quantize import Quantize
from xpuc.passes.resolve_shapes import ResolveShapes
from xpuc.passes.split_depth import SplitDepth
from xpuc.passes.split_reductions import SplitReductions
from xpuc.passes.widen_halves import WidenHalves
from xpuc.runtime.errors import XpucError
from xpuc.runtime.targets import Target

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
