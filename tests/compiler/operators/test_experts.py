"""Matmuls in which the data chooses the weights: `weights[choices]` and `grouped_mm`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import xpuc
from tests.helpers.eager import assert_matches_eager, assert_same, compile_checked, load
from tests.helpers.training import assert_same_state, eager_step
from xpuc.format.sizes import evaluate

TOKENS = ({0: Dim("tokens", max=512)},)


class Gathered(nn.Module):
    """A gated mixture, whose widths no panel or group divides."""

    def __init__(self, experts=5, width=72, hidden=44, top=2):
        super().__init__()
        self.router, self.top = nn.Linear(width, experts), top
        self.up = nn.Parameter(torch.randn(experts, 2 * hidden, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)
        self.bias = nn.Parameter(torch.randn(experts, width))

    def forward(self, x):
        shares, choices = self.router(x).softmax(-1).topk(self.top)
        return (self.experts(x, choices) * shares[..., None]).sum(1)

    def experts(self, x, choices):
        gate, up = torch.einsum("ti,taoi->tao", x, self.up[choices]).chunk(2, -1)
        return ((F.silu(gate) * up)[:, :, None] @ self.down[choices])[:, :, 0] + self.bias[choices]


class Grouped(Gathered):
    def experts(self, x, choices):
        ordered, order = choices.flatten().sort()
        ends = (ordered <= torch.arange(len(self.up))[:, None]).sum(1).int()
        gate, up = F.grouped_mm(x[order // self.top], self.up.mT, offs=ends).chunk(2, -1)
        rows = torch._grouped_mm(F.silu(gate) * up, self.down, ends) + self.bias[ordered]
        return rows[order.argsort()].reshape(*choices.shape, -1)


def tokens(count, width=72):
    return (torch.randn(count, width),)


def schedules(artifact):
    return [kernel.schedule for variant in artifact.manifest.variants for kernel in variant.kernels]


def test_one_token_streams_its_experts_in_gemvs():
    artifact = assert_matches_eager(Gathered(), *tokens(1), targets=["cpu", "vulkan"])
    assert sum(each.startswith("GEMV") for each in schedules(artifact)) == 2 * 3


@pytest.mark.parametrize("kind", [Gathered, pytest.param(Grouped, marks=pytest.mark.slow)])
def test_any_number_of_tokens_goes_through_gemms(kind):
    """With few tokens some experts have none, and equal tokens give two experts several tiles each."""
    further = [tokens(1), tokens(2), tokens(333), (tokens(1)[0].repeat(300, 1),)]
    artifact = assert_matches_eager(
        kind(), *tokens(9), dynamic_shapes=TOKENS, further_inputs=further, targets=["cpu", "vulkan"]
    )
    assert sum(each.startswith("GEMM") for each in schedules(artifact)) == 2 * 3


def cost(model, count, field, **options):
    artifact = compile_checked(model, *tokens(count, 256), targets=["cpu"], **options)
    return sum(
        evaluate(getattr(each, field), {}) for each in artifact.manifest.variants[0].programs["main"].launches
    )


def test_a_call_costs_what_the_chosen_experts_do():
    model, active = Gathered(16, 256, 128), 2 * 3 * 256 * 128
    router = 16 * 256 * 4
    assert active / 2 < cost(model, 1, "nbytes", quantize="int4") - router < 0.7 * active
    assert 100 * active * 2 < cost(model, 100, "flops") < 1.1 * 100 * active * 2


class Forms(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(6, 24, 16))

    def forward(self, x, choices):
        weights, first = self.weights, choices[:, 0]
        return (
            torch.bmm(weights[first].mT, x[:, 0, :, None]),
            x @ weights.index_select(0, first % 6),
            F.linear(x[0], weights[choices[0, 1]].T),
            torch.einsum("tai,taio->to", x[:, :2], weights[choices]),
            torch.einsum("tri,taio->tora", x, weights[choices]),
        )


@pytest.mark.slow
def test_the_gather_may_be_either_operand_of_any_matmul():
    x, choices = torch.randn(3, 7, 24), torch.tensor([[5, 0], [-2, 1], [5, -6]])
    artifact = assert_matches_eager(Forms(), x, choices, targets=["cpu"])
    assert sum(each.startswith(("GEMM", "GEMV")) for each in schedules(artifact)) == 5
    with load(artifact, "cpu") as run, pytest.raises(xpuc.XpucError, match="out of range"):
        run(x, choices + 1)


class Selective(Gathered):
    def forward(self, x):
        return super().forward(x[x[:, 0] > 0])


class Looping(Gathered):
    def experts(self, x, choices):
        rows = self.bias[choices]
        for expert, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
            token, place = torch.where(choices == expert)
            gate, values = F.linear(x[token], up).chunk(2, -1)
            rows[token, place] += F.silu(gate) * values @ down
        return rows


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Selective, Looping])
def test_the_number_of_tokens_may_come_from_the_data(kind):
    further = [tokens(40), (torch.ones(1, 72),), (-torch.ones(3, 72),)]
    model, shapes = kind(experts=3), ({0: Dim("tokens", max=64)},)
    assert_matches_eager(model, *tokens(9), dynamic_shapes=shapes, further_inputs=further, targets=["cpu"])


@pytest.mark.slow
def test_the_experts_train():
    model, (x,), y = Grouped(experts=3), tokens(20), torch.randn(20, 72)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with load(xpuc.compile_training(model, F.mse_loss, optimizer, (x,), y, {}, ["cpu"]), "cpu") as step:
        for _ in range(2):
            assert_same(step(x, y), eager_step(model, F.mse_loss, optimizer, x, y))
        assert_same_state(step, model, 1e-4)


def test_grouped_mm_cuts_rows_columns_or_k():
    def forms(a, b, many, ends):
        rows = torch._grouped_mm(a, many, ends)
        few = torch._grouped_mm(a[:3], many, ends.clamp(max=3))
        columns = torch._grouped_mm(many.mT, a.T, ends)
        return rows, few, columns, torch._grouped_mm(a.T, b, ends), torch._grouped_mm(many, many.mT)

    inputs = torch.randn(20, 8), torch.randn(20, 12), torch.randn(4, 8, 16)
    ends = torch.tensor([2, 2, 13, 20], dtype=torch.int32)
    artifact = assert_matches_eager(forms, *inputs, ends, targets=["cpu"])
    with load(artifact, "cpu") as run:
        assert not run(*inputs, ends.clamp(max=15))[0][15:].any()
        for wrong in (ends.flip(0), ends + 1, ends - 3):
            with pytest.raises(xpuc.XpucError, match="offsets must rise"):
                run(*inputs, wrong)


class Both(Gathered):
    """Decoding and a prompt, which share their packed weights."""

    def forward(self, x, choices):
        return self.experts(x[:1], choices[:1]), self.experts(x, choices)


_NARROW = [
    ({"quantize": "int4"}, 1e-4),
    ({"precision": "fp16"}, 1e-2),
    ({"quantize": "int8", "precision": "fp16"}, 1e-2),
    ({"quantize": "w8a8"}, 0.15),
    ({"quantize": "w4a8"}, 0.15),
]


@pytest.mark.sweep(every=20)
@pytest.mark.parametrize(("options", "tolerance"), _NARROW, ids=str)
@pytest.mark.parametrize("target", ["cpu", "vulkan", "dg2", "bmg"])
def test_experts_are_narrowed_and_quantized(target, options, tolerance):
    model, inputs = Both(width=96, hidden=64), (torch.randn(70, 96), torch.randint(4, (70, 2)))
    artifact = compile_checked(model, *inputs, targets=[target], **options)
    stored = {weight.name: weight.dtype for weight in artifact.manifest.weights}
    assert stored["up"] == stored["down"] == ("int8" if "quantize" in options else "float16")
    reference = copy.deepcopy(model)
    with load(artifact, target) as run, torch.no_grad():
        reference.load_state_dict({name: torch.as_tensor(each) for name, each in run.state_dict().items()})
        assert_same(run(*inputs), reference(*inputs), tolerance=tolerance)
