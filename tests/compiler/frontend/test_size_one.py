"""A dynamic size of 1 is served where the model treats it as any other, and refused by name elsewhere."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.export import Dim

import xpuc
from tests.compiler.frontend.compiled import Function, import_model
from xpuc.compiler.loading.load import load_model
from xpuc.format.symbols import bind_symbols

X = torch.zeros(4, 3)


class Model(Function):
    def forward(self, x):
        return self.function(x)


def refused(signature):
    """Of some small shapes."""
    found = []
    for shape in [(1, 1), (1, 3), (2, 3), (3, 1), (3, 3)]:
        try:
            bind_symbols(signature, [shape])
        except xpuc.XpucError:
            found.append(shape)
    return found


def quietly_squeezed(x):
    with torch.no_grad():
        return x.squeeze(0).sum(0)


def rank_is_read(x):
    y = x.squeeze(0).relu()
    return y.sum() * y.ndim


def expanded_if_needed(x):
    positions = torch.arange(x.shape[1])[None]
    return x + (positions.expand(x.shape[0], -1) if x.shape[0] != 1 else positions)


def attended(x):
    heads = x[..., None].expand(-1, -1, 4)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=bool(x.shape[1] > 1))


ROWS, COLUMNS = [(1, 1), (1, 3)], [(1, 1), (3, 1)]


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: x.softmax(0) + x.sum(0) + x[1:].sum(0), []),
        # Branches that make no difference.
        (lambda x: x.flip(0) if x.shape[0] > 1 and x.ndim == 3 else -x, []),
        (expanded_if_needed, []),
        (attended, []),
        # Those that do, however they are written.
        (lambda x: x * 2 if x.shape[0] == 1 else x, ROWS),
        (lambda x: x.softmax(1) if x.shape[1] - 1 else x, COLUMNS),
        (lambda x: x * torch.tensor([2.0 if x.shape == (1, 1) else 3.0]), [(1, 1)]),
        (lambda x: x / min(2, x.shape[0], 7), ROWS),
        (lambda x: sum(x * k for k in range(min(x.shape[0], 2))), ROWS),
        (lambda x: -x if x.numel() == 1 else x, [(1, 1)]),
        (lambda x: -x if x.shape[0] == 1 and x.shape[1] < 3 else x, [(1, 1)]),
        (lambda x: -x if x[1:].numel() == 0 else x, ROWS),
        (lambda x: -x if x.shape[0] % 2 == 1 else x, [*ROWS, (3, 1), (3, 3)]),
        # Squeezes.
        (lambda x: x.squeeze(0).reshape(x.shape), []),
        (lambda x: F.mse_loss(x.sum(1, keepdim=True).squeeze().sigmoid(), x[:, 0]), []),
        (lambda x: x.squeeze(), [*ROWS, (3, 1)]),
        (quietly_squeezed, ROWS),
        (rank_is_read, ROWS),
        (lambda x: x.sum(1).squeeze()[:, None], ROWS),
        (lambda x: x[::2].squeeze(0), [*ROWS, (2, 3)]),
        # Operators that count on a second element.
        (lambda x: x[:, :2] + 1, COLUMNS),
        (lambda x: x[1] + 1, ROWS),
        # Copies that become views.
        (lambda x: (x + 1).t().contiguous().relu_(), []),
        (lambda x: x.t().contiguous().add_(1).sum() + x, [*ROWS, (3, 1)]),
        (lambda x: x[:, None].expand(-1, 2, -1).flatten(0, 1)[0].add_(1), ROWS),
    ],
)
def test_what_is_refused(function, shapes):
    imported = import_model(Model(function), (X,), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    assert refused(imported.signatures["main"]) == shapes


def test_a_range_that_starts_at_one_must_hold_there():
    model = Model(lambda x: x.squeeze())
    with pytest.raises(xpuc.XpucError, match=r"(?s)where batch is 1.*start the range of batch at 2"):
        xpuc.compile(model, inputs=["batch:1..8,3"])
    with pytest.raises(xpuc.XpucError, match="where batch is 1"):
        xpuc.compile(model, (X,), dynamic_shapes=({0: Dim("batch", min=1)},))


def test_a_refused_call_names_the_branch():
    model = Model(lambda x: x * 2 if x.shape[0] == 1 and x.shape[1] > 8 else x)
    imported = import_model(model, (X,), dynamic_shapes=({0: Dim("a", max=9), 1: Dim("b", max=99)},))
    with pytest.raises(xpuc.XpucError, match=r"a = 1.*another branch at test_size_one.py:\d+"):
        bind_symbols(imported.signatures["main"], [(1, 9)])


@pytest.mark.slow
def test_a_causal_model_takes_one_token_of_one_text():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, use_cache=False)
    ids, shapes = torch.zeros(2, 3, dtype=torch.long), ({0: Dim("batch", min=1), 1: Dim("tokens", min=1)},)
    program = import_model(transformers.LlamaModel(config).eval(), (ids,), dynamic_shapes=shapes)
    assert refused(program.signatures["main"]) == []


def test_the_model_never_runs_on_real_tensors(capsys):
    def function(x):
        print(is_fake(x))
        return x.squeeze() if x.shape[0] == 1 else x

    import_model(Model(function), (X,), dynamic_shapes=({0: Dim("n")},))
    assert set(capsys.readouterr().out.split()) == {"True"}


def test_a_file_shows_a_branch_on_a_computed_size(tmp_path):
    model = Model(lambda x: x if x.shape[0] % 3 == 1 else x[::2] * 2)
    program = torch.export.export(model, (torch.zeros(6, 3),), dynamic_shapes=({0: Dim.AUTO},))
    torch.export.save(program, tmp_path / "m.pt2")
    signature = import_model(load_model(tmp_path / "m.pt2").model).signatures["main"]
    assert bind_symbols(signature, [(5, 3)])
    with pytest.raises(xpuc.XpucError, match="% 3 != 1"):
        bind_symbols(signature, [(4, 3)])


@pytest.mark.parametrize(
    ("function", "dim", "lower"),
    [(torch.squeeze, Dim("n"), 2), (torch.relu, Dim.AUTO, 1), (torch.relu, Dim("n", min=2, max=9), 2)],
)
def test_an_exported_file(function, dim, lower, tmp_path):
    torch.export.save(
        torch.export.export(Model(function), (X,), dynamic_shapes=({0: dim},)), tmp_path / "m.pt2"
    )
    assert import_model(load_model(tmp_path / "m.pt2").model).signatures["main"].symbols[0].lower == lower


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))
        self.register_buffer("last", torch.ones(3))

    def forward(self, x):
        self.total += x.sum(0)
        self.last = x[-1] * 2
        return nn.functional.dropout(x) + self.total


def test_the_check_leaves_the_model_and_the_random_numbers_alone():
    model, state = Stateful(), torch.get_rng_state()
    imported = import_model(model, (X,), dynamic_shapes=({0: Dim("n", min=1)},))
    assert imported.signatures["main"].symbols[0].lower == 1
    assert model.total.tolist() == model.last.tolist() == [1, 1, 1]
    assert torch.equal(torch.get_rng_state(), state)
