"""What a pass is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch_mlir import ir

from xpuc.ir.functions import Function, programs
from xpuc.ir.ops import erase_unused
from xpuc.ir.shapes import Shapes
from xpuc.ir.verifier import Invariant


@dataclass(frozen=True)
class Pass(ABC):
    """A named rewrite of a module. Each is a frozen dataclass whose fields are its options.

    An option that takes only some values lists them in its type: `Annotated[int, (4, 8)]`, or a range.
    """

    name: ClassVar[str]
    needs: ClassVar[tuple[Invariant, ...]] = ()
    """Checked before it runs."""
    ensures: ClassVar[tuple[Invariant, ...]] = ()
    """Checked after it has run. The last pass of a stage lists the stage's invariants here."""

    @abstractmethod
    def apply(self, module: ir.Module) -> None:
        """Rewrite `module` in place. Its context is current, and so is an unknown location."""

    def run(self, module: ir.Module) -> None:
        with module.context, ir.Location.unknown():
            for invariant in self.needs:
                invariant.check(module, f"{self.name} cannot take")
            self.apply(module)
            module.operation.verify()
            for invariant in self.ensures:
                invariant.check(module, f"{self.name} left")


class ProgramPass(Pass):
    """A pass that rewrites each program on its own. The ops that it leaves unused are then erased."""

    @abstractmethod
    def rewrite(self, program: Function, shapes: Shapes) -> None: ...

    def apply(self, module: ir.Module) -> None:
        shapes, found = Shapes(module), programs(module)
        for program in found:
            self.rewrite(program, shapes)
        # Not sooner, since `shapes` would take a new op for an erased one with the same address.
        for program in found:
            erase_unused(program.body)
