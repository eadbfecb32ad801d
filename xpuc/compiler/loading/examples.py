"""From `--input` to the example tensors that export takes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.export import ExportedProgram

from xpuc.compiler.frontend import Source
from xpuc.compiler.frontend.capture.examples import made_up_tensor
from xpuc.compiler.frontend.capture.weights import dtype_name
from xpuc.compiler.frontend.sizes.ranges import Range, Ranges
from xpuc.compiler.frontend.tracing.trace import user_inputs
from xpuc.compiler.loading.errors import flags
from xpuc.compiler.loading.shape_syntax import Input
from xpuc.format.tensors import to_torch
from xpuc.support.errors import XpucError
from xpuc.support.wording import count

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_IMAGE_RANK = 4


def source_for(
    model: nn.Module | ExportedProgram, inputs: Sequence[Input], like: Source | None = None
) -> Source:
    """An input without a dtype takes that of its place in `like`, or else that of the model's weights."""
    if isinstance(model, ExportedProgram):
        return replace(like or Source(model), dynamic_shapes=_ranges_in_program(model, inputs))
    # An ONNX file declares its inputs, and `inputs` only narrow those.
    declared = getattr(model, "complete_inputs", None)
    inputs = declared(inputs) if declared else _bound_to_parameters(model, inputs)
    known = _dtypes_by_parameter(model, like)
    places = [*_parameters(model), *[""] * len(inputs)]
    generator = torch.Generator().manual_seed(0)
    args, kwargs = [], {}
    for place, each, shape in zip(places, inputs, _example_shapes(inputs), strict=False):
        dtype = (
            getattr(torch, each.dtype) if each.dtype else known.get(each.name or place, float_dtype(model))
        )
        example = _example(each, shape, dtype, generator)
        if each.name:
            kwargs[each.name] = example
        else:
            args.append(example)
    ranges = tuple(map(_ranges, inputs))
    return Source(model, tuple(args), kwargs, Ranges(ranges) if any(ranges) else None)


def lacking_inputs(file: object, module: nn.Module) -> XpucError:
    guess = _guess_input(module)
    required = _required(module)
    guesses = [replace(guess, name=name) for name in required] if len(required) > 1 else [guess]
    return XpucError(
        f"{file} does not say what inputs the model takes",
        f"add their shapes, for example {flags('--input', guesses)} (in Python, inputs= or example tensors)",
    )


def float_dtype(module: nn.Module) -> torch.dtype:
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)


def _parameters(module: nn.Module) -> dict[str, inspect.Parameter]:
    declared = inspect.signature(module.forward).parameters
    return {name: each for name, each in declared.items() if each.kind not in _VARIADIC}


def _required(module: nn.Module) -> list[str]:
    return [name for name, each in _parameters(module).items() if each.default is each.empty]


def _bound_to_parameters(module: nn.Module, inputs: Sequence[Input]) -> list[Input]:
    """Positional inputs, then named ones. Those without a name fill the places that the others leave."""
    kinds = {each.kind for each in inspect.signature(module.forward).parameters.values()}
    parameters = list(_parameters(module))
    takes = f"{type(module).__name__} takes {', '.join(parameters) or 'no input by name'}"
    named = [each for each in inputs if each.name]
    unnamed = [each for each in inputs if not each.name]
    for each in named:
        if each.name not in parameters and inspect.Parameter.VAR_KEYWORD not in kinds:
            raise XpucError(f"the model has no input {each.name!r}", f"{takes}; or leave out `{each.name}=`")
    free = [name for name in parameters if name not in {each.name for each in named}]
    if len(unnamed) > len(free) and inspect.Parameter.VAR_POSITIONAL not in kinds:
        raise XpucError(f"{count(len(inputs), 'input')} are too many", takes)
    if missing := [name for name in free[len(unnamed) :] if name in _required(module)]:
        guesses = [replace(inputs[-1], name=name) for name in missing]
        raise XpucError(
            f"the model also needs {', '.join(missing)}",
            f"add, with the right shape, {flags('--input', guesses)}",
        )
    if free[: len(unnamed)] != parameters[: len(unnamed)]:
        unnamed = [replace(each, name=name) for each, name in zip(unnamed, free, strict=False)]
    return unnamed + named


def _dtypes_by_parameter(module: nn.Module, like: Source | None) -> dict[str, torch.dtype]:
    if like is None:
        return {}
    examples = {**dict(zip(_parameters(module), like.args or (), strict=False)), **(like.kwargs or {})}
    return {name: value.dtype for name, value in examples.items() if isinstance(value, torch.Tensor)}


def _ranges(each: Input) -> dict[int, Range]:
    return {axis: extent for axis, extent in enumerate(each.shape) if isinstance(extent, Range)}


