"""Seeded inputs for an entry point, made from its signature alone."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import DTYPES, Array
from xpuc.format.manifest import STEP, UPDATE, Signature, TensorSpec
from xpuc.format.pipelines import Training
from xpuc.format.sizes import evaluate, symbols_in
from xpuc.format.symbols import Shape, bind_symbols, format_symbols
from xpuc.pipelines.training.hyperparameters import as_arguments
from xpuc.runtime.arguments import build_tree
from xpuc.runtime.execution.memory import Fp16OverflowError
from xpuc.runtime.model import CompiledModel
from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some

_EXTENTS = (64, 224, 256, 60, 1, 2, 3)
"""For a dynamic dimension that is no batch, in the order that they are tried against the model's checks."""

_NARROW_RANGES = (range(2), range(1), range(1, 2))
"""For a table of two rows, for one of a single row, and for a divisor."""

_WIDE_RANGES = (range(1000), range(10))


def sample_inputs(
    model: CompiledModel,
    artifact: Artifact,
    entry: str | None = None,
    *,
    given: Mapping[str, Array] | None = None,
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
) -> list[Array]:
    """An array for each input of the signature, which `call_with` passes. `given` are kept, by name.

    A signature does not say which integers are indices, or into what. So the model is called to find the
    widest ranges that it accepts, and its state is reset afterwards.
    """
    entry = artifact.manifest.main if entry is None else entry
    call, signature = model.entry(entry), artifact.manifest.signatures[entry]
    given = {**default_inputs(artifact, entry), **(given or {})}
    shapes = sample_shapes(signature, sizes or {}, given)

    def drawn(place: int, integers: range) -> Array:
        spec = signature.inputs[place]
        if spec.name in given:
            return given[spec.name]
        return _draw(spec, shapes[place], integers, np.random.default_rng([seed, place]))

    def accepted(arrays: list[Array]) -> list[Array]:
        with suppress(Fp16OverflowError):  # That is the artifact's fault, and not the inputs'.
            call_with(call, signature, [array.copy() for array in arrays])
        return arrays

    free = [
        place for place, spec in enumerate(signature.inputs) if _is_index(spec) and spec.name not in given
    ]
    sizes_are_made_up = signature.symbols and any(spec.name not in given for spec in signature.inputs)
    refusals = []
    for integers in _NARROW_RANGES if free else _NARROW_RANGES[:1]:
        try:
            arrays = accepted([drawn(place, integers) for place in range(len(shapes))])
            break
        except XpucError as error:
            if not free and not sizes_are_made_up:
                raise
            refusals.append(error.message)
    else:
        raise XpucError(f"the model refuses generated inputs: {refusals[0]}", inputs_hint(signature))
    for place in free:
        for integers in _WIDE_RANGES:
            with suppress(XpucError):
                arrays = accepted([*arrays[:place], drawn(place, integers), *arrays[place + 1 :]])
                break
    model.reset()
    return arrays


def inputs_hint(signature: Signature) -> str:
    """For generated inputs that do not suit the model."""
    names = list_some((symbol.name for symbol in signature.symbols), 8)
    return "give it inputs from files" + (f", or set sizes with --size NAME=N: {names}" if names else "")


def default_inputs(artifact: Artifact, entry: str) -> dict[str, Array]:
    """The hyperparameters that a training step was compiled with."""
    training = Training.of(artifact.modules)
    if not (training and entry in (STEP, UPDATE)):
        return {}
    dtype = DTYPES[artifact.manifest.signatures[entry].inputs[-1].dtype]
    return as_arguments(training.learning_rates, training.hyperparameters, dtype)


def call_with(call: Callable[..., Any], signature: Signature, arrays: Sequence[Any]) -> Any:
    """Call a model or an entry point with flat inputs, nested as it takes them."""
    return call(*build_tree(signature.arguments, arrays, {}).values())


def sample_shapes(signature: Signature, sizes: Mapping[str, int], given: Mapping[str, Array]) -> list[Shape]:
    """Shapes that the signature accepts. `sizes` and the shapes of `given` set dynamic dimensions.

    Of the others, one that is only ever a first axis counts as a batch, and is as near to 1 as it may be.
    """
    names = [symbol.name for symbol in signature.symbols]
    if unknown := sorted(set(sizes) - set(names)):
        hint = f"choose from {', '.join(names)}" if names else "all its shapes are fixed"
        raise XpucError(f"the model has no dynamic dimension {unknown[0]!r}", hint)
    fixed = dict(sizes)
    for spec in signature.inputs:
        for size, extent in zip(
            spec.shape, given[spec.name].shape if spec.name in given else (), strict=False
        ):
            if isinstance(size, str) and fixed.setdefault(size, extent) != extent:
                raise XpucError(
                    f"input {spec.name!r} sets {size} = {extent}, but it is {fixed[size]} already"
                )

    inner = {name for spec in signature.inputs for size in spec.shape[1:] for name in symbols_in(size)}
    errors = []
    for batch, extent in [*((1, each) for each in _EXTENTS), *((each, each) for each in _EXTENTS)]:
        symbols = {}
        for symbol in signature.symbols:
            value = max(extent if symbol.name in inner else batch, symbol.lower)
            symbols[symbol.name] = fixed.get(symbol.name, min(value, symbol.upper or value))
        _solve_sums(signature, symbols, fixed)
        shapes = [
            given[spec.name].shape if spec.name in given else tuple(evaluate(n, symbols) for n in spec.shape)
            for spec in signature.inputs
        ]
        try:
            bind_symbols(signature, shapes)
        except XpucError as error:
            errors.append(error)
            continue
        if all(extent >= 0 for shape in shapes for extent in shape):
            return shapes
        errors.append(XpucError(f"an input has a negative extent for {format_symbols(symbols)}"))
    raise errors[0]


def _solve_sums(signature: Signature, symbols: dict[str, int], fixed: Mapping[str, int]) -> None:
    """Where a symbol must be a sum, it is set to that. If it is fixed, a term makes up the difference."""
    for check in signature.checks:
        match check.left, check.relation, check.right:
            case str(total), "==", ("+", *terms):
                excess = symbols[total] - evaluate(check.right, symbols)
                free = [each for each in terms if isinstance(each, str) and each not in fixed]
                if total not in fixed:
                    symbols[total] -= excess
                    continue
                lowest = {symbol.name: symbol.lower for symbol in signature.symbols}
                for name in free:
                    change = max(excess, lowest[name] - symbols[name])
                    symbols[name] += change
                    excess -= change


def _is_index(spec: TensorSpec) -> bool:
    return DTYPES[spec.dtype].kind in "iu" and not _is_mask(spec)


def _is_mask(spec: TensorSpec) -> bool:
    return "attention_mask" in spec.name or spec.name == "mask"


def _draw(spec: TensorSpec, shape: Shape, integers: range, generator: np.random.Generator) -> Array:
    """A mask keeps everything, as it does for a batch without padding."""
    dtype = DTYPES[spec.dtype]
    values: Any
    if _is_mask(spec):
        values = np.ones(shape)
    elif dtype.kind == "b":
        values = generator.integers(2, size=shape)
    elif dtype.kind in "iu":
        values = generator.integers(integers.start, min(integers.stop, np.iinfo(dtype).max), shape)
    elif dtype.kind == "c":
        values = generator.standard_normal(shape) + 1j * generator.standard_normal(shape)
    else:
        values = generator.standard_normal(shape, np.float64 if dtype.itemsize == 8 else np.float32)
    return np.asarray(values).astype(dtype, copy=False)
