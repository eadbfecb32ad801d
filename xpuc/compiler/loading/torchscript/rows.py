"""A list of tensors whose length only a call will know, such as the outputs that a loop collects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xpuc.compiler.frontend.paths.raising import ModelError


@dataclass(eq=False)
class Rows:
    stacked: Tensor

    @staticmethod
    def of(items: "Sequence[Tensor] | Rows") -> "Rows":
        if not (isinstance(items, Rows) or items):
            raise ModelError("the list of tensors is empty")
        return items if isinstance(items, Rows) else Rows(torch.stack(list(items)))

    def extend(self, items: "Sequence[Tensor] | Rows") -> "Rows":
        self.stacked = torch.cat([self.stacked, Rows.of(items).stacked])
        return self

    def cat(self, dim: int) -> Tensor:
        dim %= self.stacked.ndim - 1
        return self.stacked.movedim(0, dim).flatten(dim, dim + 1)


ON_ROWS: dict[str, Callable[..., Any]] = {
    "len": lambda rows: rows.stacked.shape[0],
    "__getitem__": lambda rows, index: rows.stacked.select(0, index),
    "append": lambda rows, item: rows.extend([item]),
    **dict.fromkeys(("extend", "add_"), Rows.extend),
    "add": lambda rows, items: Rows(rows.stacked).extend(items),
    "stack": lambda rows, dim: rows.stacked.movedim(0, dim),
    "cat": Rows.cat,
}
