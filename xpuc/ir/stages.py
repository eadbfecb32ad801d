"""What a pass needs of the module that it is given, and errors that name the pass to run first."""

from torch_mlir import ir

from xpuc.ir.functions import callee_of, functions, programs
from xpuc.ir.ops import is_tensor, walk
from xpuc.support.errors import XpucError


def require_generics(module: ir.Module, name: str) -> None:
    for program in programs(module):
        for op in program.operations:
            if op.name.startswith("linalg.") and op.name != "linalg.generic":
                raise _too_early(name, op.name, "normalize")


def require_resolved_shapes(module: ir.Module, name: str) -> None:
    for program in programs(module):
        asserts = [op for op in program.operations if op.name == "cf.assert"]
        for op in asserts + [op for op in walk(program.op) if op.name == "tensor.dim"]:
            raise _too_early(name, op.name, "resolve-shapes")


def require_unfused(module: ir.Module, name: str) -> None:
    for program in programs(module):
        if any(op.name == "func.call" for op in program.operations):
            raise XpucError(f"{name} cannot take the calls in @{program.name}", "run it before fuse")
        if not all(map(is_tensor, program.arguments + program.results)):
            raise XpucError(
                f"{name} needs @{program.name} to take and return ranked tensors only",
                "use a tensor of rank 0 for a scalar",
            )


def require_dispatches(module: ir.Module, name: str) -> None:
    dispatches = {key for key, each in functions(module).items() if "xpuc.domain" in each.op.attributes}
    for program in programs(module):
        for op in program.operations:
            if op.name != "func.call" or callee_of(op) not in dispatches:
                raise _too_early(name, op.name, "fuse")


def _too_early(name: str, found: str, earlier: str) -> XpucError:
    return XpucError(f"{name} cannot take {found}", f"run the pass {earlier} first")
