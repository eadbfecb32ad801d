"""LSTM, GRU and RNN of any length, and packed sequences."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import xpuc
from tests.helpers.eager import assert_matches_eager, assert_same, compile_checked, load
from tests.helpers.training import assert_same_state, eager_step

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

BOTH = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
SIZES = [(1, 1), (40, 2), (2, 7)]


@pytest.mark.parametrize(
    ("layer", "targets"),
    [
        (nn.GRU(4, 5), ["cpu"]),
        pytest.param(
            nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3, batch_first=True, dropout=0.5).eval(),
            ["cpu", "intel-gpu", "vulkan"],
            marks=slow,
        ),
        pytest.param(nn.RNN(4, 5, 2, nonlinearity="relu", bias=False), ["cpu"], marks=slow),
    ],
)
def test_any_length_and_batch(layer, targets):
    further = [(torch.randn(*sizes, 4),) for sizes in SIZES]
    assert_matches_eager(
        layer, torch.randn(6, 3, 4), further_inputs=further, dynamic_shapes=(BOTH,), targets=targets
    )


@slow
def test_the_code_does_not_grow_with_a_static_length():
    layer, state = nn.LSTM(4, 5), (torch.randn(1, 2, 5), torch.randn(1, 2, 5))
    short, long = (
        assert_matches_eager(layer, torch.randn(n, 2, 4), state, targets=["cpu"]) for n in (20, 200)
    )
    x = torch.randn(20, 2, 4)
    from_program = xpuc.compile(torch.export.export(layer, (x, state)), targets=["cpu"])
    with load(from_program, "cpu") as run, torch.no_grad():
        assert_same(run(x, state), layer(x, state))
    counts = [
        len(each.manifest.variants[0].programs["main"].launches) for each in (short, long, from_program)
    ]
    assert max(counts) < 20


class Packing(nn.Module):
    def __init__(self, layer, is_sorted=False, **padding):
        super().__init__()
        self.layer, self.is_sorted, self.padding = layer, is_sorted, padding

    def forward(self, x, lengths):
        output, state = self.layer(pack_padded_sequence(x, lengths.cpu(), True, self.is_sorted))
        return *pad_packed_sequence(output, True, **self.padding), state, output.data.sum(0)


def ragged(*lengths, longest=9):
    return torch.randn(len(lengths), longest, 4), torch.tensor(lengths)


@slow
def test_packed_sequences_in_any_order():
    further = [ragged(1, longest=1), ragged(2, 12, 2, 7, longest=12)]
    model, shapes = Packing(nn.LSTM(4, 5, bidirectional=True)), (BOTH, {0: Dim.DYNAMIC})
    assert_matches_eager(
        model, *ragged(3, 8, 5), further_inputs=further, dynamic_shapes=shapes, targets=["cpu", "vulkan"]
    )


@slow
def test_sorted_lengths_are_checked():
    model = Packing(nn.GRU(4, 5), is_sorted=True, total_length=10, padding_value=-1)
    with load(compile_checked(model, *ragged(8, 5, 3), targets=["cpu"]), "cpu") as run, torch.no_grad():
        for wrong in (ragged(3, 5, 3), ragged(3, 2, 0), ragged(10, 2, 1)):
            with pytest.raises(xpuc.XpucError, match="pack_padded_sequence needs lengths"):
                run(*wrong)
        right = ragged(9, 2, 2)
        assert_same(run(*right), model(*right))


class Regressor(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.layer = nn.Linear(4, 4), layer

    def forward(self, x, lengths=None):
        x = self.first(x)
        if lengths is None:
            output, state = self.layer(x)
        else:
            output, state = self.layer(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
            output = pad_packed_sequence(output, True)[0]
        return output.square().sum((1, 2)) + sum(
            each.sum((0, 2)) for each in torch.utils._pytree.tree_leaves(state)
        )


@slow
@pytest.mark.parametrize(
    ("layer", "is_packed"),
    [
        (nn.LSTM(4, 5, proj_size=3, batch_first=True), False),
        (nn.RNN(4, 5, 2, bias=False, batch_first=True), False),
        (nn.GRU(4, 5, bidirectional=True), True),
    ],
)
def test_training_with_a_dynamic_length(layer, is_packed):
    def batch(*lengths):
        return ragged(*lengths, longest=max(lengths))[: 1 + is_packed], torch.randn(len(lengths))

    model, loss_fn = Regressor(copy.deepcopy(layer)), nn.L1Loss()
    optimizer, shapes = (
        torch.optim.SGD(model.parameters(), lr=0.02),
        (BOTH, {0: Dim.DYNAMIC})[: 1 + is_packed],
    )
    artifact = xpuc.compile_training(
        model, loss_fn, optimizer, *batch(3, 8, 5), dynamic_shapes=shapes, targets=["cpu"]
    )
    with load(artifact, "cpu") as step:
        for inputs, target in (batch(4, 2, 20), batch(1, 1), batch(3)):
            assert_same(step(*inputs, target), eager_step(model, loss_fn, optimizer, *inputs, target), "loss")
        assert_same_state(step, model, 1e-4)
