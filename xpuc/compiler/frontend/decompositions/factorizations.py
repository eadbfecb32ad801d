"""LU, Cholesky and QR, and the solves, inverses and determinants that build on them.

A result has the strides that PyTorch gives it, mostly LAPACK's, since a later `view` may rely on them.
"""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._meta_registrations import linalg_solve_is_vector_rhs

from xpuc.compiler.frontend.decompositions.rules import Unsupported, aten, composite_rule, rule
from xpuc.compiler.frontend.primitives import checked, routine

_SINGULAR = "the matrix is singular"


def for_each(
    name: str, batch: Sequence[int], inputs: list[Tensor], results: list[Tensor], *options: int
) -> list[Tensor]:
    """A routine on tensors that all begin with the axes `batch`."""

    def flat(x: Tensor) -> Tensor:
        return x.reshape(math.prod(batch), *x.shape[len(batch) :])

    found = routine(name, list(map(flat, inputs)), list(map(flat, results)), *options)
    return [each.view(like.shape) for each, like in zip(found, results, strict=True)]


def by_columns(x: Tensor) -> Tensor:
    return x.mT.contiguous().mT


def is_diagonal(rows: int, columns: int) -> Tensor:
    return torch.arange(rows)[:, None] == torch.arange(columns)


def identity(like: Tensor, rows: int, columns: int) -> Tensor:
    """With the dtype and the batch of a matrix."""
    return is_diagonal(rows, columns).to(like.dtype).expand(*like.shape[:-2], rows, columns)


def diagonal(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1)


def _rows(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(-2, order[..., None].long().expand(x.shape))


def _first(failures: Tensor) -> Tensor:
    """LAPACK's `info`: the first place that is set, counted from 1, or else 0."""
    return torch.nn.functional.pad(failures.int(), (1, 0)).argmax(-1).int()


def _unless(info: Tensor, x: Tensor, fault: str, checks: bool) -> Tensor:
    return checked(x, (info == 0)[..., None, None], fault) if checks else x


# Triangular systems.


@rule(aten.linalg_solve_triangular.default)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return by_columns(solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT)
    if upper:
        flipped = solve_triangular(a.flip(-2, -1), b.flip(-2), upper=False, unitriangular=unitriangular)
        return by_columns(flipped.flip(-2))
    if unitriangular:
        a = torch.where(is_diagonal(*a.shape[-2:]), 1, a)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, *x.shape[-2:]) for x in (a, b))
    return by_columns(*for_each("substitute", batch, [a, b], [b]))


@rule(aten.triangular_solve.default)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return x, by_columns(a.expand(*x.shape[:-2], *a.shape[-2:]).clone())


# LU with partial pivoting. Pivots count from 1.


@rule(aten.linalg_lu_factor_ex.default)
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    if not pivot:
        raise Unsupported("PyTorch on a CPU has no LU without pivoting; use pivot=True")
    *batch, rows, columns = a.shape
    like = a.new_empty(*batch, torch.sym_min(rows, columns), dtype=torch.int32)
    lu, pivots = for_each("lu", batch, [a], [a, like])
    info = _first(diagonal(lu) == 0)
    return by_columns(_unless(info, lu, _SINGULAR, check_errors)), pivots + 1, info


def _permutations(pivots: Tensor, rows: int) -> list[Tensor]:
    """The row of the matrix behind each row of its factors, and the inverse of that."""
    pivots = checked(pivots, (pivots >= 1) & (pivots <= rows), "a pivot is out of range")
    like = pivots.new_empty(*pivots.shape[:-1], rows)
    return for_each("permute", pivots.shape[:-1], [pivots - 1], [like, like])


