"""The errors that the loaders of several kinds of file share."""

import shlex
from collections.abc import Iterable
from importlib.metadata import version

from xpuc.support.errors import XpucError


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
        f"{file} is from a PyTorch that is incompatible with {version('torch')}: {reason}",
        "save it again with this PyTorch, or save its state dict and give that with --model",
    )


def cut_short(file: object) -> XpucError:
    return XpucError(f"{file} is cut short or damaged", "download, copy or save it again")
