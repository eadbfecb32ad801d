"""The GEMV schedules."""

import pytest
import torch
from torch import nn

import xpuc
from tests.helpers.eager import assert_matches_eager, assert_same, assert_valid, compile_checked, load
from tests.helpers.tiles import launched
from tests.helpers.xmx import in_float64, integers, with_codes, with_integers
from xpuc.tools.summary import summarize


class Layers(nn.Module):
    """Depths that fill whole runs, that do not, and that take many turns."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.last = nn.Linear(72, 1900), nn.Linear(1900, 37), nn.Linear(37, 5)

    def forward(self, x):
        return self.last(self.down(self.up(x).relu()))


def count_thin(artifact):
    kernels = [kernel for variant in artifact.manifest.variants for kernel in variant.kernels]
    return sum(kernel.schedule.startswith("GEMV") for kernel in kernels)


def test_one_row():
    assert count_thin(assert_matches_eager(Layers(), torch.randn(1, 72), launches=3)) == 9


def test_a_few_rows_of_halves():
    shapes, further = ({0: torch.export.Dim("rows", min=1, max=4)},), [(torch.randn(n, 72),) for n in (1, 4)]
    options = {"dynamic_shapes": shapes, "further_inputs": further, "targets": ["cpu", "vulkan"]}
    assert count_thin(assert_matches_eager(Layers(), torch.randn(3, 72), precision="bf16", **options)) == 6


@pytest.mark.parametrize("depth", [20, 21])
def test_an_infinite_last_step_is_counted_once(depth):
    model, x = nn.Linear(depth, 19), torch.rand(1, depth) + 1
    model.weight.data[-1, -1] = float("inf")
    assert_matches_eager(model, x, targets=["vulkan"])


class Gated(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.gate, self.up, self.other = nn.Linear(depth, 37), nn.Linear(depth, 37), nn.Linear(depth, 37)

    def forward(self, x, y, matrix):
        gate = self.gate(x)
        return gate, gate.relu() * self.up(y), self.other(x) - x @ matrix


@pytest.mark.parametrize(("depth", "bits"), [(1030, None), (2512, 4), (1240, 8), (203, 4)])
def test_two_gemvs_of_weights_whose_results_meet_share_a_kernel(depth, bits):
    torch.manual_seed(0)
    model = (
        with_codes(Gated(depth), bits, torch.float32) if bits else with_integers(Gated(depth), torch.float32)
    )
    inputs = tuple(integers(*shape, dtype=torch.float32) for shape in ((1, depth), (1, depth), (depth, 37)))
    artifact = compile_checked(model, *inputs, targets=["vulkan-amd"], quantize=bits and f"int{bits}")
    gemvs = launched(artifact.manifest.variants[0], ("GEMV",))
    assert [kernel.schedule.endswith("a pair") for kernel in gemvs] == [True, False]
    with xpuc.load_compiled(artifact, "vulkan", target="vulkan-amd") as run:
        assert_same(run(*inputs), in_float64(model, *inputs))


def test_one_row_reads_the_weights_as_the_matrix_unit_has_them():
    model, x = nn.Linear(64, 48).requires_grad_(False), torch.randn(1, 64)
    entries = {"prefill": xpuc.Entry((torch.randn(16, 64),), method="forward")}
    artifact = xpuc.compile(model, (x,), entries=entries, targets=["dg2"], precision="fp16")
    assert_valid(artifact)
    (variant,) = summarize(artifact)["variants"]
    assert variant["matrix"] and variant["memory"]["weight_bytes"] == 64 * 48 * 2 + 48 * 4
    with load(artifact, "dg2") as run:
        assert_same(run(x), model(x), tolerance=4e-3)


def test_a_large_tied_table_is_kept_once():
    table, head = nn.Embedding(4100, 260), nn.Linear(260, 4100, bias=False)
    head.weight = table.weight
    artifact = assert_matches_eager(nn.Sequential(table, head), torch.tensor([4099]), targets=["cpu"])
    assert summarize(artifact)["variants"][0]["memory"]["weight_bytes"] < 1.01 * table.weight.nbytes
