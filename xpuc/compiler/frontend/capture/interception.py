"""Stepping into PyTorch's methods while it traces, and telling from the stack whose code called them."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType

_TRACING = ("torch._", "torch.fx.", "torch.export.", "torch.utils._", "sympy.")
_RELAYS = {"torch", "torch.overrides", "torch._tensor", "torch.fx.experimental.sym_node"}
_RELAYING_FUNCTIONS = {"__torch_function__", "__format__", "_tensor_min_max"}
"""The last is export's stand-in for Python's `min` and `max`."""


@contextlib.contextmanager
def replacing(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives a class or a module another attribute for a while."""
    own = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in own:
            setattr(owner, name, own[name])
        else:
            delattr(owner, name)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def caller(*, past_relays: bool = True) -> FrameType:
    """The frame that called the current function, skipping Python's library and PyTorch's wrappers."""
    frame = sys._getframe(2)
    while frame.f_back and (_is_pythons(module_of(frame)) or (past_relays and _is_relay(frame))):
        frame = frame.f_back
    return frame


@functools.cache
def _is_pythons(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _is_relay(frame: FrameType) -> bool:
    return module_of(frame) in _RELAYS or frame.f_code.co_name in _RELAYING_FUNCTIONS


def runs_in_eager(frame: FrameType) -> bool:
    """Whether it is the model's code or a library's, such as `torch.nn`, and no part of tracing."""
    return not module_of(frame).startswith(_TRACING)


@functools.cache
def is_foreign(module: str) -> bool:
    """Whether the module's author may never have heard of symbolic sizes."""
    return module.partition(".")[0] not in ("torch", "sympy", "xpuc") and not _is_pythons(module)


def site_of(frame: FrameType | None) -> str:
    """The innermost line of the model, from this frame out to where export called it."""
    while frame and module_of(frame) != "torch.export._trace":
        if is_foreign(module_of(frame)):
            return f"{PurePath(frame.f_code.co_filename).name}:{frame.f_lineno} in {frame.f_code.co_name}"
        frame = frame.f_back
    return ""
