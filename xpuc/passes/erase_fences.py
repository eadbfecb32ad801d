"""Once upstream's passes have run, nothing needs to be kept from looking into a branch or a loop."""

from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import tensor

from xpuc.ir.dialect import FENCE
from xpuc.ir.functions import programs
from xpuc.passes.base import Pass


@dataclass(frozen=True)
class EraseFences(Pass):
    name = "erase-fences"

    def apply(self, module: ir.Module) -> None:
        for fence in [op for program in programs(module) for op in program.operations if op.name == FENCE]:
            (source,), type = fence.operands, fence.result.type
            with ir.InsertionPoint(fence), fence.location:
                fence.result.replace_all_uses_with(
                    source if source.type == type else tensor.cast(type, source)
                )
            fence.erase()
