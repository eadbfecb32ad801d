"""What a variant says about the user's float64: what became of each site, and what emulation costs."""

from dataclasses import replace
from pathlib import PurePath

from torch_mlir import ir

from xpuc.compiler.codegen.generate import work_of
from xpuc.compiler.codegen.math.emulation import computes_f64, emulation_work, is_emulated
from xpuc.format.manifest import Fp64Site, Fp64Treatment, Variant
from xpuc.ir.dispatches import dispatches_of
from xpuc.ir.functions import INIT, programs
from xpuc.ir.ops import walk
from xpuc.ir.origin import Origin, origins_of
from xpuc.ir.shapes import Shapes
from xpuc.targets.profiles import Target

_LAUNCH_WORK = 2**20
"""Multiply-adds that a GPU could do in the time that any launch takes."""

_CONVERSIONS = ("arith.extf", "arith.truncf")


def users_fp64(imported: ir.Module) -> list[Origin]:
    """The calls that the user made in float64, in the order of their lines, wherever their files lie."""
    locations = dict.fromkeys(op.location for op in walk(imported.operation))
    origins = dict.fromkeys(each for location in locations for each in origins_of(location) if each.user_f64)
    return sorted(origins, key=lambda origin: (PurePath(origin.file).name, origin.line))


def report_fp64(
    variant: Variant, calls: list[Origin], planned: ir.Module, target: Target, mode: str
) -> Variant:
    if not calls:
        return variant
    ops = list(filter(computes_f64, walk(planned.operation)))
    if mode == "demote":
        ops = [op for op in ops if op.name not in _CONVERSIONS]
    emulated = {origin for op in ops if is_emulated(op, target) for origin in origins_of(op)}
    usual: Fp64Treatment = "demoted" if mode == "demote" else "native" if target.fp64 else "emulated"

    operators: dict[tuple[str, Fp64Treatment], dict[str, None]] = {}
    for call in calls:
        operators.setdefault((call.site, "emulated" if call in emulated else usual), {})[call.operator] = None
    sites = tuple(Fp64Site(source, tuple(names), how) for (source, how), names in operators.items())
    return replace(variant, fp64_sites=sites, emulation_percent=_emulation_percent(planned, target))


def _emulation_percent(planned: ir.Module, target: Target) -> int:
    with planned.context, ir.Location.unknown():
        shapes = Shapes(planned)
        entries = [program for program in programs(planned) if program.name != INIT]
        dispatches = [each for program in entries for each in dispatches_of(program, shapes).values()]
        emulation = sum(emulation_work(each, target).typical for each in dispatches)
        total = sum(work_of(each, target, on_matrix_unit=False).typical + _LAUNCH_WORK for each in dispatches)
    return 100 * emulation // max(total, 1)
