"""A module or a program, with its examples, as an exported program."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.exc import UserError, UserErrorType
from torch.export import ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.nn.modules import transformer
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.capture.detection import keeping_torchvision_operators
from xpuc.compiler.frontend.capture.examples import fits_input
from xpuc.compiler.frontend.capture.experts import capturing_experts
from xpuc.compiler.frontend.capture.interception import replacing
from xpuc.compiler.frontend.capture.known_shapes import knowing_shapes
from xpuc.compiler.frontend.capture.shortcuts import taking_shortcuts
from xpuc.compiler.frontend.capture.sources import recording_sites, site_of_exception, summary_of
from xpuc.compiler.frontend.graphs import tensors_in
from xpuc.compiler.frontend.sizes.assumptions import (
    Assumptions,
    dropping_identities,
    note_assumptions,
    recording_floor_divisions,
    recording_model,
    recording_operators,
)
from xpuc.compiler.frontend.sizes.keys import refusing_sizes_as_keys
from xpuc.compiler.frontend.sizes.plain_numbers import floats_in_order, passing_for_numbers
from xpuc.compiler.frontend.sizes.ranges import Ranges, note_ranges
from xpuc.compiler.frontend.sizes.squeezes import RankReads
from xpuc.compiler.frontend.tracing.host import exact_slices
from xpuc.compiler.frontend.tracing.trace import user_inputs
from xpuc.support.errors import XpucError

Model: TypeAlias = torch.nn.Module | ExportedProgram

_CAPTURE_HINT = (
    "check that the model runs on the example inputs or --input, on every side of its branches, "
    "and returns only tensors (for a Hugging Face model, set use_cache=False)"
)
_DYNAMIC_HINT = (
    "give each dynamic dimension a size of 2 or more in the example, since export fixes a size of 1, and "
    "declare ranges that the model allows. If the model fixes a size, as int(n) or a Python loop over that "
    "axis does, leave it out of dynamic_shapes"
)
_VALUE_HINT = (
    "compute with the tensor itself or with its item(), and write a loop whose count is data "
    "with torch.while_loop or as operators on whole tensors"
)
_NUMPY_HINT = "compute with Python's operators or its module math, as in n ** 0.5 or math.sqrt(n)"
_SHAPES_HINT = 'give each input a dict of its dynamic axes: dynamic_shapes=({0: torch.export.Dim("batch")},)'
_INDEX_HINT = "make the input of indices an integer one, as in --input 1x128:int64"
_SCRIPT_HINT = "write it to a file with torch.jit.save, and compile that file"
_RESULT_HINT = (
    "compile a module that calls the model and returns tensors, alone or in tuples, lists and dicts"
)
_CACHE_HINT = "set use_cache=False, in the model's config or in kwargs, so that it returns no KV cache"
_RANGE_HINT = "the model takes only one size there: give that size instead of a range"


@dataclass(frozen=True)
class Source:
    """What one entry point is made from."""

    model: Model
    args: Sequence[Any] | None = None
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None
    invariant: str = ""
    """A dimension that counts rows whose bits must not depend on their number."""
    decodes: bool = False
    """Whether those are the texts of a batch that decodes."""


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """PyTorch logs and warns about its own internals, and logs the errors that it then raises."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    # torch-mlir logs to the root logger, which would give itself a handler and so defeat `basicConfig`.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.root.removeHandler(placeholder)
        logging.disable(disabled)


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """What any export needs around it."""
    with (
        # Export prints the partial graph when it meets a branch on data.
        contextlib.redirect_stderr(io.StringIO()),
        # nn.Transformer reads a mask to see whether it is the causal one. Applying it gives the same result.
        replacing(transformer, "_detect_is_causal_mask", _is_declared_causal),
        capturing_experts(),
    ):
        yield


def exported(export: Callable[[], ExportedProgram]) -> ExportedProgram:
    """Runs an export, and notes on its program what it assumed about sizes."""
    assumptions = Assumptions()
    with (
        exporting(),
        refusing_sizes_as_keys(),
        passing_for_numbers(),
        floats_in_order(),
        taking_shortcuts(),
        recording_sites(),
        recording_model(assumptions),
        recording_floor_divisions(assumptions),
        recording_operators(assumptions),
        dropping_identities(),
        exact_slices(),
        keeping_torchvision_operators(),
        knowing_shapes(),
        RankReads(assumptions),
    ):
        program = export()
    note_assumptions(program, assumptions)
    return program


