"""`x[:, i] = y` with a 0-d tensor `i`. PyTorch would read `i` into Python, which export cannot capture."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class ScalarIndices(TorchFunctionMode):
    """Makes such an assignment an `index_put_` on the view that the other indices choose."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__setitem__:
            x, index, values = args
            parts = index if isinstance(index, tuple) else (index,)
            if any(map(_is_scalar, parts)) and all(_is_scalar(part) or _is_basic(part) for part in parts):
                return _assign(x, parts, values)
        return func(*args, **(kwargs or {}))


def _is_scalar(part: object) -> bool:
    return isinstance(part, Tensor) and part.ndim == 0 and part.dtype in (torch.int32, torch.int64)


def _is_basic(part: object) -> bool:
    return part is None or part is ... or isinstance(part, slice) or type(part) in (int, torch.SymInt)


def _assign(x: Tensor, parts: tuple[Any, ...], values: Any) -> None:
    skipped = x.ndim - sum(part is not None and part is not ... for part in parts)
    indices: list[Tensor | None] = []
    for part in parts:
        if part is ...:
            indices += [None] * skipped
        elif not isinstance(part, int | torch.SymInt):
            indices.append(part if _is_scalar(part) else None)
    others = tuple(slice(None) if _is_scalar(part) else part for part in parts)
    # Without a view, a large KV cache is written in place.
    is_whole = all(part is ... or part == slice(None) for part in others)
    view = x if is_whole else x[others]
    values = values.to(x.dtype) if isinstance(values, Tensor) else x.new_full((), values)
    while values.ndim > view.ndim - sum(map(_is_scalar, parts)) and values.shape[0] == 1:
        values = values[0]
    torch.ops.aten.index_put_(view, indices, values)
