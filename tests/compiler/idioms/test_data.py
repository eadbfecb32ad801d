"""Reads, writes and assignments through `tensor.data`."""

import pytest
import torch
from torch import nn

import xpuc
from tests.compiler.idioms.modules import assert_matches, assert_trains_alike, mlp, module


def test_reads_and_writes():
    def forward(self, x, hidden):
        self.layer.weight.data *= self.pattern
        self.total.data.add_(x.data.sum())
        scores = self.layer(x) @ self.table.data
        scores.data.masked_fill_(hidden, -1e9)
        return scores.softmax(-1) * self.total + x.data.new_ones(1)

    members = {"pattern": torch.rand(4, 4).tril(), "total": torch.zeros(()), "layer": nn.Linear(4, 4)}
    model = module(forward, table=nn.Parameter(torch.randn(4, 3)), **members)
    assert_matches(model, torch.randn(3, 4), torch.ones(3, 3).triu(1).bool())


def test_an_assignment_leaves_earlier_views_as_they_were():
    def forward(self, x):
        kept, before = self.layer.weight.data, self.mean.data
        self.layer.weight.data = kept.sign()
        y = self.layer(x)
        self.layer.weight.data = kept
        self.mean.data = 0.5 * self.mean + y.mean(0)
        flat = y.view(-1)
        y.data = y.data.round().t()
        return y, flat, before, self.mean

    model = module(forward, layer=nn.Linear(4, 2), mean=torch.ones(2))
    x, y = torch.randn(3, 4), torch.randn(7, 4)
    artifact = assert_matches(model, x, further_inputs=[(y,)], dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert [weight.name for weight in artifact.manifest.weights if weight.mutable] == ["mean"]


@pytest.mark.slow
def test_training():
    def forward(self, x):
        for teacher, student in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            teacher.data = 0.7 * teacher.data + 0.3 * student.data
        first, _, last = self.student
        first.weight.data = first.weight.data.renorm(2, 0, 0.5)
        hidden = first(x).tanh()
        # Autograd has saved it, and must not take this for a mistake.
        hidden.data.clamp_(-0.5, 0.5)
        hidden = hidden * 4
        hidden.data = hidden.data.round()
        kept = last.weight.data
        last.weight.data = kept.sign()
        y = last(hidden)
        last.weight.data = kept
        return y - self.teacher(x)

    assert_trains_alike(module(forward, student=mlp(), teacher=mlp().requires_grad_(False)))


def test_a_condition_is_asked_again_after_an_assignment():
    def forward(self, x):
        y = x * 2
        first = y + 1 if y.sum() > 0 else y - 1
        y.data = y.data.abs()
        return first * 3 if y.sum() > 0 else first

    assert_matches(module(forward), torch.ones(3), further_inputs=[(-torch.ones(3),)])


def test_an_assignment_that_grows_a_buffer_is_refused():
    def forward(self, x):
        self.seen.data = torch.cat([self.seen, x])
        return self.seen.sum()

    with pytest.raises(xpuc.XpucError, match=r"changes seen in a call by assigning to its \.data"):
        xpuc.compile(module(forward, seen=torch.zeros(1)), (torch.ones(2),))