@rule(aten.lu_unpack.default)
def lu_unpack(lu: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    rows, rank = lu.shape[-2], torch.sym_min(*lu.shape[-2:])
    p, lower, upper = (lu.new_empty(0) for _ in range(3))
    if unpack_pivots:
        p = (torch.arange(rows)[:, None] == _permutations(pivots, rows)[0][..., None, :]).to(lu.dtype)
    if unpack_data:
        lower = torch.where(is_diagonal(rows, rank), 1, lu[..., :rank].tril()).contiguous()
        upper = lu[..., :rank, :].triu().contiguous()
    return p, lower, upper


@rule(aten.linalg_lu.default)
def lu(a: Tensor, *, pivot: bool = True) -> Any:
    return lu_unpack(*lu_factor(a, pivot=pivot)[:2])


@rule(aten.linalg_lu_solve.default)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return lu_solve(lu, pivots, b.mT, adjoint=not adjoint).mT
    b = b.expand(*torch.broadcast_shapes(lu.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    order, inverse = _permutations(pivots, lu.shape[-1])
    if adjoint:
        half = solve_triangular(lu.mT, b, upper=False)
        return by_columns(_rows(solve_triangular(lu.mT, half, upper=True, unitriangular=True), inverse))
    return solve_triangular(
        lu, solve_triangular(lu, _rows(b, order), upper=False, unitriangular=True), upper=True
    )


@rule(aten._linalg_solve_ex.default)
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    lu, pivots, info = lu_factor(a, check_errors=check_errors)
    if linalg_solve_is_vector_rhs(a, b):
        return lu_solve(lu, pivots, b[..., None], left=left)[..., 0], lu, pivots, info
    return lu_solve(lu, pivots, b, left=left), lu, pivots, info


@rule(aten.linalg_inv_ex.default)
def inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    lu, pivots, info = lu_factor(a, check_errors=check_errors)
    return lu_solve(lu, pivots, identity(a, *a.shape[-2:])), info


def _signed_diagonal(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Factors of the determinant, and the LU of the transpose. See `tracing.factorizations` for why."""
    lu, pivots, _ = lu_factor(a.mT)
    return torch.where(pivots == torch.arange(1, a.shape[-1] + 1), diagonal(lu), -diagonal(lu)), lu, pivots


@rule(aten._linalg_det.default)
def det(a: Tensor) -> Any:
    factors, *rest = _signed_diagonal(a)
    return factors.prod(-1), *rest


@rule(aten._linalg_slogdet.default)
def slogdet(a: Tensor) -> Any:
    factors, *rest = _signed_diagonal(a)
    return factors.sign().prod(-1), factors.abs().log().sum(-1), *rest


# Cholesky.


@rule(aten.linalg_cholesky_ex.default)
def cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    (factor,) = for_each("cholesky", a.shape[:-2], [a if upper else a.mT], [a])
    info = _first(~(diagonal(factor) > 0))
    factor = _unless(info, factor.triu(), "the matrix is not positive-definite", check_errors)
    return by_columns(factor if upper else factor.mT), info


@rule("aten::cholesky")  # PyTorch 2.14 has dropped it.
def old_cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return cholesky(a, upper=upper, check_errors=True)[0]


@rule(aten.cholesky_solve.default)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


@rule(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    x = cholesky_solve(identity(factor, *factor.shape[-2:]), factor, upper)
    x = torch.where(torch.ones(x.shape[-2:], dtype=torch.bool).tril(), x, x.mT)
    return by_columns(_unless(_first(diagonal(factor) == 0), x, _SINGULAR, checks=True))


# Householder's QR.


@rule(aten.geqrf.default)
def geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    *batch, rows, columns = a.shape
    factors, taus = for_each(
        "householder", batch, [a], [a, a.new_empty(*batch, torch.sym_min(rows, columns))]
    )
    return by_columns(factors), taus


@rule(aten.ormqr.default)
def ormqr(vectors: Tensor, taus: Tensor, c: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    if not left:
        return by_columns(ormqr(vectors, taus, c.mT, transpose=not transpose).mT)
    return by_columns(*for_each("reflect", c.shape[:-2], [vectors, taus, c], [c], transpose))


@rule(aten.linalg_householder_product.default)
def householder_product(vectors: Tensor, taus: Tensor) -> Tensor:
    return ormqr(vectors, taus, identity(vectors, *vectors.shape[-2:]))


@rule(aten.linalg_qr.default)
def qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    factors, taus = geqrf(a)
    rows, kept = a.shape[-2], a.shape[-2] if mode == "complete" else taus.shape[-1]
    q = a.new_empty(0) if mode == "r" else ormqr(factors, taus, identity(a, rows, kept))
    return q, by_columns(factors[..., :kept, :].triu())


# PyTorch follows these with a check of `info` that has no result, and which cannot be traced.


def _checking(operator: Any, results: int | slice = 0) -> Any:
    return lambda *args, **options: operator(*args, **options, check_errors=True)[results]


_inverted = composite_rule(aten.linalg_inv.default, aten.inverse.default)(_checking(torch.linalg.inv_ex))
_solved = composite_rule(aten.linalg_solve.default)(_checking(torch.linalg.solve_ex))
composite_rule(aten.linalg_cholesky.default)(_checking(torch.linalg.cholesky_ex))
composite_rule(aten.linalg_lu_factor.default)(_checking(torch.linalg.lu_factor_ex, slice(2)))


@composite_rule(aten.linalg_matrix_power.default, aten.matrix_power.default)
def matrix_power(a: Tensor, n: int) -> Any:
    return torch.linalg.matrix_power(_inverted(a), -n) if n < 0 else NotImplemented


@composite_rule(aten.linalg_tensorinv.default)
def tensorinv(a: Tensor, ind: int = 2) -> Any:
    size = math.prod(a.shape[ind:])
    return _inverted(a.reshape(size, size)).reshape(*a.shape[ind:], *a.shape[:ind])


@composite_rule(aten.linalg_tensorsolve.default)
def tensorsolve(a: Tensor, b: Tensor, dims: Sequence[int] | None = None) -> Any:
    a = a.movedim(tuple(dims), tuple(range(-len(dims), 0))) if dims else a
    return _solved(a.reshape(b.numel(), b.numel()), b.flatten()).reshape(a.shape[b.ndim :])


@composite_rule(
    aten.linalg_ldl_factor.default, aten.linalg_ldl_factor_ex.default, aten.linalg_ldl_solve.default
)
def ldl(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported("there is no LDL factorization; use LU or Cholesky")
