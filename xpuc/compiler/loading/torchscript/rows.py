"""A list of tensors whose length only a call will know, such as the outputs that a loop collects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xpuc.compiler.frontend.paths.loops import as_collected
from xpuc.compiler.frontend.paths.raising import ModelError


@dataclass(eq=False)
class Rows:
    stacked: Tensor

    @staticmethod
    def of(items: "Sequence[Tensor] | Rows") -> "Rows":
        if not (isinstance(items, Rows) or items):
            raise ModelError("the list of tensors is empty")
        return items if isinstance(items, Rows) else Rows(as_collected(torch.stack(list(items))))

    def extend(self, items: "Sequence[Tensor] | Rows") -> "Rows":
        self.stacked = as_collected(torch.cat([self.stacked, Rows.of(items).stacked]))
        return self

    def stack(self, dim: int) -> Tensor:
        return self.stacked.movedim(0, dim).clone(memory_format=torch.contiguous_format)

    def cat(self, dim: int) -> Tensor:
        dim %= self.stacked.ndim - 1
        return self.stack(dim).flatten(dim, dim + 1)


ON_ROWS: dict[str, Callable[..., Any]] = {
    "len": lambda rows: rows.stacked.shape[0],
    "__getitem__": lambda rows, index: rows.stacked.select(0, index),
    "append": lambda rows, item: rows.extend([item]),
    **dict.fromkeys(("extend", "add_"), Rows.extend),
    "add": lambda rows, items: Rows(rows.stacked).extend(items),
    "stack": Rows.stack,
    "cat": Rows.cat,
}