def _is_declared_causal(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    return is_causal is True


def exported_program(source: Source) -> ExportedProgram:
    program = _export(source.model, source) if isinstance(source.model, torch.nn.Module) else _given(source)
    note_ranges(program, source.dynamic_shapes)
    return program


def _given(source: Source) -> ExportedProgram:
    if not isinstance(model := source.model, ExportedProgram):
        raise XpucError(
            f"cannot compile an object of type {type(model).__name__}",
            "pass a torch.nn.Module, an ExportedProgram or the path of a model file",
        )
    if not isinstance(source.dynamic_shapes, Ranges | None):
        raise XpucError(
            "dynamic_shapes cannot change a program that is already exported",
            "give dynamic_shapes to torch.export.export, or compile the module itself",
        )
    _check_examples(model, tensors_in(example_arguments(source.args, source.kwargs)))
    return model


def _export(module: torch.nn.Module, source: Source) -> ExportedProgram:
    name, dynamic_shapes = type(module).__name__, source.dynamic_shapes
    if source.args is None and source.kwargs is None:
        raise XpucError(
            f"compiling {name} needs example inputs", "pass them as a tuple: compile(model, (x,))"
        )
    positional, named = example_arguments(source.args, source.kwargs)
    has_ranges = isinstance(dynamic_shapes, Ranges)
    if has_ranges:
        dynamic_shapes = dynamic_shapes.for_export(module, positional, named)
    export = partial(
        torch.export.export, module, positional, named, dynamic_shapes=dynamic_shapes, strict=False
    )
    try:
        with ScalarIndices():
            return exported(export)
    except Exception as error:
        site = site_of_exception(error)
        if isinstance(error, XpucError) and not site:
            raise
        raise XpucError(
            f"torch.export cannot capture {name}{site.at}: {_problem(error)}",
            _hint_for(error, module, has_ranges),
        ) from error


def _problem(error: Exception) -> str:
    if _needs_value(error):
        return "its Python code needs a value from a tensor as a plain number"
    if _given_to_numpy(error) is not None:
        return "it gives a dynamic size to NumPy"
    return summary_of(error)


def _needs_value(error: Exception) -> bool:
    number = _given_to_numpy(error)
    is_from_data = number is not None and bool(free_unbacked_symbols(number))
    return is_from_data or isinstance(error, GuardOnDataDependentSymNode)


def _given_to_numpy(error: Exception) -> torch.SymInt | torch.SymFloat | None:
    """A ufunc looks for a method of its own name on what is no number."""
    operand = error.__cause__.obj if isinstance(error.__cause__, AttributeError) else None
    return operand if isinstance(operand, torch.SymInt | torch.SymFloat) else None


def _hint_for(error: Exception, module: torch.nn.Module, has_ranges: bool) -> str | None:
    """By the error's type or, where that is a general one, by the function that raised it."""
    raiser = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1].f_code.co_name
    kind = error.error_type if isinstance(error, UserError) else None
    if isinstance(error, XpucError):
        return error.hint
    if isinstance(module, torch.jit.ScriptModule):
        return _SCRIPT_HINT
    if _needs_value(error):
        return site_of_exception(error).hint(_VALUE_HINT)
    if _given_to_numpy(error) is not None:
        return site_of_exception(error).hint(_NUMPY_HINT, "make that dimension static")
    if kind == UserErrorType.CONSTRAINT_VIOLATION or raiser == "make_constraints":
        return _RANGE_HINT if has_ranges else _DYNAMIC_HINT
    if kind == UserErrorType.INVALID_INPUT:
        return _SHAPES_HINT
    if raiser == "flat_fn" and not site_of_exception(error):
        return _CACHE_HINT if _may_return_cache(module) else _RESULT_HINT
    return _INDEX_HINT if _has_float_indices(error) else _CAPTURE_HINT


def _may_return_cache(module: torch.nn.Module) -> bool:
    """A model of transformers does by default."""
    return any(getattr(getattr(each, "config", None), "use_cache", False) for each in module.modules())


def _has_float_indices(error: Exception) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    lookups = (frame for frame in frames if frame.f_code is torch.nn.functional.embedding.__code__)
    return any(torch.is_tensor(ids := each.f_locals["input"]) and ids.is_floating_point() for each in lookups)


def sizes_with_lower_bounds(source: Source) -> set[str]:
    """The sizes that `dynamic_shapes` gives a minimum above 1, as export spells them: `L['x'].size()[0]`."""
    found: set[str] = set()
    for spelling, _, axis, dim in declared_dims(source):
        root = getattr(dim, "root", dim)
        if (getattr(root, "min", None) or 0) > 1:
            found.update([f"{spelling}.size()[{axis}]", getattr(root, "__name__", "")])
    return found


