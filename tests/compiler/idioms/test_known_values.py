"""What Python reads of a model's constants, and sizes that follow from them."""

import math

import pytest
import torch
from torch.nn import functional as F

import xpuc
from tests.compiler.frontend.compiled import import_model
from tests.compiler.idioms.modules import assert_matches, assert_trains_alike, mlp, module
from tests.helpers.eager import assert_same

ROWS = {0: torch.export.Dim("rows")}


def test_numbers_from_buffers():
    def forward(self, x):
        if self.is_ready and not torch.equal(self.parts, self.parts.flip(0)):
            x = x * math.exp(self.scale.item())
        for _ in range(self.parts[0]):
            x = x.sin()
        first, second = x.split(self.parts.tolist(), 1)
        padded = F.pad(first, (0, int(self.parts.data.sum())))
        return padded, second[:, : self.parts[0]], x.new_full((2,), self.strides[1]) / float(self.scale)

    model = module(forward, is_ready=torch.tensor(True), scale=torch.tensor(0.3), parts=torch.tensor([2, 3]))
    model.strides = torch.tensor([8.0, 16.0])
    assert_matches(model, torch.randn(3, 5), dynamic_shapes=(ROWS,), further_inputs=[(torch.randn(6, 5),)])


def test_sizes_from_constants():
    def forward(self, x):
        pairs = torch.ones(4, 4, dtype=torch.bool).triu(1)
        pairs[0, 1] = False
        y = x.clone()
        y[..., self.kept] = x[..., ~self.kept].flip(-1)
        rows, columns = torch.where(pairs)
        repeated = x.repeat_interleave(self.counts, 2)
        return x[:, pairs], y, x[:, columns, rows], repeated, x[0].masked_select(pairs), self.counts.unique()

    model = module(forward, kept=torch.tensor([True, False, False, True]), counts=torch.tensor([2, 0, 1, 2]))
    assert_matches(model, torch.randn(2, 4, 4))


def test_other_weights_are_refused_only_if_they_change_what_was_read(tmp_path):
    weights = {"kept": torch.tensor([True, False, True]), "gain": torch.ones(2)}
    model, x = module(lambda self, x: x[:, ~self.kept] * self.gain, **weights), torch.randn(2, 3)
    xpuc.compile(model, (x,), targets=["cpu"]).save(path := tmp_path / "model.xpu")
    with xpuc.load_compiled(path, "cpu", weights=weights | {"gain": torch.full((2,), 3.0)}) as run:
        assert_same(run(x), model(x) * 3)
    with pytest.raises(xpuc.XpucError, match="compiled for another value of kept"):
        xpuc.load_compiled(path, "cpu", weights=weights | {"kept": torch.tensor([True, True, False])})


@pytest.mark.parametrize(
    "change",
    [
        lambda self, x, table: table[:2].copy_(x[:2]),
        lambda self, x, table: table.data[: x.shape[0]].add_(x),
        lambda self, x, table: setattr(table, "data", x),
        lambda self, x, table: table.add_(self.count.add_(1)),
        lambda self, x, table: table[1:].uniform_(),
    ],
    ids=["view", "data", "assignment", "state", "draw"],
)
def test_what_is_written_from_elsewhere_is_not_known(change):
    def forward(self, x):
        table = torch.zeros(3)
        change(self, x, table)
        assert torch.compiler.is_exporting() == hasattr(table.sum().item(), "node")
        return x + table

    import_model(module(forward, count=torch.zeros(())), (torch.ones(3),))


@pytest.mark.slow
def test_training():
    def forward(self, x):
        y = x[:, self.kept].repeat(1, int(self.copies))
        return self.net(y if self.is_on else x)

    members = {"kept": torch.arange(6) % 2 == 0, "copies": torch.tensor(2), "is_on": torch.tensor(True)}
    artifact = assert_trains_alike(module(forward, net=mlp(), **members))
    assert {weight.name for weight in artifact.manifest.weights if weight.digest} == set(members)


@pytest.mark.parametrize("example", [3, 5])
def test_a_table_that_is_cached_for_a_shape_serves_all_shapes(example):
    def forward(self, x):
        if self.shape != x.shape:
            self.shape, self.table = x.shape, x.new_full(x.shape, self.stride).cumsum(0)
        return (x + self.table).view(-1, *self.tail)

    model = module(forward, shape=None, stride=torch.tensor(8.0), tail=torch.Size([2, 1]))
    model(torch.randn(5, 2))
    others = [(torch.randn(rows, 2),) for rows in (5, 7)]
    assert_matches(model, torch.randn(example, 2), dynamic_shapes=(ROWS,), further_inputs=others)


def test_state_that_another_shape_resets_is_refused():
    def forward(self, x):
        if self.shape != x.shape:
            self.shape = x.shape
            self.total.zero_()
        return x + self.total.add_(x.sum())

    model, x = module(forward, shape=None, total=torch.zeros(())), torch.ones(3, 2)
    model(x)
    with pytest.raises(xpuc.XpucError, match="a later one depends on that"):
        import_model(model, (x,), None, (ROWS,))


def test_a_known_scalar_as_an_operand_of_a_branch_or_a_loop():
    def forward(self, x):
        _, x = torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x * 2), (torch.tensor(0), x))
        return torch.cond(x.sum() > 0, lambda x: x * self.gain, lambda x: x - self.gain, (x,))

    x = torch.rand(3)
    assert_matches(module(forward, gain=torch.tensor(3.0)), x, further_inputs=[(-x,)])
