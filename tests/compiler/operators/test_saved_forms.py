"""Operators that only saved graphs hold."""

import pytest
import torch
from torch import nn
from torch._decomp import decomposition_table
from torch.nn import functional

import xpuc
from tests.helpers.eager import assert_matches_eager, assert_same, load
from xpuc.compiler.frontend.decompositions import saved_forms

aten, prims = torch.ops.aten, torch.ops.prims


def test_prims_and_index_put_impl():
    def saved(x, n):
        wide = prims.broadcast_in_dim(x, [3, 2, 4], [0, 2])
        y = aten._index_put_impl_(x.clone(), [n[:2].abs()], x[1:], True, True)
        return (
            aten._index_put_impl(y, [x > 0], x[0, 0]),
            [reduce(wide, [0, 2]) for reduce in (prims.sum, prims.prod, prims.amax, prims.amin)],
            prims.var(wide, [2], 0),
            prims.collapse_view(prims.transpose(prims.split_dim(x.clone(), 1, 2), [1, 2, 0]), 0, 1),
            prims.squeeze(prims.reshape(prims.rev(x, [1]), [1, 12]), [0]),
            prims.where(prims.gt(x, 0.0), prims.div(x, 3.0), prims.cbrt(x)),
            prims.div(n, n.flip(0)),
        )

    assert_matches_eager(saved, torch.randn(3, 4), torch.tensor([1, -1, 7, -9, 2]), targets=["cpu"])


@pytest.mark.slow
def test_each_elementwise_prim():
    """They are matched by name, which does not prove that they mean the same."""
    x, n = torch.rand(2, 6) * 0.8 + 0.1, torch.randint(1, 5, (2, 6))
    lacking = {"gcd", "cat", "where", "fill", "real", "imag", "conj", "conj_physical"}
    operators = {name: getattr(prims, name).default for name in saved_forms.RENAMED.keys() - lacking}

    def call_all(x, n):
        results = {}
        for name, operator in sorted(operators.items()):
            kinds = [str(each.type) for each in operator._schema.arguments if not each.kwarg_only]
            if set(kinds) == {"Tensor"}:
                given = n if name.startswith(("bitwise", "shift")) else x + (name in ("acosh", "zeta"))
                results[name] = operator(*given[: len(kinds)])
        return results

    assert_matches_eager(call_all, x, n, targets=["cpu"], tolerance=1e-4)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags, self.linear = nn.EmbeddingBag(5, 4, mode="sum", padding_idx=1), nn.Linear(4, 4)

    def forward(self, x, indices):
        bags = self.bags(indices, per_sample_weights=x)
        return functional.layer_norm(functional.gelu(self.linear(x + bags)), [4]).softmax(0).var(1)


def test_a_program_that_was_decomposed_to_prims():
    model, inputs = Mixed(), (torch.randn(3, 4), torch.randint(5, (3, 4)))
    table = {key: rule for key, rule in decomposition_table.items() if isinstance(key, torch._ops.OpOverload)}
    program = torch.export.export(model, inputs).run_decompositions(table)
    assert "prims." in str(program.graph)
    with load(xpuc.compile(program, targets=["cpu"]), "cpu") as run:
        assert_same(run(*inputs), model(*inputs).detach())
