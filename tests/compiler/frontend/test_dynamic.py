"""Symbolic extents: their names and bounds, what is checked on the host, and results at other sizes."""

import math
import numbers
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import xpuc
from tests.compiler.frontend.compiled import Function, assert_imports, import_model
from tests.helpers.filecheck import filecheck
from xpuc.compiler.loading.load import load_model
from xpuc.format.manifest import Symbol
from xpuc.format.sizes import evaluate

RELATIONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
r = torch.randn


class Model(Function):
    def forward(self, x):
        return self.function(x)


def admits(signature, **symbols):
    return all(
        RELATIONS[check.relation](evaluate(check.left, symbols), evaluate(check.right, symbols))
        for check in signature.checks
    )


@pytest.mark.slow
def test_a_transformer_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()
    shapes = ({0: Dim("batch", max=32), 1: Dim("tokens")},)
    imported = assert_imports(layer, r(2, 5, 8), dynamic_shapes=shapes, also=[(r(1, 1, 8),), (r(3, 9, 8),)])
    assert imported.signatures["main"].outputs[0].shape == ("batch", "tokens", 8)
    assert imported.signatures["main"].checks == ()
    filecheck(
        str(imported.module),
        """
        // CHECK: xpuc.symbols = {batch = [1, 32], tokens = [1]}
        // CHECK: {xpuc.input = "src", xpuc.shape = ["batch", "tokens", 8]}
        // CHECK-NOT: {{cf.assert|arith.select .* : index}}
        """,
    )


@pytest.mark.parametrize(
    ("dim", "symbol"),
    [
        (Dim("n", min=2, max=9), Symbol("n", 2, 9)),
        (Dim("n", min=3), Symbol("n", 3, None)),
        (Dim.AUTO, Symbol("x_dim0", 1, None)),
        (Dim.DYNAMIC(min=2, max=9), Symbol("x_dim0", 2, 9)),
        (Dim.DYNAMIC(min=4), Symbol("x_dim0", 4, None)),
    ],
)
def test_bounds(dim, symbol):
    assert import_model(Model(torch.relu), (r(4),), dynamic_shapes=({0: dim},)).signatures[
        "main"
    ].symbols == (symbol,)


def test_a_derived_dimension():
    model = Model(lambda x: x[1:].view(-1, 2).sum(1))
    imported = assert_imports(
        model, r(7), dynamic_shapes=({0: 2 * Dim("half") + 1},), also=[(r(3),), (r(11),)]
    )
    assert imported.signatures["main"].symbols == (Symbol("half", 1, None),)
    assert imported.signatures["main"].outputs[0].shape == ("half",)


FUNCTIONS = {
    "slices": lambda x: (x[:, -1], x[:, 1:], x[:, ::2], x[:, :3], x[:, -3:], torch.cat([x, x], 1)),
    "reshapes": lambda x: (x.flatten(), x.reshape(x.shape[1], 3, -1), x.mT.flatten(1)),
    "sizes as numbers": lambda x: (x / x.shape[1] + x.shape[0], x * x.shape[1] ** -0.5, x.mean(1), x.var(1)),
    "positions": lambda x: x[:, torch.arange(x.shape[1]).flip(0)] + torch.arange(x.shape[1])[:, None],
    "causal attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "convolution": lambda x: F.max_pool2d(F.conv1d(x.mT, torch.ones(2, 3, 3), stride=2, padding=1), 2),
    "interpolation": lambda x: F.interpolate(x.mT, scale_factor=1.5, mode="linear"),
    "average pooling": lambda x: (
        F.avg_pool1d(x.mT, 3, 2, 1, count_include_pad=False),
        F.avg_pool3d(x[..., None], (2, 2, 1)),
    ),
    "pooling that rounds up": lambda x: (
        F.avg_pool1d(x.mT, 3, 2, ceil_mode=True),
        F.max_pool2d(x, (3, 1), 2, ceil_mode=True),
    ),
    "pooling over a whole axis": lambda x: F.avg_pool1d(x.mT, 99, ceil_mode=True),
    "adaptive pooling": lambda x: F.adaptive_avg_pool1d(x.mT, 3),
}


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_sizes(name):
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    others = [(r(1, 13, 3),), (r(5, 20, 3),)]
    assert_imports(Model(FUNCTIONS[name]), r(2, 10, 3), dynamic_shapes=shapes, also=others)


