"""What a loader returns, whatever the kind of file."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from xpuc.compiler.frontend import Source


@dataclass(frozen=True)
class Loaded:
    """A model on the CPU, ready for inference."""

    model: torch.nn.Module | ExportedProgram
    default: Source | None = None
    """The model with the inputs that the file stores or implies."""
    tokenizer: Any = None
