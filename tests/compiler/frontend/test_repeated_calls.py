"""Calls that come again are copied and not traced, which must make no difference."""

from unittest import mock

import pytest
import torch
from torch.export import Dim

from tests.compiler.frontend.compiled import Function, assert_imports, import_model, load_imported
from xpuc.compiler.frontend.tracing import replay


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = torch.nn.LayerNorm(4), torch.nn.Linear(4, 4)
        self.register_buffer("cache", torch.zeros(2, 4))

    def forward(self, x):
        y = self.linear(self.norm(x)).relu_()
        self.cache.add_(y.sum(0))
        return x + y.unflatten(1, (2, 2)).mT.flatten(1) * self.cache[0]


def test_more_of_equal_layers_trace_no_more_calls():
    def traced(count):
        layers = torch.nn.Sequential(*(Layer() for _ in range(count)))
        with mock.patch.object(replay, "_apply", wraps=replay._apply) as apply:
            assert_imports(
                layers, torch.randn(3, 4), dynamic_shapes=({0: Dim("n")},), also=[(torch.randn(5, 4),)]
            )
        return apply.call_count

    assert traced(6) == traced(3)


def test_calls_that_only_look_equal_stay_apart():
    def calls(x, y, n):
        by_operand = x * x, x * y, y * x, x - y, y - x, x.double() * x.double(), x.t() * y.t()
        by_number = n + 1, n + 1.0, n + True, 1 / (x * 0.0), 1 / (x * -0.0), x.roll(1, 0), x.roll(1, 1)
        by_keyword = x.sum(0), x.sum(0, keepdim=True), x.add(y, alpha=2), x.add(y, alpha=3)
        return by_operand, by_number, by_keyword

    assert_imports(calls, torch.randn(3, 3), torch.randn(3, 3), torch.arange(3))


def write_in_a_body(x):
    view = x[0]
    with torch.no_grad():
        view.add_(1)
    return x * 1


def write_beneath(x):
    view = torch.einsum("ij->ji", x)
    x.add_(1)
    return view * 1


@pytest.mark.parametrize(
    "write",
    [
        lambda x: (x.t()[0].add_(1), x)[1] * 1,
        lambda x: (torch.einsum("ij->ji", x).mul_(2), x)[1] * 1,
        lambda x: ((x * 2).add_(1), x.view(9).view(3, 3).add_(1), x)[2] * 1,
        write_in_a_body,
        write_beneath,
    ],
)
def test_a_write_reaches_both_sides_of_a_repeated_view(write):
    assert_imports(lambda x: [write(x + n) for n in range(3)], torch.randn(3, 3))


def test_repeated_draws_differ():
    imported = import_model(Function(lambda x: [torch.rand_like(x) for _ in range(3)]), (torch.zeros(8),))
    with load_imported(imported) as compiled:
        assert len({tuple(each.tolist()) for each in compiled(torch.zeros(8))}) == 3