def _example_shapes(inputs: Sequence[Input]) -> list[list[Any]]:
    shapes: list[list[Any]] = [list(each.shape) for each in inputs]
    sizes: dict[object, int] = {}
    dynamic = [(shapes[n], *pair) for n, each in enumerate(inputs) for pair in _ranges(each).items()]
    for shape, axis, extent in sorted(dynamic, key=lambda each: bool(each[2].terms)):
        key = extent.name or object()
        if key not in sizes:
            step = 1 if axis == 0 else 32 if len(shape) >= _IMAGE_RANK else 4
            total = sum(term if isinstance(term, int) else sizes[term] for term in extent.terms)
            is_sum = max(extent.lower or 0, 2) <= total <= (extent.upper or total)
            sizes[key] = total if is_sum else _example_size(extent, step, set(sizes.values()))
        shape[axis] = sizes[key]
    return shapes


def _example(each: Input, shape: list[int], dtype: torch.dtype, generator: torch.Generator) -> Any:
    if each.values is not None:
        return to_torch(each.values.astype(each.values.dtype.newbyteorder("="), order="C"))
    try:
        return made_up_tensor(shape, dtype, generator)
    except (RuntimeError, TypeError, ValueError):
        raise XpucError(f"the input {each} is too large to make", "check its shape") from None


def _example_size(extent: Range, step: int, taken: set[int]) -> int:
    """Small, round, and unlike the others, so that tracing finds no equality that is there by chance."""
    lower = max(extent.lower or 0, 2)
    first = max(2 * step, lower + -lower % step)
    candidates = [*range(first, first + 8 * step, step), *range(lower, lower + 8)]
    fitting: list[int] = [size for size in candidates if extent.upper is None or size <= extent.upper]
    return next((size for size in fitting if size not in taken), fitting[0])


def _ranges_in_program(program: ExportedProgram, inputs: Sequence[Input]) -> Ranges:
    """An exported program has its shapes. Inputs can only name and narrow its dynamic dimensions."""
    tensors = {name: value for name, value in user_inputs(program).items() if isinstance(value, torch.Tensor)}
    given: dict[Any, Input] = {each.name: each for each in inputs if each.name}
    unnamed = [each for each in inputs if not each.name]
    free = [name for name in tensors if name not in given]
    given |= zip(free, unnamed, strict=False)
    if len(unnamed) > len(free) or not all(_fits(each, tensors.get(name)) for name, each in given.items()):
        raise XpucError(
            f"the program was exported for {_as_flags(tensors)}, and not for {flags('--input', inputs)}",
            "leave --input out, or export the model again with those shapes",
        )
    return Ranges(tuple(_ranges(given[name]) if name in given else {} for name in tensors))


def _fits(given: Input, tensor: torch.Tensor | None) -> bool:
    if (
        tensor is None
        or len(given.shape) != tensor.ndim
        or given.dtype not in (None, dtype_name(tensor.dtype))
    ):
        return False
    pairs = zip(given.shape, tensor.shape, strict=True)
    return all(isinstance(exported, torch.SymInt) or extent == exported for extent, exported in pairs)


def _as_flags(tensors: Mapping[str, torch.Tensor]) -> str:
    inputs = [
        Input(
            name, tuple(n if isinstance(n, int) else Range() for n in tensor.shape), dtype_name(tensor.dtype)
        )
        for name, tensor in tensors.items()
    ]
    return flags("--input", inputs) or "no inputs"


def _guess_input(module: nn.Module) -> Input:
    """From the first layer that has a weight. A TorchScript layer knows the name of its class."""
    for layer in module.modules():
        weight = getattr(layer, "weight", getattr(layer, "weight_ih_l0", None))
        if isinstance(weight, torch.Tensor) and weight.ndim > 1:
            if "Embedding" in getattr(layer, "original_name", type(layer).__name__):
                return Input(None, (1, 128), "int64")
            channels = weight.shape[1] * getattr(layer, "groups", 1)
            return Input(None, (1, channels, *[224] * (weight.ndim - 2)))
    return Input(None, (1, 3, 224, 224))


Finder: TypeAlias = Callable[[str, str], str | None]
"""From a subfolder and a file's name to the file's path, if the model has it."""


@dataclass(frozen=True)
class Loaded:
    """A model on the CPU, ready for inference."""

    model: torch.nn.Module | ExportedProgram
    default: Source | None = None
    """The model with the inputs that the file stores or implies."""
    tokenizer: Any = None
    find: Finder | None = None
    """For a model from a folder or the hub, the way to its other files."""
    adapter: str = ""
    """The name of the one that is merged into the model."""
    warning: str = ""
    """For the user. Logging is off while a model loads."""
