"""What every kind of file gives."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from xpuc.compiler.frontend import Source
from xpuc.support.errors import XpucError


@dataclass(frozen=True)
class Loaded:
    """A model on the CPU, ready for inference."""

    model: torch.nn.Module | ExportedProgram
    default: Source | None = None
    """The model with the inputs that the file stores or implies."""
    tokenizer: Any = None


def flags(flag: str, values: Iterable[object]) -> str:
    """As they are typed in a shell."""
    return shlex.join(word for value in values for word in (flag, str(value)))


def needs_trust(file: object, reason: str, otherwise: str = "") -> XpucError:
    hint = "add --trust (in Python, trust=True) if you trust the file's author"
    return XpucError(
        f"{file} {reason}, so loading it could run code", f"{hint}, or {otherwise}" if otherwise else hint
    )


def incompatible(file: object, reason: str) -> XpucError:
    return XpucError(
        f"{file} is from a PyTorch that is incompatible with {torch.__version__}: {reason}",
        "save it again with this PyTorch, or save its state dict and give that with --model",
    )


def cut_short(file: object) -> XpucError:
    return XpucError(f"{file} is cut short or damaged", "download, copy or save it again")
