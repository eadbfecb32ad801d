"""Operators whose code in PyTorch branches on a size or fixes it, for sizes that are dynamic or from data."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pad_sequence

import xpuc
from tests.helpers.eager import TARGETS, assert_matches_eager, assert_same, load
from tests.helpers.training import assert_same_state, eager_step

ROWS = {0: Dim("rows", max=100)}
SIGNS = [(torch.tensor(x),) for x in ([1, -2, 3.0, 7], [-1, -2, 3.0, -4], [-1.0] * 4, [1, 2, 4, 8.0])]


def check(model, calls, targets=("cpu",), **options):
    return assert_matches_eager(model, *calls[0], further_inputs=calls[1:], targets=targets, **options)


@pytest.mark.slow
def test_cdist_takes_any_number_of_rows():
    def distances(x, centres):
        return torch.cdist(x, centres), torch.cdist(centres, x, p=1), torch.cdist(x[x[:, 0] > 0], centres)

    calls = [(torch.randn(rows, 5), torch.randn(3, 5)) for rows in (20, 1, 25, 26, 90)]
    check(distances, calls, dynamic_shapes=(ROWS, None))


def test_cdist_keeps_the_digits_of_a_few_close_points():
    artifact = check(
        lambda x: torch.cdist(x, x.flip(0) + 1), [(torch.randn(40, 40),)], dynamic_shapes=(ROWS,)
    )
    x = 1000 + torch.randn(4, 40)
    with load(artifact, "cpu") as run:
        assert_same(run(x), torch.cdist(x, x.flip(0) + 1))


class Neighbours(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.centres = nn.Linear(3, 6), nn.Parameter(torch.randn(2, 4, 6))

    def forward(self, x):
        x = self.embed(x)
        weights = (-torch.cdist(x, x)).fill_diagonal_(-9).softmax(1)
        return weights @ torch.cdist(x[None], self.centres).sum(0)


@pytest.mark.slow
def test_cdist_and_fill_diagonal_train_at_any_size():
    model = Neighbours()
    reference = copy.deepcopy(model)
    own, eager = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, reference))
    batches = [(torch.randn(rows, 3), torch.randn(rows, 4)) for rows in (7, 8, 30)]
    artifact = xpuc.compile_training(model, F.mse_loss, own, batches[0][:1], batches[0][1], targets=["cpu"])
    with load(artifact, "cpu") as step:
        for batch in batches:
            assert_same(step(*batch), eager_step(reference, F.mse_loss, eager, *batch))
        assert_same_state(step, reference)


def test_fill_diagonal_keeps_sizes_dynamic():
    check(
        lambda x: (x.clone().fill_diagonal_(0), x.clone().fill_diagonal_(2, wrap=True)),
        [(torch.randn(shape),) for shape in ((5, 4), (9, 2), (2, 6), (1, 1))],
        dynamic_shapes=({**ROWS, 1: Dim("columns")},),
    )


def test_pad_sequence_takes_lengths_from_data():
    """The two share buffers, so an empty piece lies on what is no index."""

    def padded(x):
        pairs = torch.stack([x, x + 1], 1)
        return (
            pad_sequence([x[x > 0], x[x < 0]]),
            pad_sequence([pairs[x > 0], pairs[:1], pairs[x < 0]], True, -5, "left"),
        )

    check(padded, [*SIGNS, (torch.zeros(4),)])


def test_pad_sequence_takes_dynamic_lengths():
    calls = [(torch.randn(a, 2), torch.randn(b, 2)) for a, b in ((5, 3), (2, 6), (1, 1))]
    check(lambda a, b: pad_sequence([a, b]), calls, dynamic_shapes=(ROWS, {0: Dim("others")}))


def test_diff_of_a_selection():
    def differences(x):
        kept = x[x > 0]
        return kept.diff(), torch.diff(kept, 2, prepend=x[:1]), (kept > 2).diff(), x.diff(append=kept)

    check(differences, SIGNS)


def test_one_hot_counts_the_classes():
    def encoded(labels):
        return F.one_hot(labels), F.one_hot(labels, num_classes=labels.max().item() + 2)

    artifact = check(encoded, [(torch.tensor(x),) for x in ([1, 2, 2], [0, 0, 5], [0, 0, 0])])
    with load(artifact, "cpu") as run, pytest.raises(xpuc.XpucError, match="label is out of range"):
        run(torch.tensor([1, -1, 0]))


def test_a_size_is_rounded_from_a_number_in_a_tensor():
    check(lambda x: x.topk(max(1, int((x > 0).sum().item() * 0.7))).values, SIGNS)


def test_a_subscript_that_fails_on_one_path_is_a_check():
    def first(x):
        kept = x[x > 0]
        return (kept * 2 if len(kept) else kept)[0]

    with load(check(first, SIGNS[:2]), "cpu") as run, pytest.raises(xpuc.XpucError, match="out of bounds"):
        run(*SIGNS[2])


class Pruning(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        keep = x[0, :, 0] > 0
        keep[0] = True
        return self.layer(x[:, keep])[:, 0]


@pytest.mark.slow
def test_the_first_of_pruned_tokens():
    check(Pruning().eval(), [(torch.randn(1, 6, 8),), (-torch.rand(1, 6, 8),)])


def _svd_properties(a):
    """The vectors themselves are not unique."""
    u, values, vh = torch.linalg.svd(a, full_matrices=False)
    full_u, _, full_vh = torch.linalg.svd(a)
    return values, (u * values) @ vh, u.T @ u, vh @ vh.T, full_u @ full_u.T, full_vh @ full_vh.T


@pytest.mark.slow
@pytest.mark.parametrize("rows", [6, 2])
def test_svd_is_wide_in_one_call_and_tall_in_another(rows):
    matrices = [*(torch.randn(n, 4) for n in (rows, 1, 3, 4, 9)), torch.ones(3, 4), torch.zeros(2, 4)]
    check(_svd_properties, [(a,) for a in matrices], dynamic_shapes=(ROWS,))


@pytest.mark.slow
def test_fewer_rows_are_selected_than_there_are_columns():
    def fit(a, y):
        a, y = a[y > 0], y[y > 0]
        return torch.linalg.lstsq(a, y[:, None], driver="gelsd").solution, torch.linalg.svdvals(a)

    check(fit, [(torch.randn(4, 3), *y) for y in SIGNS], TARGETS)


@pytest.mark.slow
def test_pinv_of_a_selection():
    def inverse(a, y):
        return torch.linalg.pinv(a[y > 0]), torch.linalg.matrix_rank(a[y > 0])

    check(inverse, [(torch.randn(4, 3), *y) for y in SIGNS])
