"""Saying what dynamo leaves to PyTorch. It tells a backend nothing of code in which it finds no graph."""

import inspect
import sys
from pathlib import PurePath
from traceback import FrameSummary

from torch._dynamo import external_utils
from torch._dynamo.callback import callback_handler
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.utils import graph_break_reasons

from xpuc.support.errors import warn_once

_SHARED = "this module, and until torch.compiler.reset() any other whose own class is from torch.nn,"
"""Dynamo calls all of those through one wrapper, and it is the wrapper that it gives up."""

_earlier_breaks = 0


def watch_for_breaks() -> None:
    """`torch.compiler.reset()` ends the watch."""
    if _report not in callback_handler.end_callbacks:
        callback_handler.register_start_callback(_count)
        callback_handler.register_end_callback(_report)
        _count(None)


def _count(_: object) -> None:
    global _earlier_breaks
    _earlier_breaks = len(graph_break_reasons)


def _report(_: object) -> None:
    """Runs when dynamo is done with a function, or while the error passes for which it gives one up."""
    if not _compiles_for_xpuc():
        return
    error = sys.exc_info()[1]
    if stack := getattr(error, "real_stack", None):
        is_shared = stack[0].filename == external_utils.__file__
        subject = _SHARED if is_shared else f"all of {stack[0].name}(), except the functions that it calls,"
        _warn(subject, str(error), stack)
        return
    for each in graph_break_reasons[_earlier_breaks:]:
        _warn("one step of the compiled code", each.reason, each.user_stack)


def _warn(subject: str, reason: str, stack: list[FrameSummary]) -> None:
    site = f" at {PurePath(stack[-1].filename).name}:{stack[-1].lineno}" if stack else ""
    summary = reason.strip().partition("\n")[0]
    warn_once(f"xpuc: {subject} stays in PyTorch, since torch.compile cannot capture it{site}: {summary}")


def _compiles_for_xpuc() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_compile":
        frame = frame.f_back
    backend = frame and frame.f_locals.get("compiler_fn")
    return bool(backend and getattr(innermost_backend(backend), "compiler_name", None) == "xpuc")
