"""The stages from a model to an artifact, in their order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from torch_mlir import ir

from xpuc.compiler.check_modules import check_modules
from xpuc.compiler.codegen.cache import KernelCache
from xpuc.compiler.failures import PassHistory, reporting, reproduce_generation
from xpuc.compiler.fp16_range import mark_wide_calls
from xpuc.compiler.fp64_report import report_fp64, users_fp64
from xpuc.compiler.frontend import ImportedModel, Source, import_entries
from xpuc.compiler.native.builder import NativeBuilder
from xpuc.compiler.options import PRECISIONS, QUANTIZATIONS, CompileOptions
from xpuc.compiler.probes import KnownAnswerTest
from xpuc.compiler.variants import VariantBuilder
from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import Array, count_bytes
from xpuc.format.manifest import Check, Manifest, Quantization, Variant, Weight
from xpuc.format.quantization import quantize, stored_shapes
from xpuc.format.weight_store import WeightStore
from xpuc.format.weights import as_stored, fix_values
from xpuc.ir.dialect import CHECKS
from xpuc.ir.functions import functions, programs
from xpuc.ir.ops import deep_recursion, element_of
from xpuc.ir.origin import Origin
from xpuc.ir.verifier import WELL_FORMED
from xpuc.passes.base import Pass
from xpuc.passes.choose_scatters import ChooseScatters
from xpuc.passes.eliminate_fp64 import EliminateFp64
from xpuc.passes.fusion.fuse import Fuse
from xpuc.passes.layouts import Layouts, matrix_elements, matrix_panels
from xpuc.passes.legalize_device import LegalizeDevice
from xpuc.passes.lower_precision import LowerPrecision
from xpuc.passes.order import LEGALIZING, OPTIMIZING, PLACING
from xpuc.passes.plan_memory import PlanMemory
from xpuc.passes.quantize import Quantize
from xpuc.passes.split_k import SplitK
from xpuc.passes.splitting.split_tensors import SplitTensors
from xpuc.passes.widen_halves import WidenHalves
from xpuc.support.errors import XpucError
from xpuc.support.pages import release_pages
from xpuc.targets.profiles import RESERVE_STEP, Target
from xpuc.version import __version__

_RESERVES = (RESERVE_STEP, 2 * RESERVE_STEP)
"""The registers that a kernel leaves free at its second and at its last try."""


class Dumps:
    """`--dump-ir`: the module after each stage, and each kernel. With no folder it writes nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._stages = 0

    def stage(self, name: str, module: ir.Module) -> None:
        if self._folder is not None:
            _write(
                self._folder / f"{self._stages:02}-{name}.mlir",
                module.operation.get_asm(enable_debug_info=True),
            )
            self._stages += 1

    def kernel_writer(self, target: Target) -> Callable[[str, str], None] | None:
        folder = self._folder
        return (
            None if folder is None else lambda name, text: _write(folder / target.name / f"{name}.mlir", text)
        )


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise XpucError(f"cannot write {path}: {error.strerror}", "dump the IR to another folder") from error


def compile_model(
    sources: Mapping[str, Source], options: CompileOptions, progress: Callable[[str], None] | None = None
) -> Artifact:
    """An artifact with an entry point for each source. Calling the model runs the first."""
    report = progress or (lambda stage: None)
    dumps = Dumps(options.dump_ir)
    imported = import_entries(sources, progress)
    if options.prevents_overflow:
        mark_wide_calls(imported, options.wide_entries)
    dumps.stage("imported", imported.module)

    report("optimize")
    with deep_recursion(), NativeBuilder() as natives:
        planned = _plan_targets(imported.module, options, dumps)
        variants, modules = _build_variants(planned, users_fp64(imported.module), options, natives, report)

    if options.quantize:
        report("quantize")
    any_module = next(iter(planned.values()))
    weights, values = _stored_weights(imported, any_module)
    signatures = {
        entry: replace(signature, checks=signature.checks + _host_checks(planned, entry))
        for entry, signature in imported.signatures.items()
    }
    tools = {"xpuc": __version__, "torch": version("torch"), "torch-mlir": version("torch-mlir")}
    manifest = Manifest(
        tools=tools | natives.tools,
        options={"fp64": options.fp64, "precision": options.precision, "quantize": options.quantize},
        signatures=signatures,
        weights=fix_values(weights, values, imported.read),
        variants=tuple(variants),
        main=next(iter(sources)),
    )
    return Artifact(manifest, modules | natives.binaries, values)