def declared_dims(source: Source) -> list[tuple[str, int, int, Any]]:
    """Each of `dynamic_shapes`, after its input's spelling, its place among the tensors, and the axis."""
    shapes, found = source.dynamic_shapes, []
    if not (isinstance(source.model, torch.nn.Module) and shapes and isinstance(shapes, dict | tuple | list)):
        return []
    arguments = example_arguments(source.args, source.kwargs)
    places = {id(each): place for place, each in enumerate(tensors_in(arguments))}

    def visit(path: Any, example: Any, dims: Any) -> None:
        listed = enumerate(dims) if isinstance(dims, tuple | list) else ()
        for axis, dim in dims.items() if isinstance(dims, dict) else listed:
            found.append((f"L{pytree.keystr(path)}", places[id(example)], axis % example.ndim, dim))

    # Export says what is wrong with shapes that do not fit the examples.
    with contextlib.suppress(UserError, ValueError, TypeError, LookupError, ZeroDivisionError):
        examples = _combine_args(source.model, *arguments)
        by_name = shapes if isinstance(shapes, dict) else dict(zip(examples, shapes, strict=True))
        _tree_map_with_path(visit, examples, by_name, tree_name="inputs")
    return found


def example_arguments(
    args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(args, torch.Tensor | np.ndarray):
        args = (args,)
    if not isinstance(args, tuple | list | None) or not isinstance(kwargs, Mapping | None):
        raise XpucError(
            "the example inputs must be a tuple `args` and a dict `kwargs`",
            'for example compile(model, (x,), kwargs={"mask": mask})',
        )
    seen: set[int] = set()

    def distinct(example: Any) -> Any:
        if isinstance(example, np.ndarray):
            return torch.from_numpy(example.copy())
        if not isinstance(example, torch.Tensor):
            return example
        # Given one tensor twice, export reads both parameters from the same input.
        if id(example) in seen:
            return example.detach().clone()
        seen.add(id(example))
        return example

    return pytree.tree_map(distinct, tuple(args or ())), pytree.tree_map(distinct, dict(kwargs or {}))


def _check_examples(program: ExportedProgram, given: list[torch.Tensor]) -> None:
    """An exported program needs no examples, but ones that it would refuse show a misunderstanding."""
    expected = tensors_in(user_inputs(program))
    if not given or (
        len(given) == len(expected) and all(any(fits_input(g, e) for g in given) for e in expected)
    ):
        return
    raise XpucError(
        f"the program was exported for {_list(expected)}, and the examples are {_list(given)}",
        "leave the examples out, or export the model again with them",
    )


def _list(tensors: list[torch.Tensor]) -> str:
    return ", ".join(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors) or "no tensors"


# `x[:, i] = y` with a 0-d tensor `i`. PyTorch would read `i` into Python, which export cannot capture.


class ScalarIndices(TorchFunctionMode):
    """Makes such an assignment an `index_put_` on the view that the other indices choose."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__setitem__:
            x, index, values = args
            parts = index if isinstance(index, tuple) else (index,)
            if any(map(_is_scalar, parts)) and all(_is_scalar(part) or _is_basic(part) for part in parts):
                return _assign(x, parts, values)
        return func(*args, **(kwargs or {}))


def _is_scalar(part: object) -> bool:
    return isinstance(part, Tensor) and part.ndim == 0 and part.dtype in (torch.int32, torch.int64)


def _is_basic(part: object) -> bool:
    return part is None or part is ... or isinstance(part, slice) or type(part) in (int, torch.SymInt)


def _assign(x: Tensor, parts: tuple[Any, ...], values: Any) -> None:
    skipped = x.ndim - sum(part is not None and part is not ... for part in parts)
    indices: list[Tensor | None] = []
    for part in parts:
        if part is ...:
            indices += [None] * skipped
        elif not isinstance(part, int | torch.SymInt):
            indices.append(part if _is_scalar(part) else None)
    others = tuple(slice(None) if _is_scalar(part) else part for part in parts)
    # Without a view, a large KV cache is written in place.
    is_whole = all(part is ... or part == slice(None) for part in others)
    view = x if is_whole else x[others]
    values = values.to(x.dtype) if isinstance(values, Tensor) else x.new_full((), values)
    while values.ndim > view.ndim - sum(map(_is_scalar, parts)) and values.shape[0] == 1:
        values = values[0]
    torch.ops.aten.index_put_(view, indices, values)
