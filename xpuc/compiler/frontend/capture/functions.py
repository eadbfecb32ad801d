"""Exporting a function of named state and named arguments, which may call autograd."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Container, Mapping
from functools import partial
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export._trace import _export
from torch.nn.attention import SDPBackend, sdpa_kernel

from xpuc.compiler.frontend.capture.export import Source, exported, quiet
from xpuc.compiler.frontend.capture.sources import site_of_exception, summary_of
from xpuc.compiler.frontend.eager.dry_run import DryRun
from xpuc.compiler.frontend.eager.other_paths import export_stateless_paths
from xpuc.compiler.frontend.paths.empty_axes import axes_from_zero
from xpuc.compiler.frontend.paths.explore import export_paths
from xpuc.compiler.frontend.sizes.branches import compare_branches
from xpuc.compiler.frontend.sizes.symbols import Symbols
from xpuc.support.errors import XpucError, explaining


def capture(
    function: Callable[[dict[str, Tensor], dict[str, Any]], Any],
    state: Mapping[str, Tensor],
    arguments: Mapping[str, Any],
    dynamic_shapes: Mapping[str, Any],
    *,
    differentiates: bool,
    culprit: str = "the training step",
    dry_run: DryRun | None = None,
    unsaved: Container[str] = (),
) -> ExportedProgram:
    """The program has the state as buffers under its names, and takes the arguments under theirs.

    The function may be traced several times, and `dry_run` undoes what each does to the model. The buffers
    in `unsaved` are not persistent.
    """
    holder = _holding(state, unsaved)

    def entry(*values: Any) -> Any:
        traced = dict(holder.named_buffers(remove_duplicate=False))
        return function(traced, dict(zip(arguments, values, strict=True)))

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in arguments]
    vars(entry)["__signature__"] = inspect.Signature(parameters)
    vars(holder)["forward"] = entry
    shapes = {name: dynamic_shapes[name] for name in arguments} if dynamic_shapes else None
    # The public export records calls above autograd, and so misses what they save for the backward pass.
    export = partial(
        _export,
        holder,
        tuple(arguments.values()),
        None,
        shapes,
        strict=False,
        pre_dispatch=not differentiates,
    )

    def export_once() -> ExportedProgram:
        with dry_run.restoring() if dry_run else contextlib.nullcontext():
            return exported(export)

    with (
        quiet(),
        blaming(culprit),
        sdpa_kernel(SDPBackend.MATH),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        empty_axes = axes_from_zero(Source(holder, tuple(arguments.values()), None, shapes))
        export_all = partial(export_paths, holder, export_once, empty_axes)
        program = (
            export_stateless_paths(holder, export_once, empty_axes, dry_run) if dry_run else export_all()
        )
        compare_branches(program, Symbols(program), export_all)
    return program


def _holding(state: Mapping[str, Tensor], unsaved: Container[str]) -> nn.Module:
    root = nn.Module()
    for name, tensor in state.items():
        *path, key = name.split(".")
        module: Any = root
        for step in path:
            if step not in module._modules:
                module._modules[step] = nn.Module()
            module = module._modules[step]
        module._buffers[key] = tensor
        if name in unsaved:
            module._non_persistent_buffers_set.add(key)
    return root


def blaming(culprit: str, function: object = None) -> contextlib.AbstractContextManager[None]:
    """Turns whatever goes wrong into an error that names the culprit, and the user's line if there is one."""

    def explain(error: Exception) -> XpucError:
        code = getattr(function, "__code__", None)
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code is code]
        own = f"{PurePath(code.co_filename).name}:{lines[-1]}" if code and lines else ""
        site = site_of_exception(error) or own
        return XpucError(
            f"{culprit} cannot be captured{f' at {site}' if site else ''}: {summary_of(error)}",
            "check that it runs in PyTorch at every size that may vary, and on every side of its branches",
        )

    return explaining(explain)