def _build_variants(
    planned: Mapping[Target, ir.Module],
    fp64_calls: list[Origin],
    options: CompileOptions,
    natives: NativeBuilder,
    report: Callable[[str], None],
) -> tuple[list[Variant], dict[str, bytes]]:
    """With their SPIR-V. A kernel that spills is planned again, with registers in reserve."""
    cache, dumps = KernelCache(options.tuning, keep_text=options.dump_ir is not None), Dumps(options.dump_ir)
    generated: dict[Target, Variant] = {}
    modules: dict[Target, dict[str, bytes]] = {}
    reserves: dict[Target, dict[int, int]] = {target: {} for target in planned}
    pending = list(planned)
    for next_reserve in (*_RESERVES, None):
        for target in pending:
            report(f"generate {target.name}")
            plan, dump = planned[target], dumps.kernel_writer(target)
            builder = VariantBuilder(target, cache, dump, options.tunable, reserves[target])
            variant = _generate(builder, plan, options)
            generated[target] = report_fp64(variant, fp64_calls, plan, target, options.fp64)
            modules[target] = builder.modules
            natives.start(target, generated[target], builder.modules)
        variants = natives.finish(list(generated.values()), report)
        spilling = dict(zip(planned, map(_spilling, variants), strict=True))
        if next_reserve is None or not (pending := [target for target in planned if spilling[target]]):
            break
        for target in pending:
            reserves[target] |= dict.fromkeys(spilling[target], next_reserve)
    return variants, {member: content for each in modules.values() for member, content in each.items()}


def _spilling(variant: Variant) -> list[int]:
    """The numbers of its kernels that spill."""
    return [number for number, each in enumerate(variant.kernels) if each.native and each.native.spill_bytes]


def kernel_texts(planned: ir.Module, target: Target, options: CompileOptions) -> dict[str, str]:
    """Code generation alone: each kernel in the `spirv` dialect, by name."""
    texts: dict[str, str] = {}
    cache = KernelCache(options.tuning, keep_text=True)
    builder = VariantBuilder(target, cache, texts.__setitem__, options.tunable)
    variant = builder.build(planned, partial(_plan_probe, target, planned.context))
    check_modules(variant, builder.modules, target)
    return texts


def _host_checks(planned: Mapping[Target, ir.Module], entry: str) -> tuple[Check, ...]:
    """Those of all targets, which share the signature."""
    found = (functions(module)[entry].op for module in dict.fromkeys(planned.values()))
    listed = dict.fromkeys(check for op in found for check in CHECKS.get(op, ()))
    return tuple(Check(0, "<=", slack, message) for slack, message in listed)


def _generate(builder: VariantBuilder, plan: ir.Module, options: CompileOptions) -> Variant:
    reproducer = partial(reproduce_generation, plan, builder.target, options)
    with reporting(f"code generation for {builder.target.name}", reproducer):
        variant = builder.build(plan, partial(_plan_probe, builder.target, plan.context))
        check_modules(variant, builder.modules, builder.target)
    return variant


def _plan_targets(imported: ir.Module, options: CompileOptions, dumps: Dumps) -> dict[Target, ir.Module]:
    """Targets that are legalized alike and get the same optimizing passes share their result.

    They also share the parts of large tensors, which are made for the one that allocates least.
    """
    start = PassHistory(imported.operation.get_asm(enable_debug_info=True), options)
    with reporting("the front end", partial(start.reproduce, options.profiles[0])):
        WELL_FORMED.check(imported, "the module has")
    alike: dict[tuple[str, tuple[Pass, ...]], tuple[ir.Module, PassHistory, list[Target]]] = {}
    for target in options.profiles:
        module = ir.Module.parse(start.source, imported.context)
        history = _run(_passes(LEGALIZING, target, options), module, start, target, dumps)
        passes = [each for each in _passes(OPTIMIZING, target, options) if not isinstance(each, SplitTensors)]
        key = module.operation.get_asm(assume_verified=True), tuple(passes)
        alike.setdefault(key, (module, history, []))[2].append(target)
    planned: dict[Target, ir.Module] = {}
    for module, history, targets in alike.values():
        least = min(targets, key=lambda target: target.max_allocation)
        history = _run(_passes(OPTIMIZING, least, options), module, history, targets[0], dumps)
        planned |= _place(module, history, targets, dumps)
    return {target: planned[target] for target in options.profiles}


