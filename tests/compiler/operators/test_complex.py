"""Complex numbers: at the boundary, in arithmetic, and through views and writes."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import xpuc
from tests.helpers.eager import assert_matches_eager, assert_same, compile_checked, load

CPU = ["cpu"]


def normal(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(32.0), 100 ** -torch.linspace(0, 1, 4))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles), persistent=False)

    def forward(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.turns[: x.shape[1], None]).flatten(3).type_as(x)


def test_rotary_embeddings_take_one_kernel_at_any_length():
    shapes, longer = [{1: Dim("length", max=32)}], [(torch.randn(2, 19, 3, 8),)]
    x = torch.randn(2, 5, 3, 8)
    assert_matches_eager(Rotary(), x, dynamic_shapes=shapes, further_inputs=longer, launches=1)


@pytest.mark.slow
def test_arithmetic_promotes_and_mixes_with_real_numbers():
    def model(z, w, x):
        return (
            *(
                z + w,
                z - 2j,
                1 - z,
                z.add(w, alpha=2 - 1j),
                z * w,
                x * 1j,
                z * x.double(),
                z / w,
                x / z,
                z / 3,
            ),
            *(z.conj() * w, z.conj().imag, z.real, z.abs(), z.angle(), z.sgn(), torch.complex(x, -x)),
            *(z == z[:1], z != 0, z.bool(), z.isfinite(), torch.where(x > 0, z, 1), z * z.shape[0]),
            *(z.sum(), z.mean(0), z.cumsum(1), z.prod(1), z.var(1), z.norm(), z @ w.mH, z[0].vdot(w[0])),
            *(torch.cat([z, x]), z[x.argmax(0) % 2], z.flip(0).T, nn.functional.pad(z, (1, 2)), z.tril()),
        )

    assert_matches_eager(model, normal(3, 5), normal(3, 5).conj(), torch.randn(3, 5), targets=CPU)


def assert_each_close(function, z, tolerance, target):
    """Each number is held to its own modulus."""
    with load(compile_checked(function, z, targets=[target]), target) as run:
        for name, actual in run(z).items():
            expected = function(z.cdouble())[name]
            error = (actual - expected).abs() / expected.abs()
            wrong = ~((error <= tolerance) | (actual == expected))
            assert not wrong.any(), f"{name}({z[wrong]}) is {actual[wrong]}, not {expected[wrong]}"


def test_nothing_overflows_on_the_way_to_a_result_that_fits():
    def model(z):
        return {"abs": z.abs(), "div": z / z.flip(1), "sqrt": z.sqrt(), "log": z.log(), "sgn": z.sgn()}

    z = normal(2, 8) * torch.tensor([[1e30], [1e-30]])
    assert_each_close(model, z, 3e-6, "vulkan")


@pytest.mark.slow
def test_functions_at_infinity():
    parts = (math.inf, -math.inf, math.nan, 0, 1, -2)
    z = torch.tensor([complex(a, b) for a in parts for b in parts if math.isinf(a) or math.isinf(b)])
    names = "exp log sqrt sin cos cosh tan tanh asin asinh acos acosh atan atanh"
    assert_matches_eager(lambda z: [getattr(z, name)() for name in names.split()], z, targets=["cpu"])


def test_zeros_and_infinities():
    z = torch.tensor([0, 1, -1j, complex(math.inf, math.nan), complex(-math.inf, 1), 200 + 0j])

    def model(z):
        return z.abs(), z.isnan(), z.isinf(), z[:3] / 0, z[:3].sgn(), z[:3] ** 2.5, z[5].exp(), z[5].tanh()

    assert_matches_eager(model, z, targets=CPU)


class Filter(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.mix = nn.Linear(4, 4, dtype=dtype)
        self.register_buffer("memory", normal(3, 4, dtype=dtype))

    def forward(self, z):
        self.memory.mul_(0.5j).add_(self.mix(z))
        z.imag[0] = 2
        z.T.contiguous().zero_()
        z.conj().resolve_conj().zero_()
        return self.memory


def test_weights_state_and_written_inputs_keep_their_dtype(tmp_path):
    dtype = torch.complex128
    model, z = Filter(dtype), normal(3, 4, dtype=dtype)
    assert_matches_eager(model, z, targets=["intel-gpu", "cpu"]).save(tmp_path / "filter.xpu")
    with xpuc.load_compiled(tmp_path / "filter.xpu", device="cpu") as run:
        assert_same(run(z.clone().numpy()), model(z).detach())
        assert_same(run.state_dict()["memory"], model.memory.detach())


def test_a_factorization_is_refused_with_one_reason():
    def solve(z):
        return torch.linalg.inv(z), torch.linalg.lstsq(z, z).solution

    with pytest.raises(xpuc.XpucError) as caught:
        compile_checked(solve, normal(3, 3), targets=CPU)
    _, *rows = caught.value.message.splitlines()
    assert [row.endswith("(it is not supported for complex numbers)") for row in rows] == [True, True]


def test_complex128_follows_the_fp64_mode():
    z = normal(5, dtype=torch.complex128)
    options = {"dynamic_shapes": [{0: Dim.DYNAMIC}], "further_inputs": [(z[:3],)], "targets": CPU}
    assert_matches_eager(lambda z: z.exp() * z.shape[0], z, fp64="demote", tolerance=1e-5, **options)
    with pytest.raises(xpuc.XpucError, match=r"aten\.exp"):
        compile_checked(lambda z: z.exp(), z, fp64="error")


def test_precision_narrows_neither_a_complex_weight_nor_a_transform():
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(normal(8, 8))

        def forward(self, x):
            return x @ self.weight.imag, torch.fft.rfft(x * 1e6)

    artifact = assert_matches_eager(Spectral(), torch.randn(8, 8), precision="fp16", targets=CPU)
    assert artifact.weights["weight"].dtype.name == "complex64"
