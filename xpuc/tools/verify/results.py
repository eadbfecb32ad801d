"""The calls that a verification makes, and what each gives on both sides."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from xpuc.compiler.loading.shape_syntax import Input
from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import Array
from xpuc.format.manifest import DECODE, PREFILL, Program, Signature, Split, Tree
from xpuc.format.pipelines import DECODE_BATCH
from xpuc.format.sizes import Size, symbols_in
from xpuc.format.symbols import bind_symbols
from xpuc.format.weights import RANDOM_STATE
from xpuc.runtime.arguments import build_tree, name_inputs
from xpuc.runtime.execution.memory import Fp16OverflowError
from xpuc.runtime.model import CompiledModel, with_executor
from xpuc.runtime.placement import Placement
from xpuc.support.errors import XpucError
from xpuc.support.wording import count
from xpuc.tools.sample_inputs import call_with, sample_inputs, sample_shapes
from xpuc.tools.verify.eager import Eager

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
    artifact: Artifact,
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
            entry, sample_inputs(model, artifact, entry, given=given, sizes=sizes, seed=seed + number)
        )

    usual = bind_symbols(signature, sample_shapes(signature, fixed, given))
    chosen = [usual, *_other_sizes(signature, usual, fixed, given)]
    calls = [call(chosen[number % len(chosen)], number) for number in range(max(len(chosen), least))]
    _check_shapes(signature, described, calls[0])
    return calls


def text_calls(
    model: Any, context: int, inputs: Sequence[Input], sizes: Mapping[str, int], seed: int, *, batches: bool
) -> list[Call]:
    """A prefill of most of a text, then a decode step for each of its last tokens.

    If the model `batches`, those then run again as the rows of a batch, which is how `generate` decodes.
    """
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
    calls = [
        Call(
            DECODE if start else PREFILL,
            [each[None].astype(np.int64) for each in (tokens[start:end], window < end)],
        )
        for start, end in zip((0, *ends), ends, strict=False)
    ]
    places = np.array([np.maximum(window + end - len(window), -1) for end in ends[1:]], np.int32)
    return calls + [Call(DECODE_BATCH, [tokens[-_DECODED:, None].astype(np.int64), places])] * batches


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


_DRAWS = 8
"""How often eager runs again, to show which of its results depend on random numbers."""


@dataclass(frozen=True)
class Result:
    name: str
    kind: str
    """`output`, `input` for one that the model writes, or `state`."""
    actual: Array
    expected: Array
    buffer: int | None
    """Where it is after the last launch. A tensor in parts, or a number that the host makes, is in none."""
    is_random: bool


class Pair:
    """A compiled model and the eager one. They begin each call in the same state."""

    def __init__(self, model: CompiledModel, placement: Placement, eager: Eager) -> None:
        self._model, self._variant, self.eager = model, placement.variant, eager
        self._mutable = [weight for weight in placement.artifact.manifest.weights if weight.mutable]
        known = eager.tensors()
        self._shared = [weight.name for weight in self._mutable if weight.name in known]
        self.is_random = any(weight.name == RANDOM_STATE.name for weight in self._mutable)
        self.overflow: XpucError | None = None
        """The fp16 overflow that a call raised. Its results are compared all the same, to find the kernel."""

    def has_state(self, entry: str) -> bool:
        return bool(self._written_states(self._variant.programs[entry]))

    def state(self) -> dict[str, Array]:
        """The compiled model's mutable weights, by name."""
        return with_executor(
            self._model, lambda executor: {each.name: executor.read_weight(each) for each in self._mutable}
        )

    def restore_eager(self, state: dict[str, Array]) -> None:
        self.eager.write({name: state[name] for name in self._shared})

    def call(self, call: Call) -> list[Result]:
        signature, program = self._model.entries[call.entry], self._variant.programs[call.entry]
        before, inputs = self.state(), [array.copy() for array in call.inputs]
        try:
            leaves = pytree.tree_leaves(call_with(self._model.entry(call.entry), signature, inputs))
        except Fp16OverflowError as error:
            if signature.data_symbols or len(error.outputs) != len(signature.outputs):
                raise  # The call may have ended before it had results.
            self.overflow, sizes = error, bind_symbols(signature, [array.shape for array in inputs])
            leaves = pytree.tree_leaves(build_tree(signature.result, error.outputs, sizes))
        after = self.state()
        states = self._written_states(program)
        actual = [
            *leaves,
            *(inputs[index] for index, _ in signature.mutations),
            *(after[name] for name in states),
        ]

        def run_eager(seed: int) -> list[Any]:
            self.restore_eager(before)
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                return [*self.eager.call(signature, call.inputs), *self.eager.read(list(states)).values()]

        expected, random = run_eager(0), set()
        for seed in range(1, _DRAWS + 1) if self.is_random else ():
            pairs = enumerate(zip(expected, run_eager(seed), strict=False))
            random |= {place for place, (first, again) in pairs if not _is_same(first, again)}
        if len(expected) != len(actual):
            given = count(len(expected) - len(actual) + len(leaves), "result")
            raise _other_signature(f"the model gives {given}, and the artifact {len(leaves)}", signature)

        split = program.split_at(bind_symbols(signature, [array.shape for array in inputs]))
        labels = [*_labels(signature, split)]
        labels += (_Label(name, "state", buffer) for name, buffer in states.items())
        results = []
        for place, (label, ours, theirs) in enumerate(zip(labels, actual, expected, strict=True)):
            name, kind, buffer, follows_data, is_tensor = label
            if follows_data and not is_tensor:
                ours, theirs = np.asarray(ours), np.asarray(theirs)
            if not _is_alike(ours, theirs, follows_data):
                problem = f"{name} is {_describe(theirs)} in the model, and {_describe(ours)} in the artifact"
                raise _other_signature(problem, signature)
            if is_tensor or follows_data:
                results.append(Result(name, kind, ours, theirs, buffer, place in random))
        return results

    def _written_states(self, program: Program) -> dict[str, int | None]:
        """By name, the states that `program` writes, each with its new value's buffer unless in parts."""
        states = ((self._variant.buffers[each.state], each.source) for each in program.updates)
        written = {state.name: None if state.part else source for state, source in states}
        return {name: buffer for name, buffer in written.items() if name in self._shared}


