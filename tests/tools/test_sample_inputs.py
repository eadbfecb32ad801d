import numpy as np
import pytest
import torch

import xpuc
from xpuc.format.manifest import Check, Signature, Symbol, TensorSpec, Tree
from xpuc.tools.sample_inputs import call_with, sample_inputs, sample_shapes


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.kinds = torch.nn.Embedding(1200, 4), torch.nn.Embedding(1, 4)
        self.calls = torch.nn.Buffer(torch.zeros(()))

    def forward(self, words, extra, attention_mask):
        self.calls += 1
        return (self.words(words) + self.kinds(extra["kinds"])).sum(-1) * attention_mask * extra["gain"]


def test_indices_are_as_varied_as_each_table_allows():
    words = torch.zeros(2, 50, dtype=torch.int64)
    extra = {"kinds": words.clone(), "gain": torch.ones((), dtype=torch.bfloat16)}
    artifact = xpuc.compile(Tagger(), (words, extra, words.clone()), targets=["cpu"])
    with xpuc.load_compiled(artifact, "cpu") as model:
        arrays, again, other = (sample_inputs(model, artifact, seed=seed) for seed in (0, 0, 1))
        assert model.state_dict()["calls"] == 0
        assert call_with(model, model.signature, arrays).shape == (2, 50)
        with pytest.raises(xpuc.XpucError, match="out of range"):
            sample_inputs(model, artifact, given={"words": np.full((2, 50), 1200)})
    words, kinds, _, mask = arrays
    assert words.max() > 500 and not kinds.any() and mask.all()
    assert all(map(np.array_equal, arrays, again)) and not np.array_equal(words, other[0])


def signature(*checks):
    inputs = (
        TensorSpec("x", "float32", ("batch", "length")),
        TensorSpec("y", "float32", (("*", 2, "batch"),)),
    )
    symbols = (Symbol("batch", 0, 8), Symbol("length", 2, 240))
    return Signature(inputs, (), Tree("dict"), Tree("tuple"), symbols=symbols, checks=checks)


def test_dynamic_dimensions():
    assert sample_shapes(signature(), {}, {}) == [(1, 64), (2,)]
    assert sample_shapes(signature(), {"batch": 3}, {}) == [(3, 64), (6,)]
    assert sample_shapes(signature(), {}, {"x": np.zeros((4, 5))}) == [(4, 5), (8,)]
    assert sample_shapes(signature(Check(("%", "length", 7), "==", 0, "")), {}, {}) == [(1, 224), (2,)]


@pytest.mark.parametrize(
    ("sizes", "given", "message"),
    [
        ({"width": 1}, {}, "no dynamic dimension 'width'"),
        ({"batch": 9}, {}, "compiled for 0 <= batch <= 8"),
        ({"batch": 2}, {"x": np.zeros((4, 5))}, "sets batch = 4, but it is 2"),
    ],
)
def test_sizes_that_cannot_be(sizes, given, message):
    with pytest.raises(xpuc.XpucError, match=message):
        sample_shapes(signature(), sizes, given)