def _place(
    fused: ir.Module, history: PassHistory, targets: Sequence[Target], dumps: Dumps
) -> dict[Target, ir.Module]:
    """Only the packing of weights, and running in the host's memory, set targets apart."""
    elements = matrix_elements(fused) if any(target.matrices for target in targets) else set()
    kinds = {
        target: (target.family == "cpu", *(matrix_panels(target, [each]) for each in sorted(elements)))
        for target in targets
    }
    source = fused.operation.get_asm(enable_debug_info=True) if len(set(kinds.values())) > 1 else None
    placed: dict[object, ir.Module] = {}
    for target, kind in kinds.items():
        if kind not in placed:
            placed[kind] = module = ir.Module.parse(source, fused.context) if placed else fused
            _run(_passes(PLACING, target, history.options), module, history, target, dumps)
    return {target: placed[kind] for target, kind in kinds.items()}


def _plan_probe(target: Target, context: ir.Context, test: KnownAnswerTest) -> ir.Module:
    module, options = test.module(context), CompileOptions()
    passes = _passes((*LEGALIZING, *OPTIMIZING, *PLACING), target, options)
    _run(passes, module, PassHistory(str(module), options), target, Dumps(None))
    test.mark(module)
    return module


def _passes(stage: Sequence[type[Pass]], target: Target, options: CompileOptions) -> list[Pass]:
    """A stage's passes with their options, less those that this compile has no use for."""
    narrow, quantize = options.narrow_element, options.quantize
    lowering = options.keeps_weights, options.prevents_overflow, quantize is not None
    is_cooperative = target.flavour == "shader" and bool(target.matrix)
    configured: dict[type[Pass], Pass | None] = {
        ChooseScatters: ChooseScatters(target),
        WidenHalves: WidenHalves(PRECISIONS[options.precision]) if options.precision else None,
        EliminateFp64: EliminateFp64(target, options.fp64),
        LegalizeDevice: LegalizeDevice(target),
        LowerPrecision: LowerPrecision(narrow, *lowering) if narrow else None,
        Quantize: Quantize(*QUANTIZATIONS[quantize]) if quantize else None,
        SplitK: SplitK(target.compute_units) if is_cooperative else None,
        SplitTensors: SplitTensors(target, options.covers_bounds),
        Fuse: Fuse(pairs_gemvs=is_cooperative),
        Layouts: Layouts(target),
        PlanMemory: PlanMemory(on_host=target.family == "cpu"),
    }
    return [each for kind in stage if (each := configured[kind] if kind in configured else kind())]


def _run(
    passes: Sequence[Pass], module: ir.Module, history: PassHistory, target: Target, dumps: Dumps
) -> PassHistory:
    for each in passes:
        history = history.run(each, module, target)
        dumps.stage(f"{target.name}-{each.name}", module)
    return history


# The weights as the artifact keeps them: in the types that the compiled programs take.

_HALF_TYPES = {"f16": "float16", "bf16": "bfloat16"}


def _stored_weights(imported: ImportedModel, module: ir.Module) -> tuple[tuple[Weight, ...], WeightStore]:
    taken = {
        each.part[0] if each.part and each.weight else each.weight: (element_of(argument), each.quantization)
        for program in programs(module)
        for argument, each in program.takes.items()
    }
    stored = {
        weight.name: _stored_forms(weight, *taken.get(weight.name, ("", None))) for weight in imported.weights
    }

    def arrays() -> Iterator[tuple[str, Array]]:
        for name, (weight, *_) in stored.items():
            value = imported.values[name]
            if form := weight.quantization:
                yield from zip((name, form.scales), quantize(value, form, name), strict=True)
            else:
                yield name, as_stored(value, weight)
            if value.flags.forc:
                release_pages(value.ctypes.data, value.nbytes)

    weights = tuple(weight for forms in stored.values() for weight in forms)
    nbytes = sum(count_bytes(weight.dtype, weight.shape) for weight in weights)
    return weights, WeightStore.collected(arrays(), nbytes)


def _stored_forms(weight: Weight, element: str, form: Quantization | None) -> list[Weight]:
    if not form:
        return [replace(weight, dtype=_HALF_TYPES.get(element, weight.dtype))]
    codes_shape, scales_shape = stored_shapes(form)
    codes = replace(weight, dtype="int8", shape=codes_shape, quantization=form)
    return [codes, Weight(form.scales, "bfloat16", scales_shape, "bfloat16")]
