"""Overruling the cost models, and finding the kernels that came of it."""

from xpuc.compiler.codegen.schedules.gpu.attention_tiles import AttentionPlanner
from xpuc.compiler.codegen.schedules.gpu.gemm_tiles import Planner


def force_tile(monkeypatch, tile):
    monkeypatch.setattr(Planner, "ranked", lambda _: [tile])


def force_xmx_tile(monkeypatch, patch, patches):
    """`patch` counts instructions, down and across, and `patches` is as in `GpuTile`."""
    ranked = Planner.ranked

    def only(planner):
        m, n, _ = planner.instruction.shape
        wanted = (patch[0] * m, patch[1] * n, patches)
        return [
            each for each in ranked(planner) if (each.patch_rows, each.patch_columns, each.patches) == wanted
        ]

    monkeypatch.setattr(Planner, "ranked", only)


def force_attention_tile(monkeypatch, **attributes):
    fits = AttentionPlanner._fits

    def only(planner, tile):
        return all(getattr(tile, name) == value for name, value in attributes.items()) and fits(planner, tile)

    monkeypatch.setattr(AttentionPlanner, "_fits", only)


def launched(variant, schedule="", entry="main"):
    """The kernel of each of a call's launches, if its schedule starts so. A probe's are not among them."""
    kernels = [variant.kernels[launch.kernel] for launch in variant.programs[entry].launches]
    return [kernel for kernel in kernels if kernel.schedule.startswith(schedule)]
