"""Stepping into PyTorch's methods while it traces, and telling from the stack whose code called them."""

import contextlib
import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from xpuc.support.sites import Site

_TRACING = ("torch._", "torch.fx.", "torch.export.", "torch.utils._", "sympy.")
_PACKAGES = sys.stdlib_module_names | {
    "mpmath",
    "numpy",
    "sympy",
    "torch",
    "torchgen",
    "typing_extensions",
    "xpuc",
}
_CALLERS = {
    "torch.export._trace",
    "xpuc.compiler.frontend.eager.dry_run",
    "xpuc.compiler.frontend.tracing.replay",
    "xpuc.compiler.frontend.tracing.trace",
}
_RELAYS = {
    *("torch", "torch.overrides", "torch._tensor", "torch.fx.experimental.sym_node"),
    "xpuc.compiler.frontend.capture.known_values",
}
_RELAYING_FUNCTIONS = {"__torch_function__", "__format__", "_tensor_min_max"}
"""The last is export's stand-in for Python's `min` and `max`."""

INTERPRETERS: dict[CodeType, Callable[[Mapping[str, Any]], Site]] = {}
"""Functions that run a model's code, each with how to tell from its variables which line that is."""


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


def site_of(frame: FrameType | None) -> Site:
    """The innermost line of the model, from this frame out to where xpuc or export called it."""
    return innermost_site(itertools.takewhile(_is_inside_call, traceback.walk_stack(frame)))


def _is_inside_call(step: tuple[FrameType, int]) -> bool:
    return module_of(step[0]) not in _CALLERS


def innermost_site(frames: Iterable[tuple[FrameType, int]]) -> Site:
    """Of frames from the inside out: the first of the user's or a library's, or else of a torch.nn layer."""
    layer = Site()
    for frame, line in frames:
        code, module = frame.f_code, module_of(frame)
        if code in INTERPRETERS and (site := INTERPRETERS[code](frame.f_locals)):
            return site
        is_generated = code.co_filename.startswith("<") and "__name__" not in frame.f_globals
        if not (is_library(module) or is_generated):
            return _site(frame, line)
        if not layer and code.co_name == "forward" and module.startswith("torch.nn."):
            layer = _site(frame, line)
    return layer


def _site(frame: FrameType, line: int) -> Site:
    code = frame.f_code
    is_method = code.co_name == "forward" and code.co_varnames[:1] == ("self",)
    owner = f"{type(frame.f_locals.get('self')).__name__}." if is_method else ""
    return Site(code.co_filename, line, owner + code.co_name)


@functools.cache
def is_library(module: object) -> bool:
    """Whether a module of this name is Python's, NumPy's, PyTorch's or xpuc's, and so no part of a model."""
    return isinstance(module, str) and module.partition(".")[0] in _PACKAGES
