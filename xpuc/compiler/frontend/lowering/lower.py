"""From a traced graph to linalg on tensors, and finding the nodes to blame when that fails."""

import operator
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from xpuc.compiler.failures import save_ir
from xpuc.compiler.frontend.lowering.direct.routines import restore_routines
from xpuc.compiler.frontend.lowering.importer import import_graph
from xpuc.compiler.frontend.sizes.symbols import Symbols
from xpuc.compiler.frontend.tracing.templates import HOST
from xpuc.ir.dialect import EXPAND_CODES, FENCE, ROUTINE, SIZE
from xpuc.ir.host_ops import HOST_OPS
from xpuc.ir.ops import new_context, run_upstream, walk
from xpuc.ir.origin import Origin, origins_of
from xpuc.support.errors import XpucError

_TO_BACKEND = "torchdynamo-export-to-torch-backend-pipeline"
_TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"
_CONTRACT = ",torch-verify-linalg-on-tensors-backend-contract"
"""The last pass of that, which would reject xpuc's own ops. `_is_left_over` does its job."""
_CLEANING = ("lower-affine", "symbol-dce", "canonicalize", "cse")
_DIALECTS = {"arith", "complex", "func", "linalg", "math", "tensor", "tm_tensor"}
_OTHER_OPS = {"builtin.module", "cf.assert", EXPAND_CODES, FENCE, ROUTINE, SIZE, *HOST_OPS}
_REFUSED_OPS = {"tm_tensor.sort", "tm_tensor.topk", "tensor.insert", "tensor.generate"}


class LoweringError(Exception):
    """torch-mlir's own account of a failure, which is for xpuc's developers and not for its users."""

    def __init__(self, message: str, origins: list[Origin]) -> None:
        super().__init__(message)
        self.origins = origins


def lower(graph: fx.Graph, symbols: Symbols, context: ir.Context | None = None) -> ir.Module:
    with _as_lowering_error():
        module = import_graph(graph, symbols, context or new_context())
    lower_imported(module)
    return module


def lower_imported(module: ir.Module) -> None:
    """From the torch dialect, in place."""
    with _as_lowering_error():
        module.operation.verify()
        passes = str(PassManager.parse(f"builtin.module({_TO_LINALG})", module.context))
        to_linalg = passes.removeprefix("builtin.module(").removesuffix(f"{_CONTRACT})")
        run_upstream(module, _TO_BACKEND, to_linalg, *_CLEANING)
        restore_routines(module)
        module.operation.verify()
    if leftovers := list(filter(_is_left_over, walk(module.operation))):
        raise LoweringError(f"{leftovers[0].name} remains", [o for op in leftovers for o in origins_of(op)])


@contextmanager
def _as_lowering_error() -> Iterator[None]:
    try:
        yield
    except ir.MLIRError as error:
        origins = [origin for note in error.error_diagnostics for origin in origins_of(note.location)]
        raise LoweringError(str(error), origins) from None
    except XpucError:
        raise
    except Exception as error:
        # The importer reports what it lacks with assertions, KeyError and whatever else comes.
        raise LoweringError(repr(error), []) from error


def _is_left_over(op: ir.Operation) -> bool:
    name = op.name
    return name in _REFUSED_OPS or (name.partition(".")[0] not in _DIALECTS and name not in _OTHER_OPS)


def failing_nodes(graph: fx.Graph, symbols: Symbols, refused: Container[Origin]) -> list[fx.Node]:
    """The nodes that do not lower on their own, of calls not yet refused. torch-mlir stops at the first."""
    context = new_context()
    verdicts: dict[str, bool] = {}
    failing = []
    for node in graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem or "val" not in node.meta:
            continue
        if node.meta["origin"] in refused or HOST in node.meta:
            continue
        kind = str(
            (node.target, fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val")))
        )
        if kind not in verdicts:
            verdicts[kind] = _lowers(_alone(node), symbols, context)
        if not verdicts[kind]:
            failing.append(node)
    return failing


def _lowers(graph: fx.Graph, symbols: Symbols, context: ir.Context) -> bool:
    try:
        lower(graph, symbols, context)
    except LoweringError:
        return False
    return True


def _alone(node: fx.Node) -> fx.Graph:
    """A graph of this node, which takes its tensors and whichever inputs have the symbols in their shapes."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    inputs = [each for each in node.graph.find_nodes(op="placeholder") if _is_symbolic(each.meta["val"])]
    for source in dict.fromkeys([*inputs, *node.all_input_nodes]):
        if isinstance(source.meta.get("val"), torch.Tensor):
            copies[source] = graph.placeholder(source.name)
            copies[source].meta["val"] = source.meta["val"]
    for source in node.all_input_nodes:
        if source not in copies:
            # The importer builds a size from its expression, whatever the node computes it from.
            copies[source] = graph.call_function(operator.pos, (0,))
            copies[source].meta = dict(source.meta)

    parts = [user for user in node.users if user.target is operator.getitem]
    for source in (node, *parts):
        copies[source] = graph.node_copy(source, copies.__getitem__)
    results = [copies[each] for each in parts or [node]]
    graph.output([each for each in results if isinstance(each.meta.get("val"), torch.Tensor)])
    fx.GraphModule(torch.nn.Module(), graph)
    return graph


def _is_symbolic(example: Any) -> bool:
    return any(isinstance(extent, torch.SymInt) for extent in example.shape)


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
