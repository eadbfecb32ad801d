"""What a pass is."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch_mlir import ir


class Pass(ABC):
    """A named rewrite of a module. Each is a frozen dataclass whose fields are its options."""

    name: ClassVar[str]

    @abstractmethod
    def apply(self, module: ir.Module) -> None:
        """Rewrite `module` in place. Its context is current, and so is an unknown location."""

    def run(self, module: ir.Module) -> None:
        with module.context, ir.Location.unknown():
            self.apply(module)
            module.operation.verify()
