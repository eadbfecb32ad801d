"""Views that become gathers: `as_strided`, and `x[i]` with a 0-d tensor `i`.

Export writes the latter as `x.select(0, i.item())`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.functional_tensor import FunctionalTensor

from xpuc.compiler.frontend.decompositions.strides import BY_LAYOUT
from xpuc.ir.origin import Origin, Refusal

aten = torch.ops.aten

_ITEMS = (aten.item.default, aten._local_scalar_dense.default)


def is_index(node: fx.Node) -> bool:
    """Whether it reads a number from a tensor only to select with it."""
    return node.target in _ITEMS and all(user.target is aten.select.int for user in node.users)


@dataclass(frozen=True)
class _Watched:
    tensor: FunctionalTensor
    writes: int
    refusal: Refusal


class ViewGathers:
    """PyTorch's selection is a view and a gather is a copy. They agree only while neither side is written."""

    def __init__(self) -> None:
        self._watched: list[_Watched] = []

    def gather(self, x: Tensor, dim: int, index: Tensor, origin: Origin) -> Tensor:
        dim %= x.ndim
        taken: Tensor = aten.index.Tensor(x, [None] * dim + [index.reshape(1).long()]).squeeze(dim)
        reason = "a tensor chooses a view whose elements are written later; index with i[None] instead"
        self._watch((x, taken), Refusal(origin, reason))
        return taken

    def address(self, node: fx.Node, origin: Origin, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """A call that depends on the layout of `x` in eager, which is known to the exported node."""
        result: Tensor = BY_LAYOUT[node.target](x, node.all_input_nodes[0].meta["val"], *args, **kwargs)
        if getattr(node.target, "is_view", False):
            reason = "the elements that it views are written later; use as_strided_copy or as_strided_scatter"
            self._watch((x, result), Refusal(origin, reason))
        return result

    def refusals(self) -> list[Refusal]:
        return [each.refusal for each in self._watched if _writes(each.tensor) != each.writes]

    def _watch(self, tensors: tuple[Tensor, Tensor], refusal: Refusal) -> None:
        for tensor in tensors:
            if isinstance(tensor, FunctionalTensor):
                self._watched.append(_Watched(tensor, _writes(tensor), refusal))


def _writes(tensor: FunctionalTensor) -> int:
    """Counts those through every view of the same elements."""
    return torch._functionalize_mutation_counter(tensor.elem)
