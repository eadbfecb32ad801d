"""Running PyTorch's operators on a model that may be larger than the memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from xpuc.support.pages import release_pages

aten = torch.ops.aten

_FEWEST_ROWS = 8
"""With fewer, widening a weight takes longer than multiplying it as it is."""
_PIECE = 2**19
"""Elements of a weight that are widened at a time."""
_PRODUCTS = (aten.convolution.default, aten.bmm.default, aten.baddbmm.default)
"""In a half type these take minutes on many processors, and in float32 seconds."""


def run_operator(func: Any, args: Any, kwargs: Any) -> Any:
    """`func(*args, **kwargs)`, which leaves no mapped operand resident."""
    if _is_slow_gemm(func, args, kwargs):
        result = multiply(*args)
    elif func in _PRODUCTS and _are_half(tensors := [each for each in args if isinstance(each, Tensor)]):
        widened = (each.float() if isinstance(each, Tensor) else each for each in args)
        result = func(*widened, **kwargs).to(tensors[0].dtype)
    else:
        result = func(*args, **kwargs)
    for operand in () if func.is_view else args:
        if _is_plain(operand):
            storage = operand.untyped_storage()
            release_pages(storage.data_ptr(), storage.nbytes())
    return result


class LargeWeights(TorchDispatchMode):
    """Runs every operator through `run_operator`."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run_operator(func, args, kwargs or {})


def _is_slow_gemm(func: Any, args: Any, kwargs: Any) -> bool:
    """On a CPU without instructions for half types, PyTorch takes a dot product for each element."""
    if func not in (aten.mm.default, aten.addmm.default) or kwargs:
        return False
    left, right = args[-2:]
    is_large = left.ndim == right.ndim == 2 and len(left) >= _FEWEST_ROWS and right.numel() > _PIECE
    return is_large and _are_half(args)


def _are_half(tensors: Sequence[Tensor]) -> bool:
    dtypes = {each.dtype for each in tensors}
    return dtypes in ({torch.float16}, {torch.bfloat16}) and all(map(_is_plain, tensors))


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) in (Tensor, torch.nn.Parameter)
    return is_tensor and value.is_cpu and value.layout == torch.strided and not value._is_zerotensor()


def multiply(*operands: Tensor) -> Tensor:
    """`mm` or `addmm` in float32, rounded once, as PyTorch's own is."""
    *addends, left, right = operands
    product = torch.empty(right.shape[1], len(left), dtype=torch.float32)
    columns, rows = max(_PIECE // len(right), 1), left.float().t()
    widened = torch.empty(columns, len(right), dtype=torch.float32)
    for piece, part in zip(right.t().split(columns), product.split(columns), strict=True):
        torch.mm(widened[: len(piece)].copy_(piece), rows, out=part)
    for addend in addends:
        product.t().add_(addend)
    return left.new_empty(len(left), right.shape[1]).copy_(product.t())
