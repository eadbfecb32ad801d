"""Arguments, results, weights and state."""

import collections
import dataclasses
import logging

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

from tests.compiler.frontend.compiled import Function, assert_imports, import_model, load_imported
from tests.helpers.filecheck import filecheck
from xpuc.compiler.loading.load import load_model
from xpuc.format.manifest import TensorSpec, Tree, Weight

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    extra: torch.Tensor | None = None


torch.export.register_dataclass(Scores, serialized_type_name="tests.Scores")


def tensor(index):
    return Tree("tensor", index=index)


def test_nested_arguments_and_results():
    class Model(nn.Module):
        def forward(self, pair, scale, mask=None, bias=None):
            low = pair[0] * scale + bias["b"]
            return {"pair": Pair(low, pair[1][mask]), "rest": [None, 3, Scores(low)]}

    kwargs = {"bias": {"b": torch.randn(2)}, "mask": torch.tensor([1], dtype=torch.int32)}
    signature = assert_imports(Model(), [torch.randn(2), torch.randn(3)], 0.5, kwargs=kwargs).signatures[
        "main"
    ]
    assert [spec.name for spec in signature.inputs] == ["pair.0", "pair.1", "bias.b", "mask"]
    assert signature.arguments.keys == ("pair", "scale", "mask", "bias")
    assert signature.arguments.children[:3] == (
        Tree("list", children=(tensor(0), tensor(1))),
        Tree("constant", value=0.5),
        tensor(3),
    )
    assert [spec.name for spec in signature.outputs] == ["pair.0", "pair.1", "rest.2.logits"]
    scores = Tree("dict", children=(tensor(2),), keys=("logits",))
    assert signature.result.children == (
        Tree("tuple", children=(tensor(0), tensor(1))),
        Tree("list", children=(Tree("constant"), Tree("constant", value=3), scores)),
    )


def test_one_example_given_twice_is_two_inputs():
    x = torch.randn(3)
    assert_imports(lambda a, b: a - 2 * b, x, x, also=[(torch.randn(3), torch.randn(3))])


def test_inputs_that_are_unused_or_returned_as_they_are():
    assert_imports(lambda a, unused: (a, a), torch.randn(3), torch.randn(2))


def test_a_model_with_no_inputs():
    assert_imports(lambda: torch.arange(4) * 2)


def test_element_types_are_signless():
    imported = assert_imports(lambda x: x + 1, torch.tensor([255, 7], dtype=torch.uint8))
    assert imported.signatures["main"].outputs == (TensorSpec("output", "uint8", (2,)),)
    assert "ui8" not in str(imported.module)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 3)
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.spare = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
        self.register_buffer("shift", torch.randn(5), persistent=False)
        self.gain = torch.randn(5)

    def forward(self, ids):
        return self.head(self.embed(ids)) * self.gain + self.shift


@pytest.mark.parametrize("saved", [False, True])
def test_weights(saved, tmp_path):
    model, ids = Weighted(), torch.tensor([4, 0])
    if saved:
        torch.export.save(torch.export.export(model, (ids,)), tmp_path / "model.pt2")
    imported = (
        import_model(load_model(tmp_path / "model.pt2").model) if saved else import_model(model, (ids,))
    )
    assert set(imported.weights) == {
        Weight("embed.weight", "float32", (5, 3), "float32", aliases=("head.weight",)),
        Weight("spare", "bfloat16", (2,), "bfloat16"),
        Weight("shift", "float32", (5,), "float32", persistent=False),
        Weight("gain", "float32", (5,), "float32", persistent=False),
    }
    assert imported.values["spare"].dtype == ml_dtypes.bfloat16
    assert str(imported.module).count("xpuc.weight") == 3
    with load_imported(imported) as compiled:
        torch.testing.assert_close(compiled(ids), model(ids))


def test_values_are_views_of_the_models_memory():
    model = Weighted()
    values = import_model(model, (torch.tensor([1]),)).values
    assert np.shares_memory(values["embed.weight"], model.embed.weight.detach().numpy())
    assert values["spare"].ctypes.data == model.spare.data_ptr()


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(3, 2))
        self.register_buffer("cursor", torch.zeros(1, dtype=torch.int64))

    def forward(self, token):
        self.cache[self.cursor % 3] = token
        self.cursor = self.cursor + 1
        token[:, 1:].mul_(2)
        return self.cache.sum(0)


@pytest.mark.parametrize("functional", [False, True])
def test_mutated_buffers_and_inputs(functional):
    model = Cache()
    program = torch.export.export(model, (torch.randn(1, 2),))
    program = program.run_decompositions() if functional else program
    before = str(program)
    imported = import_model(program)
    assert str(program) == before
    assert not model.cache.any()

    assert imported.signatures["main"].mutations == ((0, 1),)
    assert all(weight.mutable for weight in imported.weights)
    filecheck(
        str(imported.module),
        """
        // CHECK: {xpuc.input = "token"}, %arg1: tensor<3x2xf32> {xpuc.state = "cache"}
        // CHECK-SAME: -> (tensor<2xf32>, tensor<1x2xf32>, tensor<3x2xf32> {xpuc.state = "cache"},
        // CHECK-SAME: tensor<1xi64> {xpuc.state = "cursor"})
        """,
    )
    with load_imported(imported) as compiled:
        for token in torch.randn(5, 1, 2):
            written = token.clone()
            torch.testing.assert_close([compiled(written), written], [model(token), token])


def test_batch_norm_in_training_updates_its_statistics():
    class Model(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x), [buffer.clone() for buffer in self.buffers()]

    assert_imports(Model(3), torch.randn(4, 3), also=[(torch.randn(4, 3),)])


def test_writes_through_views():
    def model(x, y):
        z = x.clone()
        z[0] = y[1]
        z.T[1:, ::2] += 1
        z.diagonal().zero_()
        z.split(2)[1].neg_()
        z.view(-1)[-1] = 7
        return z

    assert_imports(model, torch.randn(4, 4), torch.randn(2, 4))


def test_blocks_without_gradients_and_with_autocast():
    def model(x):
        with torch.no_grad():
            y = x.sin()
        with torch.autocast("cpu", torch.float16):
            return nn.functional.linear(y, x, x[0, :2])

    assert assert_imports(model, torch.randn(2, 3)).signatures["main"].outputs[0].dtype == "float16"


def test_progress_hears_each_step_once_and_may_log_it(caplog):
    import_model(Function(torch.relu), (torch.randn(2),), progress=logging.getLogger("user").warning)
    assert [each.message for each in caplog.records if each.name == "user"] == [
        "export",
        "decompose",
        "import",
    ]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_matter(mode):
    with mode():
        layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()
        assert_imports(layer, torch.randn(2, 5, 8))
        assert len(import_model(Cache(), (torch.randn(1, 2),)).signatures["main"].mutations) == 1
