"""Shapes for results that PyTorch cannot trace: it has no function for them, or sizes them by the data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._library.fake_impl import FakeImplCtx
from torch._meta_registrations import linalg_solve_is_vector_rhs
from torch._subclasses.fake_impls import op_implementations_dict
from torch.utils._sympy.reference import PythonReferenceAnalysis

aten = torch.ops.aten


def _lstsq(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    """A matrix of less than full rank would leave the residuals empty, so a call that needs them checks."""
    driver, (*batch, rows, columns) = (driver or "gelsy").lower(), a.shape
    is_vector = linalg_solve_is_vector_rhs(a, b)
    *others, _, count = (*b.shape, 1) if is_vector else b.shape
    both = torch.broadcast_shapes(batch, others)
    solution = a.new_empty(*both, count, columns).mT
    return (
        solution[..., 0] if is_vector else solution,
        a.new_empty((*both, count) if driver != "gelsy" and rows > columns else 0),
        a.new_empty(0 if driver == "gels" else batch, dtype=torch.int64),
        a.new_empty((*batch, torch.sym_min(rows, columns)) if driver in ("gelsd", "gelss") else 0),
    )


def _svd(a: Tensor, full_matrices: bool = False, compute_uv: bool = True, *, driver: Any = None) -> Any:
    """PyTorch's own requires a size from data not to be 0."""
    *batch, rows, columns = a.shape
    count = torch.sym_min(rows, columns)
    values = a.new_empty(*batch, count, dtype=a.dtype.to_real())
    if not compute_uv:
        return a.new_empty(0), values, a.new_empty(0)
    u = a.new_empty(*batch, rows if full_matrices else count, rows).mT
    return u, values, a.new_empty(*batch, columns, columns if full_matrices else count).mT


def _pinv(a: Tensor, **_: Any) -> Tensor:
    return a.new_empty(*a.shape[:-2], a.shape[-1], a.shape[-2])


def _ctc_loss(log_probs: Tensor, targets: Tensor, *_: Any, **__: Any) -> Any:
    """The second result, which only the gradient reads, has room for the longest target that could come."""
    frames, samples, _classes = log_probs.shape
    return log_probs.new_empty(samples), log_probs.new_empty(samples, frames, 2 * targets.shape[-1] + 1)


def _ctc_loss_backward(grad: Tensor, log_probs: Tensor, *_: Any, **__: Any) -> Tensor:
    return log_probs.new_empty(log_probs.shape)


def _cdist_backward(grad: Tensor, a: Tensor, *_: Any) -> Tensor:
    return a.new_empty(*grad.shape[:-2], *a.shape[-2:])


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    """PyTorch's own bounds the count by the size of `x`, though a mask may broadcast it to more."""
    return x.new_empty(torch.broadcast_tensors(x, mask)[1].flatten().clone().nonzero().shape[0])


def _like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _with_mask(x: Tensor, *_: Any) -> Any:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.bool)


_EXAMPLES: dict[Any, Any] = {
    aten.linalg_lstsq.default: _lstsq,
    aten._linalg_svd.default: _svd,
    aten.linalg_pinv.atol_rtol_tensor: _pinv,
    aten.masked_select.default: _masked_select,
    aten._cdist_backward.default: _cdist_backward,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: _with_mask,
    **dict.fromkeys((aten._standard_gamma_grad.default, aten._dirichlet_grad.default), _like_first),
    **dict.fromkeys((aten._ctc_loss.default, aten._ctc_loss.Tensor), _ctc_loss),
    **dict.fromkeys((aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor), _ctc_loss_backward),
}


def _example(mode: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return _EXAMPLES[operator](*args, **kwargs)


@contextmanager
def knowing_shapes() -> Iterator[None]:
    with (
        mock.patch.dict(op_implementations_dict, dict.fromkeys(_EXAMPLES, _example)),
        # The first declares a size of at least 2. torchvision's `nms` uses it, yet may keep none.
        mock.patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size),
        # Export writes its assertions on sizes with this class, which cannot put `int(x)` into a graph.
        mock.patch.object(PythonReferenceAnalysis, "trunc_to_int", lambda x, dtype: torch.sym_int(x)),
    ):
        yield
