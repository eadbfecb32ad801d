"""Eigenvalues and singular values by Jacobi's method, what builds on them, and the matrix exponential."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._meta_registrations import linalg_solve_is_vector_rhs
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import pad

from xpuc.compiler.frontend.decompositions.factorizations import (
    by_columns,
    diagonal,
    for_each,
    geqrf,
    identity,
    is_diagonal,
    ormqr,
)
from xpuc.compiler.frontend.decompositions.rules import Unsupported, aten, composite_rule, rule, widen
from xpuc.compiler.frontend.primitives import checked

_DEGREES = {torch.float32: 14, torch.float64: 23}
"""Of Taylor's series, for the exponential of a matrix whose norm is at most 2."""


def _largest(x: Tensor) -> Tensor:
    """Of magnitudes along the last axis, which may be empty."""
    return pad(x, (0, 1)).amax(-1, keepdim=True)


def _normalized(a: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix of elements up to 1, whose squares cannot overflow, and the factor that was taken out."""
    scale = _largest(a.abs().flatten(-2))
    scale = checked(
        torch.where(scale == 0, 1, scale), scale < math.inf, "the matrix holds a NaN or an infinity"
    )
    return a / scale[..., None], scale


def _jacobi(a: Tensor, symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Rising eigenvalues or falling singular values, and for each its row of the routine's two results."""
    like = a.new_empty(*a.shape[:-2], 1, dtype=torch.int32)
    rotated, rotation, failed = for_each("jacobi", a.shape[:-2], [a], [a, a, like], symmetric)
    sums = (rotated * (rotation if symmetric else rotated)).sum(-1)
    values = checked(sums if symmetric else sums.sqrt(), failed == 0, "the algorithm failed to converge")
    values, order = values.sort(descending=not symmetric)
    rows = order[..., None].expand(a.shape)
    return values, rotated.gather(-2, rows), rotation.gather(-2, rows)


@rule(aten._linalg_eigh.default)
def eigh(a: Tensor, UPLO: str = "L", compute_v: bool = True) -> tuple[Tensor, Tensor]:
    a = a if UPLO.upper() == "L" else a.mT
    a, scale = _normalized(torch.where(torch.ones(a.shape[-2:], dtype=torch.bool).tril(), a, a.mT))
    values, _, vectors = _jacobi(a, symmetric=True)
    return values * scale, by_columns(vectors.mT) if compute_v else a.new_empty(0)


@composite_rule(aten.linalg_eig.default, aten.linalg_eigvals.default)
def eig(a: Tensor) -> NoReturn:
    raise Unsupported("eigenvalues need a symmetric matrix, and eigh")


@rule(aten._linalg_svd.default)
def svd(a: Tensor, full_matrices: bool = False, compute_uv: bool = True, *, driver: Any = None) -> Any:
    """Rows of zeros make the matrix tall, where the sizes of a call do not. No rotation touches them."""
    is_wide = _expected(a.shape[-2]) < _expected(a.shape[-1])
    a = a.mT if is_wide else a
    rows, columns = a.shape[-2:]
    if statically_known_true(rows >= columns):
        u, values, v = _tall_svd(a, full_matrices, compute_uv)
    else:
        u, values, v = _tall_svd(
            pad(a, (0, 0, 0, torch.sym_max(columns - rows, 0))), full_matrices, compute_uv
        )
        kept = torch.arange(torch.sym_min(rows, columns))
        values = values.index_select(-1, kept)
        if compute_uv:
            u = u.index_select(-2, torch.arange(rows))
            u = by_columns(u.index_select(-1, torch.arange(rows) if full_matrices else kept))
            v = v if full_matrices else by_columns(v.index_select(-1, kept))
    u, v = (v, u) if is_wide else (u, v)
    return u, values, by_columns(v.mT) if compute_uv else v


def _expected(size: Any) -> Any:
    """The example's. One that comes from data is taken to be large."""
    example = size.node.hint if isinstance(size, torch.SymInt) else size
    return math.inf if example is None else example


def _tall_svd(a: Tensor, full_matrices: bool, compute_uv: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A QR makes the matrix square, and speeds up the convergence. Both factors have vectors as columns."""
    a, scale = _normalized(a)
    (long, short), (factors, taus) = a.shape[-2:], geqrf(a)
    values, rotated, rotation = _jacobi(factors[..., :short, :].triu(), symmetric=False)
    if not compute_uv:
        return a.new_empty(0), values * scale, a.new_empty(0)
    width = long if full_matrices else short
    rest = identity(a, long, width) * (torch.arange(width) >= short)
    u = ormqr(factors, taus, pad(rotation.mT, (0, width - short, 0, long - short)) + rest)
    # To divide the rows by their norms would leave no vector for a singular value of 0.
    factors, taus = geqrf(rotated.mT)
    signs = torch.where(diagonal(factors) < 0, -1, 1)[..., None]
    v = ormqr(factors, taus, torch.where(is_diagonal(short, short), signs, 0).to(a.dtype))
    return u, values * scale, v


def _reciprocals(values: Tensor, relative: Any, absolute: Any = 0) -> Tensor:
    """With zeros for the values that are negligible."""
    sizes = values.abs()
    return torch.where((sizes > relative * _largest(sizes)) & (sizes > absolute), 1 / values, 0)


def _rounding_of(a: Tensor) -> Any:
    return torch.finfo(a.dtype).eps * torch.sym_max(*a.shape[-2:])


@rule(aten.linalg_pinv.atol_rtol_tensor)
def pinv(
    a: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Tensor:
    absolute = a.new_zeros(1) if atol is None else atol.to(a.dtype)[..., None]
    relative = (absolute <= 0).to(a.dtype) * _rounding_of(a) if rtol is None else rtol.to(a.dtype)[..., None]
    if hermitian:
        values, u = eigh(a)
        vh = u.mT
    else:
        u, values, vh = svd(a)
    return (vh.mT * _reciprocals(values, relative, absolute)[..., None, :]) @ u.mT


@rule(aten.linalg_lstsq.default)
def lstsq(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    """Every driver is the SVD here. It decides which results are empty, and `gels` takes the rank as full."""
    driver, (rows, columns) = (driver or "gelsy").lower(), a.shape[-2:]
    is_vector = linalg_solve_is_vector_rhs(a, b)
    b = b[..., None] if is_vector else b
    u, values, vh = svd(a)
    relative = _rounding_of(a) if rcond is None else rcond if rcond >= 0 else torch.finfo(a.dtype).eps / 2
    reciprocals = _reciprocals(values, 0 if driver == "gels" else relative)
    x = vh.mT @ (reciprocals[..., None] * (u.mT @ b))
    rank, residuals = (reciprocals != 0).sum(-1), a.new_empty(0)
    if driver != "gelsy" and rows > columns:
        residuals = (a @ x - b).square().sum(-2)
        if driver != "gels":
            fault = "the residuals are empty, since a matrix lacks full rank; compute them from the solution"
            residuals = checked(residuals, (rank == columns).all(), fault)
    return (
        x[..., 0] if is_vector else by_columns(x),
        residuals,
        rank.new_empty(0) if driver == "gels" else rank,
        values if driver in ("gelsd", "gelss") else a.new_empty(0),
    )


@rule(aten.linalg_matrix_exp.default)
def matrix_exp(a: Tensor) -> Tensor:
    wide = widen(a)
    if statically_known_true(a.shape[-1] <= 1):
        return a.exp()
    norm = wide.abs().sum(-2).amax(-1, keepdim=True)
    halvings = torch.where(norm < math.inf, (norm.log2().ceil() - 1).clamp(min=0), math.nan)
    # A device's `exp2` may be an ulp off, which the squarings would not undo.
    scaled = wide / halvings.exp2().round()[..., None]
    options = _DEGREES[wide.dtype], math.frexp(torch.finfo(wide.dtype).max)[1]
    inputs = [scaled, halvings.nan_to_num(0).int()]
    return for_each("exponential", a.shape[:-2], inputs, [wide, wide], *options)[0].to(a.dtype)
