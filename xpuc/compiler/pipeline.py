"""The stages from a model to an artifact, in their order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version

from torch_mlir import ir

from xpuc.compiler.check_modules import check_modules
from xpuc.compiler.codegen.cache import KernelCache
from xpuc.compiler.codegen.schedules.intel.gemm import xmx_width
from xpuc.compiler.dumps import Dumps
from xpuc.compiler.failures import internal_error, reporting
from xpuc.compiler.fp16_range import mark_wide_calls
from xpuc.compiler.fp64_report import report_fp64, users_fp64
from xpuc.compiler.frontend import Source, import_entries
from xpuc.compiler.native.builder import NativeBuilder
from xpuc.compiler.options import PRECISIONS, QUANTIZATIONS, CompileOptions
from xpuc.compiler.probes import matrix_elements, probe_module
from xpuc.compiler.recursion import deep_recursion
from xpuc.compiler.reproducers import Trail, reproduce_generation
from xpuc.compiler.stored_weights import mark_constants, stored_weights
from xpuc.compiler.variants import VariantBuilder
from xpuc.format.artifact import Artifact
from xpuc.format.manifest import Manifest, Variant
from xpuc.ir.functions import functions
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
from xpuc.passes.resolve_shapes import ResolveShapes, checks_of
from xpuc.passes.split_k import SplitDepth
from xpuc.passes.split_reductions import SplitReductions
from xpuc.passes.widen_halves import WidenHalves
from xpuc.support.errors import XpucError
from xpuc.targets.profiles import Target
from xpuc.version import __version__


def legalizing_passes(target: Target, options: CompileOptions) -> list[Pass]:
    widening = [WidenHalves(PRECISIONS[options.precision])] if options.precision else []
    return [Normalize(), *widening, EliminateFp64(target, options.fp64), LegalizeDevice(target)]


def optimizing_passes(target: Target, options: CompileOptions) -> list[Pass]:
    """Targets that are legalized alike and get the same passes here share their result."""
    precision: list[Pass] = (
        [LowerPrecision(options.narrow_element, options.keeps_weights, options.prevents_overflow)]
        if options.narrow_element
        else []
    )
    precision += [Quantize(QUANTIZATIONS[options.quantize])] if options.quantize else []
    splitting = [SplitDepth(target.compute_units)] if target.flavour == "shader" and target.matrix else []
    return [
        SplitReductions(),
        ResolveShapes(),
        GuardIndices(),
        ExpandScans(),
        *precision,
        *splitting,
        Hoist(),
        PackFilters(),
        Fuse(),
    ]


def placing_passes(xmx_width: int) -> list[Pass]:
    """Only the packing of weights for a matrix unit sets targets apart here."""
    return [Layouts(xmx_width=xmx_width), PlanMemory()]


@dataclass(frozen=True)
class _Planned:
    module: ir.Module
    probes: dict[str, ir.Module]
    """The matrix unit's known-answer tests, by element type."""


def compile_model(
    sources: Mapping[str, Source], options: CompileOptions, progress: Callable[[str], None] | None = None
) -> Artifact:
    """An artifact with an entry point for each source. Calling the model runs the first."""
    report = progress or (lambda stage: None)
    dumps = Dumps(options.dump_ir)
    imported = import_entries(sources, progress)
    if options.quantize:
        mark_constants(imported)
    if options.prevents_overflow:
        mark_wide_calls(imported, sources)
    dumps.stage("imported", imported.module)

    report("optimize")
    with deep_recursion(), NativeBuilder() as natives:
        planned = _plan_targets(imported.module, options, dumps)
        variants, modules, fp64_calls = [], {}, users_fp64(imported.module)
        cache = KernelCache(options.tuning, keep_text=options.dump_ir is not None)
        for target, plan in planned.items():
            report(f"generate {target.name}")
            builder = VariantBuilder(target, cache, dumps.kernel_writer(target), options.tunable)
            variant = _generate(builder, plan, options)
            variants.append(report_fp64(variant, fp64_calls, plan.module, target, options.fp64))
            modules.update(builder.modules)
            natives.start(target, variants[-1], modules)
        variants = natives.finish(variants, report)

    any_module = next(iter(planned.values())).module
    weights, values = stored_weights(imported, any_module)
    signatures = {
        entry: replace(signature, checks=signature.checks + checks_of(functions(any_module)[entry]))
        for entry, signature in imported.signatures.items()
    }
    tools = {"xpuc": __version__, "torch": version("torch"), "torch-mlir": version("torch-mlir")}
    manifest = Manifest(
        tools=tools | natives.tools,
        options={"fp64": options.fp64, "precision": options.precision, "quantize": options.quantize},
        signatures=signatures,
        weights=weights,
        variants=tuple(variants),
        main=next(iter(sources)),
    )
    return Artifact(manifest, modules | natives.binaries, values)


