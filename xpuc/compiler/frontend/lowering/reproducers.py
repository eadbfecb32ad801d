"""What repeats a fault of the front end."""

from pathlib import Path

import torch
from torch import fx
from torch.export import ExportedProgram

from xpuc.compiler.failures import save_ir
from xpuc.compiler.frontend.lowering.importer import import_graph
from xpuc.compiler.frontend.sizes.symbols import Symbols
from xpuc.ir.ops import new_context


def reproduce_import(program: ExportedProgram, folder: Path) -> list[str]:
    """Before there is any MLIR, the exported program is the IR. It holds the weights."""
    torch.export.save(program, folder / "input.pt2")
    return ["compile", str(folder / "input.pt2"), "-o", str(folder / "output.xpu")]


def reproduce_lowering(program: ExportedProgram, graph: fx.Graph, folder: Path) -> list[str]:
    try:
        module = import_graph(graph, Symbols(program), new_context())
        module.operation.verify()
    except Exception:
        return reproduce_import(program, folder)
    return ["opt", save_ir(folder, module.operation.get_asm(enable_debug_info=True)), "--lower"]
