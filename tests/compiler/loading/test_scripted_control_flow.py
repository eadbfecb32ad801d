"""Branches on values, and loops of any count, in a file from `torch.jit.script`.

PYTEST_DONT_REWRITE, since a script is made from the source.
"""

import pytest
import torch
from torch import Tensor, nn

import xpuc
from tests.helpers.eager import assert_same, load

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Halving(nn.Module):
    def forward(self, x):
        if bool((x > 1000).any()):
            raise ValueError("too large")
        turns = 0
        while x.abs().max() > 1:
            x = x / 2 if x.sum() > 0 else x / 3
            turns += 1
        return x, turns


class Collecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(4, 3)

    def forward(self, x):
        rows = x.unbind(0)
        state = (x.new_zeros(x.size(1), 3), x.new_zeros(x.size(1), 3))
        outputs: list[Tensor] = []
        for time in range(len(rows)):
            state = self.cell(rows[time], state)
            outputs.append(state[0])
        return torch.stack(outputs), state[1]


class Filling(nn.Module):
    def forward(self, x):
        sums, total, scale = torch.zeros_like(x), torch.zeros_like(x[0]), 1.0
        for time in range(0, x.size(0), 2):
            total += x[time] * torch.tensor([1.0, 2.0, 3.0, 4.0]) * scale
            sums[time] = total
            scale *= 0.5
            if total.max() > 20:
                break
        return sums, total


class Nested(nn.Module):
    def forward(self, x):
        found = x[0, :1]
        for rows in x:
            for _ in range(int((rows[0] > 0).sum())):
                found = torch.cat([found, found[-1:] + rows[:1]])
        return found


def compiled(model):
    torch.jit.script(model.eval()).save("model.pt")
    return load(xpuc.compile("model.pt", inputs=["t:1..50,n,4"], targets=["cpu"]), "cpu")


@pytest.mark.parametrize(
    "model", [Halving, *(pytest.param(m, marks=slow) for m in (Collecting, Filling, Nested))]
)
def test_matches_its_module(model):
    model = model()
    with compiled(model) as run, torch.no_grad():
        for length, batch, scale in (5, 2, 1), (1, 3, 30), (17, 1, 9), (2, 2, 0.01):
            x = torch.randn(length, batch, 4) * scale
            assert_same(run(x), model(x))
        if isinstance(model, Halving):
            with pytest.raises(xpuc.XpucError, match="too large"):
                run(x + 2000)


class Listing(nn.Module):
    def forward(self, x):
        found = [x]
        while x.sum() > 1:
            x = x / 2
            found.append(x)
        return found


def test_a_list_whose_length_varies_is_no_result():
    with pytest.raises(xpuc.XpucError, match="returns a list whose length varies"):
        compiled(Listing())