def kernel_texts(planned: ir.Module, target: Target, options: CompileOptions) -> dict[str, str]:
    """Code generation alone: each kernel in the `spirv` dialect, by name."""
    texts: dict[str, str] = {}
    cache = KernelCache(options.tuning, keep_text=True)
    builder = VariantBuilder(target, cache, texts.__setitem__, options.tunable)
    elements = matrix_elements(planned) if xmx_width(target) else []
    probes = {element: _plan_probe(element, target, planned.context) for element in elements}
    check_modules(builder.build(planned, probes), builder.modules, target)
    return texts


def _generate(builder: VariantBuilder, plan: _Planned, options: CompileOptions) -> Variant:
    stage = f"code generation for {builder.target.name}"
    reproducer = partial(reproduce_generation, plan.module, builder.target, options)
    with reporting(stage, reproducer):
        variant = builder.build(plan.module, plan.probes)
        try:
            check_modules(variant, builder.modules, builder.target)
        except XpucError as error:
            raise internal_error(stage, error.message, reproducer) from error
    return variant


def _plan_targets(imported: ir.Module, options: CompileOptions, dumps: Dumps) -> dict[Target, _Planned]:
    start = Trail(imported.operation.get_asm(enable_debug_info=True), options)
    alike: dict[tuple[str, tuple[Pass, ...]], tuple[ir.Module, Trail, list[Target]]] = {}
    for target in options.profiles:
        module = ir.Module.parse(start.source, imported.context)
        trail = _run(legalizing_passes(target, options), module, start, target, dumps)
        key = module.operation.get_asm(assume_verified=True), tuple(optimizing_passes(target, options))
        alike.setdefault(key, (module, trail, []))[2].append(target)
    planned: dict[Target, _Planned] = {}
    for (_, passes), (module, trail, targets) in alike.items():
        trail = _run(passes, module, trail, targets[0], dumps)
        planned |= _place(module, trail, targets, dumps)
    return {target: planned[target] for target in options.profiles}


def _place(fused: ir.Module, trail: Trail, targets: Sequence[Target], dumps: Dumps) -> dict[Target, _Planned]:
    elements = matrix_elements(fused) if any(map(xmx_width, targets)) else []
    widths = {target: xmx_width(target) if elements else 0 for target in targets}
    source = fused.operation.get_asm(enable_debug_info=True) if len(set(widths.values())) > 1 else None
    by_width: dict[int, _Planned] = {}
    for target, width in widths.items():
        if width not in by_width:
            module = ir.Module.parse(source, fused.context) if by_width else fused
            _run(placing_passes(width), module, trail, target, dumps)
            probes = {element: _plan_probe(element, target, fused.context) for element in elements if width}
            by_width[width] = _Planned(module, probes)
    return {target: by_width[width] for target, width in widths.items()}


def _plan_probe(element: str, target: Target, context: ir.Context) -> ir.Module:
    module, options = probe_module(element, context), CompileOptions()
    passes = legalizing_passes(target, options) + optimizing_passes(target, options)
    _run(passes + placing_passes(xmx_width(target)), module, Trail(str(module), options), target, Dumps(None))
    return module


def _run(passes: Sequence[Pass], module: ir.Module, trail: Trail, target: Target, dumps: Dumps) -> Trail:
    for each in passes:
        trail = trail.run(each, module, target)
        dumps.stage(f"{target.name}-{each.name}", module)
    return trail
