"""The entries of PyTorch's OpInfo database, and their samples as functions of tensors."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

from tests.conformance.signs import without_free_signs

# It would seed PyTorch's generator in every call, and so hide that an operator is random.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

ENTRIES = {entry.full_name: entry for entry in database.op_db}


@dataclass(frozen=True)
class Sample:
    number: int
    """Its place among all of its entry's samples."""
    function: Callable
    tensors: tuple

    def inputs(self):
        """Copies with the same strides and the same storage around them, for a call that may write."""
        return tuple(copy.deepcopy(tensor) for tensor in self.tensors)

    def eager(self):
        inputs = self.inputs()
        with torch.no_grad():
            return self.function(*inputs), inputs


def samples_of(entry, dtype, cap):
    """At most `cap`, evenly spread over those of the entry."""
    torch.manual_seed(0)
    every = list(entry.sample_inputs_func(entry, "cpu", dtype, requires_grad=False))
    places = _spread(len(every), min(cap, len(every)))
    return [_as_function(place, without_free_signs(entry), every[place]) for place in places]


def _spread(total, count):
    """The first and the last tend to be corner cases, which one or two picks should not be spent on."""
    if count < 3:
        return [(2 * part + 1) * total // (2 * count) for part in range(count)]
    return [round(step * (total - 1) / (count - 1)) for step in range(count)]


def _as_function(number, operator, given):
    leaves, structure = pytree.tree_flatten((given.input, given.args, given.kwargs), _is_size)

    def function(*tensors):
        supply = iter(tensors)
        filled = [next(supply) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        first, args, kwargs = pytree.tree_unflatten(filled, structure)
        return pytree.tree_leaves(operator(first, *args, **kwargs))

    return Sample(number, function, tuple(leaf.detach() for leaf in leaves if isinstance(leaf, torch.Tensor)))


def _is_size(value):
    return isinstance(value, torch.Size)
