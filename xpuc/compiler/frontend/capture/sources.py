"""Finding the user's own line behind a node or an exception."""

import contextlib
import functools
import os
import re
import sys
import traceback
from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch import fx
from torch.utils import _pytree as pytree

from xpuc import compiler
from xpuc.compiler.frontend.capture.interception import innermost_site, replacing, site_of
from xpuc.compiler.frontend.decompositions.rules import is_integral
from xpuc.ir.origin import Origin
from xpuc.support.sites import Site

_FRAME = re.compile(r'File "(.+)", line (\d+), in ?(\S*)')
# The frames in a file may be from another machine, so PyTorch's are known by their place in any installation.
_TORCH_FILE = re.compile(r"(^|-packages[/\\])torch[/\\]")
_COMPILER = os.path.dirname(compiler.__file__) + os.sep
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, _COMPILER, "<eval_with_key>")


def current_site() -> Site:
    """The innermost line of the model that is running."""
    return site_of(sys._getframe())


@contextlib.contextmanager
def recording_sites() -> Iterator[None]:
    """Gives each traced node its innermost line. Export by itself keeps only those of `forward` methods."""
    forward_sites: dict[int, Site] = {}

    def describe(tracer: object, _: object) -> object:
        if (step := torch._C._current_autograd_node()) is not None:
            site = forward_sites.get(step._sequence_nr()) or current_site()
        else:
            # Autograd has just numbered the step that will compute this operator's gradient.
            site = current_site()
            forward_sites.setdefault(torch.autograd._get_sequence_nr() - 1, site)
        return site and SimpleNamespace(
            format=lambda: f'File "{site.file}", line {site.line}, in {site.function}'
        )

    # It would first describe the whole stack: a hundred frames for each node.
    unread = SimpleNamespace(extract=lambda: SimpleNamespace(summary=lambda: True))
    with (
        replacing(fx.proxy, "CapturedTraceback", unread),
        replacing(fx.proxy.TracerBase, "_filter_traceback_frames", describe),
    ):
        yield


def origin_of_node(node: fx.Node, call: int) -> Origin:
    classes = tuple(str(kind) for _, kind in node.meta.get("nn_module_stack", {}).values())
    place = _place(node.meta.get("stack_trace") or "", classes)
    return Origin(_operator_name(node), *place, _touches_f64(node), call)


@functools.lru_cache(maxsize=1024)
def _place(stack_trace: str, classes: tuple[str, ...]) -> tuple[str, int, str]:
    """The file, the line and the function."""
    # The compiler has `forward` methods of its own, such as the one that runs a TorchScript graph.
    frames = [frame for frame in _FRAME.findall(stack_trace) if not frame[0].startswith(_COMPILER)]
    if own_frames := [frame for frame in frames if is_users(frame[0])]:
        frames, classes = own_frames, tuple(kind for kind in classes if not kind.startswith("torch."))
    file, line, function = frames[-1] if frames else ("", 0, "")
    if function == "forward" and classes:
        function = f"{classes[-1].rpartition('.')[2]}.forward"
    return file, int(line), function


def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and not _TORCH_FILE.search(file)


def _operator_name(node: fx.Node) -> str:
    if isinstance(node.target, torch._ops.OpOverload):
        return str(node.target.overloadpacket)
    return str(getattr(node.target, "__name__", node.target))


def _touches_f64(node: fx.Node) -> bool:
    # Eager spaces integers out in float64, and the rounding of float32 would change them.
    if _operator_name(node) in ("aten.linspace", "aten.logspace") and is_integral(node.meta["val"].dtype):
        return True
    # It also weighs the pixels of a uint8 image in float64.
    if re.match(r"aten._?upsample_(?!nearest)", _operator_name(node)) and is_integral(node.meta["val"].dtype):
        return True
    values = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return any(getattr(value, "dtype", None) in (torch.float64, torch.complex128) for value in values)


def site_of_exception(error: BaseException) -> Site:
    """The innermost line of the model that was running, or nothing."""
    return innermost_site(reversed(list(traceback.walk_tb(error.__traceback__))))


def summary_of(error: BaseException) -> str:
    """The first paragraph of an error of PyTorch's, which may go on for pages, and the fixes it suggests."""
    text = str(error).strip()
    first = text.split("\n\n")[0].partition("Suggested fixes:")[0]
    first = re.sub(r"For more information, run with \S+", "", first)
    lines = [line.rstrip()[:400] for line in first.splitlines()[:4]]
    if fixes := re.search(r"Suggested fixes:(\n  .*)+", text):
        lines.append(fixes[0])
    return "\n".join(lines) or type(error).__name__
