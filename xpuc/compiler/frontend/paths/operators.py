"""The control flow in a joined graph, as it runs in PyTorch. The replay has its own form of each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.node import has_side_effect

_LIBRARY = torch.library.Library("xpuc", "FRAGMENT")
_LIBRARY.define("extent(Tensor x, int axis) -> SymInt")
_LIBRARY.impl("extent", torch.Tensor.size, "CompositeExplicitAutograd")
torch.library.register_fake(
    "xpuc::extent", lambda *_: torch.library.get_ctx().new_dynamic_size(), lib=_LIBRARY
)

extent = torch.ops.xpuc.extent.default
"""`x.shape[axis]`, as a number of which a trace knows nothing."""


@has_side_effect
def if_else(
    predicate: Any, then: Callable[..., Any], otherwise: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    """Unlike those of `torch.cond`, the sides may write to their operands and return them."""
    return (then if predicate else otherwise)(*operands)


@has_side_effect
def check(predicate: Any, answer: bool, message: str) -> None:
    if bool(predicate) != answer:
        raise RuntimeError(message)
