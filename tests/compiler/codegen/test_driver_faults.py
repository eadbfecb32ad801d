"""What Intel's compilers and older releases of lavapipe would get wrong if they were left to it."""

import subprocess
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import xpuc
from tests.helpers.eager import assert_matches_eager, assert_same, compile_checked, load
from tests.helpers.tools import require_program
from xpuc.runtime.drivers import load_driver
from xpuc.runtime.drivers.vulkan.lavapipe import hide_zeros


def test_negations_are_kept_across_barriers():
    def model(whole, x, weight):
        negations = (
            -whole.float(),
            x * -1,
            x / -1,
            x.copysign(-1),
            x * (torch.arange(17) * 0 - 1),
        )
        return [each.softmax(-1) for each in negations], (x * -1) @ weight, x.sigmoid() / x.sigmoid().sum()

    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randint(-5, 6, shape, generator=generator) for shape in ((384, 17), (384, 17), (17, 40))]
    inputs[1:] = (each / 4 for each in inputs[1:])
    artifact = assert_matches_eager(model, *inputs, targets=["intel-gpu"])
    with xpuc.load_compiled(artifact, device="cpu", target="intel-gpu") as run:
        assert_same(run(*inputs), model(*inputs))


def test_a_loop_with_many_asserts_builds_on_the_cpu():
    """It would take so long that the test never ends."""
    image, grid = torch.randn(2, 4, 7, 6), torch.randn(2, 3, 3, 2)
    assert_matches_eager(partial(F.grid_sample, align_corners=False), image, grid, targets=["cpu"])


@pytest.mark.parametrize("dtype", [torch.int64, pytest.param(torch.int32, marks=pytest.mark.slow)])
def test_idioms_on_integers_are_computed_in_every_lane(dtype):
    limits = torch.iinfo(dtype)

    def model(x, y):
        sign = x >> limits.bits - 1
        return (
            x.abs(),
            torch.maximum(y, -y),
            (x + sign) ^ sign,
            x << 3 | (y >> limits.bits - 3) & 7,
            (x.long() + y.long()).clamp(limits.min, limits.max).to(dtype),
            F.pad(x[None].float(), (8, 8), mode="reflect"),
        )

    x, y = torch.randint(-1000, 1000, (2, 64), dtype=dtype, generator=torch.Generator().manual_seed(0))
    assert_matches_eager(model, x, y, targets=["dg2", "bmg"])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])
def test_arithmetic_with_a_known_zero_is_not_skipped(dtype):
    def model(x, whole):
        zeros = (0, -0.0, torch.zeros_like(x), (whole * 0).to(dtype), torch.arange(4) > 2, x > x)
        results = [x - x, x / x, x + -x, x.new_zeros(()) / x, 0 - x, x + 0, x.new_zeros(8, 2) @ x]
        results += [x * zero for zero in zeros] + [x / zero for zero in zeros[:3]]
        return results, [each.signbit() & ~each.isnan() for each in results]

    x = torch.tensor([[torch.nan, torch.inf, -torch.inf, 1], [-3, 0, -0.0, torch.nan]], dtype=dtype)
    targets = ["cpu", "intel-gpu", "vulkan"]
    artifact = assert_matches_eager(model, x, torch.arange(8).view(2, 4), targets=targets)
    validate = [require_program("spirv-val"), "--target-env", "vulkan1.2", "-"]
    for name, spirv in artifact.modules.items():
        if name.startswith("vulkan/") and name.endswith(".spv"):
            subprocess.run(validate, input=hide_zeros(bytes(spirv)), check=True)


def test_a_loop_is_never_cut_short():
    """An older lavapipe refuses the last call, and any other driver gets it right."""
    sizes = ({1: Dim("n")},)
    artifact = compile_checked(
        lambda x: x.amax(1), torch.ones(9, 5), dynamic_shapes=sizes, targets=["vulkan"]
    )
    x = torch.zeros(9, 2_200_000)
    x[:, -1] = 1
    with load(artifact, "vulkan") as run:
        assert run(x[:, -2_000_000:]).tolist() == [1] * 9
        if load_driver("vulkan").devices()[0].max_iterations is None:
            assert run(x).tolist() == [1] * 9
        else:
            with pytest.raises(xpuc.XpucError, match="would stop it after 65,535"):
                run(x)


def test_int64_is_compared_by_both_words():
    edges = torch.tensor([-(2**63), -(2**32), -(2**31) - 1, -1, 0, 2**31, 2**32 - 1, 2**32, 2**63 - 1])

    def model(x, narrow):
        return x[:, None] < x, x[:, None] <= x, x[:, None] > x, x[:, None] >= x, narrow.long() < 2**31 + 3

    assert_matches_eager(model, edges, edges.int(), targets=["vulkan"])
