"""Matrix factorizations: each kind of team, hard matrices, faults and gradients."""

import copy

import pytest
import torch
from torch import linalg, nn
from torch.export import Dim

import xpuc
from tests.conformance.signs import invariants
from tests.helpers.eager import TARGETS, assert_matches_eager, compile_checked, load
from tests.helpers.training import assert_same_state, eager_step


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def with_spectrum(values, rows=None, dtype=torch.float32):
    """A matrix with these singular values."""
    u, v = (linalg.qr(torch.randn(n, len(values)).double()).Q for n in (rows or len(values), len(values)))
    return ((u * values.double()) @ v.mT).to(dtype)


def tame(batch, size, dtype=torch.float32):
    return torch.stack([with_spectrum(torch.linspace(0.6, 1.5, size), dtype=dtype) for _ in range(batch)])


def direct(a):
    return (
        linalg.inv(a),
        linalg.det(a),
        linalg.cholesky(a @ a.mT),
        *linalg.qr(a[..., 1:]),
        *linalg.lu_factor(a),
    )


def spectral(a):
    (values, vectors), (u, singular, vh) = linalg.eigh(a), linalg.svd(a[..., 1:])
    return invariants(vectors, values, vectors), invariants(u, singular, vh.mT)


def test_tiny_matrices_in_a_dynamic_batch():
    options = {"dynamic_shapes": [{0: Dim("batch")}], "further_inputs": [(tame(1, 3),), (tame(70, 3),)]}
    assert_matches_eager(lambda a: linalg.solve(a, a[..., 0] + 1), tame(5, 3), **options)


def test_a_work_group_shares_a_matrix():
    assert_matches_eager(direct, tame(2, 21), targets=["cpu", "vulkan"], tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 19, 64])
def test_on_every_kind_of_target(size):
    targets = [*TARGETS, "dg2", "bmg"] if size < 64 else TARGETS
    assert_matches_eager(lambda a: (direct(a), spectral(a)), tame(2, size), targets=targets, tolerance=1e-3)


@pytest.mark.slow
def test_a_matrix_of_any_size_stays_in_its_buffer():
    size, further = Dim("size", min=3), [(tame(2, 3),), (tame(2, 37),)]
    options = {"dynamic_shapes": [{1: size, 2: size}], "further_inputs": further, "tolerance": 1e-3}
    assert_matches_eager(
        lambda a: (linalg.inv(a), linalg.eigvalsh(a), linalg.svdvals(a)), tame(2, 6), **options
    )


@pytest.mark.slow
def test_barriers_order_writes_to_buffers_on_the_emulator():
    size = Dim("size", min=2)
    assert_matches_eager(linalg.inv, tame(2, 40), targets=["dg2"], dynamic_shapes=[{1: size, 2: size}])


@pytest.mark.slow
def test_float64_native_and_emulated():
    a = tame(2, 6, torch.float64)
    assert_matches_eager(lambda a: (direct(a), spectral(a)), a, targets=["cpu", "vulkan"], tolerance=1e-11)


def test_code_does_not_grow_with_the_matrix():
    def code(size):
        artifact = compile_checked(linalg.inv, torch.eye(size), targets=["cpu"])
        return sum(len(artifact.modules[each.module]) for each in artifact.manifest.variants[0].kernels)

    assert code(500) < 1.2 * code(52)


def test_spectra_of_hard_matrices():
    """Singular, graded, repeated, huge and tiny. Their vectors are not unique, but must be orthonormal."""
    size = 24
    steps = torch.arange(size)
    hard = [
        torch.zeros(size, size),
        torch.ones(size, size),
        torch.eye(size).flip(0),
        1 / (steps[:, None] + steps + 1),
        with_spectrum(0.3**steps),
        with_spectrum(steps // 8),
        torch.randn(size, size) * 0.1**steps,
        torch.randn(size, size) * (steps % 3 > 0),
        torch.randn(size, size) * 1e30,
        torch.randn(size, size) * 1e-30,
    ]
    a = torch.stack(hard)
    with load(compile_checked(lambda a: (*linalg.svd(a), *linalg.eigh(a)), a, targets=["cpu"]), "cpu") as run:
        u, singular, vh, values, vectors = (each.double() for each in run(a))
    a = a.double()
    symmetric = a.tril() + a.tril(-1).mT
    for matrix, left, found, right, wanted in (
        (a, u, singular, vh, linalg.svdvals(a)),
        (symmetric, vectors, values, vectors.mT, linalg.eigvalsh(a)),
    ):
        limit = 3e-6 * wanted.abs().amax(1, keepdim=True)
        assert ((found - wanted).abs() <= limit).all()
        assert (((left * found[:, None]) @ right - matrix).abs().flatten(1) <= limit).all()
        assert all((each @ each.mT - torch.eye(size)).abs().max() < 3e-6 for each in (left, right))


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_faults_and_info(is_decomposed):
    class Solvers(nn.Module):
        def forward(self, a, b, c):
            return linalg.inv(a), linalg.cholesky(b), linalg.inv_ex(c).info, linalg.cholesky_ex(c).info

    good = torch.eye(3).repeat(3, 1, 1)
    bad = torch.stack([torch.eye(3), torch.ones(3, 3), torch.tensor([1.0, -1, 0]).diag()])
    program = torch.export.export(Solvers(), (good, good.clone(), bad))
    artifact = xpuc.compile(program.run_decompositions() if is_decomposed else program, targets=["cpu"])
    with load(artifact, "cpu") as run:
        with pytest.raises(xpuc.XpucError, match=r"linalg_inv.*singular.*test_factorizations.py"):
            run(bad, good, good)
        with pytest.raises(xpuc.XpucError, match="not positive-definite"):
            run(good, bad, good)
        torch.testing.assert_close(tuple(run(good, good, bad)), Solvers()(good, good, bad))


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(tame(1, 5)[0].contiguous())

    def forward(self, x):
        w = self.weight
        # PyTorch's gradient of a determinant takes another way for a matrix that is not contiguous.
        scale = linalg.slogdet(w).logabsdet + 2 * linalg.det(w.mT) + linalg.matrix_norm(w, "nuc") / 5
        return linalg.solve(w, x, left=False) @ linalg.cholesky(w @ w.mT) * scale


@pytest.mark.slow
def test_a_training_step():
    model, batch, loss = Flow(), (torch.randn(4, 5), torch.randn(4, 5)), nn.functional.mse_loss
    twin = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.002) for each in (model, twin)]
    artifact = xpuc.compile_training(twin, loss, optimizers[1], batch[:1], batch[1], targets=["cpu"])
    with load(artifact, "cpu") as step:
        for _ in range(2):
            step(*batch)
            eager_step(model, loss, optimizers[0], *batch)
        assert_same_state(step, model)