def rounded_sizes(x):
    n = x.shape[0]
    sizes = [
        torch.sym_int(n * (32 / n)),
        torch.sym_int(n * 0.7),
        math.ceil(n * 0.1 * 3),
        math.floor(n / 3 + n / 7 - 0.1),
        round(n / 4) + 1,
        torch.sym_int(n**0.5),
    ]
    return [torch.arange(size) + x[0] for size in sizes], x[: sizes[1]].sum(), x + torch.sym_int((n - 50) / 4)


def test_floats_round_as_in_python(tmp_path):
    model, path = Model(rounded_sizes), tmp_path / "model.xpu"
    xpuc.compile(model, (r(40),), dynamic_shapes=({0: Dim.AUTO},), targets=["cpu"]).save(path)
    with xpuc.load_compiled(path, device="cpu") as run:
        for x in map(r, range(10, 110)):
            torch.testing.assert_close(run(x), model(x))


@pytest.mark.parametrize(
    ("function", "refused"),
    [
        (lambda x: x + 1 if x.shape[0] * 0.1 * 3 > 3 else x, [*range(2, 11)]),
        (lambda x: x + x.shape[0] // 1.1, [11, 22]),
    ],
)
def test_floats_are_checked_as_python_computes_them(function, refused):
    signature = import_model(Model(function), (r(40),), dynamic_shapes=({0: Dim.AUTO},)).signatures["main"]
    assert [n for n in range(2, 30) if not admits(signature, x_dim0=n)] == refused


def test_a_size_is_an_int():
    def function(x):
        n = x.shape[0]
        answers = [
            isinstance(n, int),
            isinstance(n, numbers.Integral),
            isinstance(n / 2, float),
            isinstance(n > 7, bool),
            type(n) is int,
            type(n / 2) in (float, complex),
            not isinstance(n, float) and isinstance(int, type) and type(int) is type,
        ]
        return x[:, None] * torch.tensor(answers)

    assert_imports(Model(function), r(6), dynamic_shapes=({0: Dim("n")},), also=[(r(9),)])
    assert "type" not in globals()


def test_reshapes_that_some_sizes_do_not_allow():
    def function(x, image):
        x.reshape(-1, 2).add_(1)
        return x[:, :1].reshape(-1, 2) * 2, F.pixel_shuffle(image, 2)

    shapes = ({0: Dim.AUTO}, {1: Dim.AUTO, 2: Dim.AUTO})
    others = [(r(8, 4), r(1, 12, 3, 6))]
    assert_imports(function, r(6, 4), r(1, 8, 4, 6), dynamic_shapes=shapes, also=others)


def test_a_size_as_a_result():
    model = Model(lambda x: (x + 1, x.shape[0] * 2))
    result = (
        import_model(model, (r(4),), dynamic_shapes=({0: Dim("n")},)).signatures["main"].result.children[1]
    )
    assert (result.kind, evaluate(result.size, {"n": 5})) == ("size", 10)


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("saved", [False, True])
def test_a_branch_on_sizes_becomes_a_check(saved, deferred, tmp_path):
    model = Model(lambda x: x + 1 if x.shape[0] % 3 == 0 and x.shape[0] != x.shape[1] else x)
    program = torch.export.export(
        model,
        (r(6, 4),),
        dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),
        prefer_deferred_runtime_asserts_over_guards=deferred,
    )
    if saved:
        torch.export.save(program, tmp_path / "model.pt2")
    signature = import_model(load_model(tmp_path / "model.pt2").model if saved else program).signatures[
        "main"
    ]
    assert admits(signature, x_dim0=9, x_dim1=1)
    assert not admits(signature, x_dim0=7, x_dim1=4)
    assert not admits(signature, x_dim0=6, x_dim1=6)


def test_a_range_is_refused_if_the_model_fixes_a_size_that_follows_from_it():
    model = nn.Sequential(nn.AvgPool1d(2), nn.MaxPool1d(2))
    with pytest.raises(xpuc.XpucError, match=r"takes only sizes where .*frames // 2"):
        xpuc.compile(model, inputs=["2,5,frames:16..64"], targets=["cpu"])
