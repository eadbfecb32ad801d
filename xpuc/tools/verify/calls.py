"""Choosing the calls that the artifact and the PyTorch model are both given."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpuc.compiler.loading.shape_syntax import Input
from xpuc.format.dtypes import Array
from xpuc.format.manifest import DECODE, PREFILL, Manifest, Signature
from xpuc.format.symbols import bind_symbols
from xpuc.runtime.arguments import name_inputs
from xpuc.runtime.model import CompiledModel
from xpuc.support.errors import XpucError
from xpuc.tools.sample_inputs import sample_inputs, sample_shapes

STATEFUL_CALLS = 3
_PROMPT, _DECODED = 13, 2
_GROWTH = (6, 8, 32, 1)
"""What is added to each dynamic dimension for a larger call, until the model takes it."""


@dataclass(frozen=True)
class Call:
    entry: str
    inputs: list[Array]


def plain_calls(
    model: CompiledModel,
    manifest: Manifest,
    entry: str,
    inputs: Sequence[Input],
    sizes: Mapping[str, int],
    seed: int,
    least: int,
) -> list[Call]:
    """Calls at an ordinary size, the smallest and an uneven one, repeated until there are `least`."""
    signature = model.entries[entry]
    described = _by_name(signature, inputs)
    given = {name: each.values for name, each in described.items() if each.values is not None}
    fixed = {**_sizes_in(signature, described), **sizes}

    def call(sizes: Mapping[str, int], number: int) -> Call:
        return Call(
            entry, sample_inputs(model, manifest, entry, given=given, sizes=sizes, seed=seed + number)
        )

    usual = bind_symbols(signature, sample_shapes(signature, fixed, given))
    chosen = [usual, *_other_sizes(signature, usual, fixed, given)]
    calls = [call(chosen[number % len(chosen)], number) for number in range(max(len(chosen), least))]
    _check_shapes(signature, described, calls[0])
    return calls


def text_calls(
    model: Any, context: int, inputs: Sequence[Input], sizes: Mapping[str, int], seed: int
) -> list[Call]:
    """A prefill of most of a text, then a decode step for each of its last tokens."""
    given = [each.values for each in inputs if each.values is not None and each.name in (None, "input_ids")]
    if len(inputs) > min(len(given), 1) or sizes.keys() - {"tokens"}:
        raise XpucError(
            "a language model is verified on one text", "give a file of its token ids, or --size tokens=N"
        )
    vocabulary = model.get_input_embeddings().num_embeddings
    length = sizes.get("tokens", min(_PROMPT + _DECODED, context))
    tokens = given[0].ravel() if given else np.random.default_rng(seed).integers(vocabulary, size=length)
    if tokens.dtype.kind not in "iu" or not _DECODED + 2 <= tokens.size <= context:
        raise XpucError(f"the text must be {_DECODED + 2} to {context} token ids")
    ends = range(tokens.size - _DECODED, tokens.size + 1)
    window = np.arange(min(2 * tokens.size, context))
    return [
        Call(
            DECODE if start else PREFILL,
            [each[None].astype(np.int64) for each in (tokens[start:end], window < end)],
        )
        for start, end in zip((0, *ends), ends, strict=False)
    ]


def _by_name(signature: Signature, inputs: Sequence[Input]) -> dict[str, Input]:
    pairs: Any = [(each.name, each) for each in inputs]
    named: Any = name_inputs(signature, pairs)
    return dict(named)


def _sizes_in(signature: Signature, described: Mapping[str, Input]) -> dict[str, int]:
    return {
        size: extent
        for spec in signature.inputs
        if spec.name in described
        for size, extent in zip(spec.shape, described[spec.name].shape, strict=False)
        if isinstance(size, str) and isinstance(extent, int)
    }


def _other_sizes(
    signature: Signature, usual: Mapping[str, int], fixed: Mapping[str, int], given: Mapping[str, Array]
) -> Iterator[dict[str, int]]:
    free = [symbol for symbol in signature.symbols if symbol.name not in fixed]
    smaller = [{each.name: max(each.lower, least) for each in free} for least in (1, 2, 8, 32)]
    larger = [
        {each.name: min(usual[each.name] + more, each.upper or usual[each.name] + more) for each in free}
        for more in _GROWTH
    ]
    seen = [usual]
    for attempts in (smaller, larger):
        for attempt in attempts:
            with suppress(XpucError):
                sizes = bind_symbols(signature, sample_shapes(signature, {**fixed, **attempt}, given))
                if sizes not in seen:
                    seen.append(sizes)
                    yield sizes
                break


def _check_shapes(signature: Signature, described: Mapping[str, Input], call: Call) -> None:
    for spec, array in zip(signature.inputs, call.inputs, strict=True):
        if (each := described.get(spec.name)) is None:
            continue
        extents = zip(each.shape, array.shape, strict=False)
        fits = all(asked == extent for asked, extent in extents if isinstance(asked, int))
        if not (fits and len(each.shape) == array.ndim and each.dtype in (None, spec.dtype)):
            raise XpucError(
                f"the artifact does not take the input {each}",
                f"leave out --input, or follow the signature {signature}",
            )