class _Label(NamedTuple):
    name: str
    kind: str
    buffer: int | None
    follows_data: bool = False
    """Whether the data decide the tensor's shape, or the value of the number."""
    is_tensor: bool = True


def _labels(signature: Signature, split: Split) -> Iterator[_Label]:
    buffers = [None if cut.bounds else cut.buffers[0] for cut in split.outputs]

    def follow_data(*sizes: Size) -> bool:
        return any(symbol.name in symbols_in(size) for size in sizes for symbol in signature.data_symbols)

    for place, leaf in enumerate(_leaves(signature.result)):
        if leaf.kind == "tensor":
            spec = signature.outputs[leaf.index]
            yield _Label(spec.name, "output", buffers[leaf.index], follow_data(*spec.shape))
        else:
            yield _Label(f"result {place}", "output", None, follow_data(leaf.size), is_tensor=False)
    for written, output in signature.mutations:
        yield _Label(signature.inputs[written].name, "input", buffers[output])


def _is_alike(ours: Any, theirs: Any, follows_data: bool) -> bool:
    """Whether one signature could give both. An extent that the data decide is a result like any other."""
    if follows_data and isinstance(theirs, np.ndarray):
        return bool((ours.dtype, ours.ndim) == (theirs.dtype, theirs.ndim))
    return _describe(ours) == _describe(theirs)


def _leaves(tree: Tree) -> Sequence[Tree]:
    if tree.kind in ("tuple", "list", "dict"):
        return [leaf for child in tree.children for leaf in _leaves(child)]
    return [tree]


def _describe(leaf: object) -> str:
    return f"{leaf.dtype.name}{list(leaf.shape)}" if isinstance(leaf, np.ndarray) else repr(leaf)


def _is_same(first: object, second: object) -> bool:
    return np.asarray(first).tobytes() == np.asarray(second).tobytes() or first is second


def _other_signature(problem: str, signature: Signature) -> XpucError:
    return XpucError(
        problem, f"give the model that the artifact was compiled from; its signature is {signature}"
    )
