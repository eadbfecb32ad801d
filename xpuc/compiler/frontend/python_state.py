"""Finding that a model carries something from one call to the next in a plain attribute.

Export records one call, so each compiled call would start from the attribute's first value. That suits a
table that is made on first use, and not a counter or a growing cache. A few calls in PyTorch tell which.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.assignments import Forgotten
from xpuc.compiler.frontend.attributes import Attributes
from xpuc.compiler.frontend.trials import agree, trying
from xpuc.runtime.errors import XpucError
from xpuc.runtime.wording import list_some

_MOST_CALLS = 6
_FAR_AHEAD = 100_000
"""Counters jump this many calls before the last, to pass a threshold such as the end of a warm-up."""


def refuse_python_state(
    module: nn.Module, program: ExportedProgram, states: Sequence[str], forgotten: Forgotten
) -> None:
    weights: dict[str, Any] = {**program.state_dict, **program.constants}
    tensors = [weights[name] for name in states if name in weights]
    if depends_on(forgotten, module, program.example_inputs, tensors):
        raise XpucError(
            f"{type(module).__name__} changes {list_some(forgotten.names)} in a call, and a later one "
            "depends on that; a compiled model keeps only buffers between calls, "
            "each in its first shape and dtype",
            "give register_buffer a tensor of its full size, or make it an input and a result",
        )


def depends_on(forgotten: Forgotten, module: nn.Module, examples: Any, tensors: Sequence[Tensor]) -> bool:
    """Whether forgetting changes a later result. `examples` are args and kwargs, and `tensors` may change."""
    if not forgotten.names:
        return False
    # Other inputs go first, since attention over a cache of equal keys gives what one key does.
    for first in (pytree.tree_map_only(Tensor, _another, examples), examples):
        calls = [first, *[examples] * (_MOST_CALLS - 1)]
        with trying(module, tensors):
            wanted = _until_failure(_remembering(module, calls, forgotten))
        with trying(module, tensors):
            compiled = _until_failure(_forgetting(module, calls[: len(wanted)], forgotten))
        if len(compiled) > 1:
            return not all(map(agree, compiled[1:], wanted[1:]))
    return False


def _remembering(module: nn.Module, calls: Sequence[Any], forgotten: Forgotten) -> Iterator[list[Any]]:
    """The results as PyTorch gives them, until the model has stopped changing."""
    for number, inputs in enumerate(calls, 1):
        attributes = Attributes(module)
        buffers = [(layer, name, layer._buffers.get(name)) for layer, name in forgotten.buffers.values()]
        yield _call(module, inputs)
        same_buffers = all(layer._buffers.get(name) is before for layer, name, before in buffers)
        if number > 1 and same_buffers and not attributes.changed():
            return
        if number == len(calls) - 1:
            attributes.advance_counters(_FAR_AHEAD)


def _forgetting(module: nn.Module, calls: Sequence[Any], forgotten: Forgotten) -> Iterator[list[Any]]:
    """The results as the compiled model would give them."""
    attributes = Attributes(module)
    buffers = [(layer._buffers, name, dict(layer._buffers)) for layer, name in forgotten.buffers.values()]
    for inputs in calls:
        yield _call(module, inputs)
        attributes.restore(forgotten.kept)
        for table, name, before in buffers:
            table.pop(name, None)
            if name in before:
                table[name] = before[name]


def _until_failure(calls: Iterator[list[Any]]) -> list[list[Any]]:
    """The model may not take those inputs, have no real weights, or fill its cache."""
    results = []
    with contextlib.suppress(Exception):
        for result in calls:
            results.append(result)
    return results


def _call(module: nn.Module, inputs: Any) -> list[Any]:
    args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, inputs)
    return pytree.tree_leaves(pytree.tree_map_only(Tensor, Tensor.clone, module(*args, **kwargs)))


def _another(example: Tensor) -> Tensor:
    """Other values that are likely to be valid: integers stay indices, and a mask of ones stays so."""
    if example.is_floating_point() or example.is_complex():
        return example.detach() + torch.rand(example.shape, generator=torch.Generator()).to(example)
    if example.dtype == torch.bool:
        return example
    return torch.where(example > 1, example - 1, torch.ones_like(example))
