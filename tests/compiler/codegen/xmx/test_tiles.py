"""Each way in which a GEMM's operands reach XMX and its results leave, with the tile that calls for it."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from tests.helpers.emulator import native_kernel
from tests.helpers.tiles import force_xmx_tile, launched
from tests.helpers.xmx import SideBySide, assert_on_xmx, integers, linear_layers, listings, with_integers

SHAPES = [(37, 203, 53), (70, 96, 136), (5, 3, 2)]
"""On bmg only the second has a left operand that 2D loads may read."""


@pytest.mark.sweep(every=5)
@pytest.mark.parametrize("target", ["dg2", "bmg"])
@pytest.mark.parametrize(
    ("patch", "patches", "registers"),
    [
        ((4, 4), (1, 2, 2), 256),
        ((1, 1), (1, 1, 1), 128),
        ((2, 1), (4, 1, 2), 128),
        ((1, 2), (2, 4, 1), 128),
        ((4, 2), (1, 4, 8), None),
        ((1, 1), (8, 2, 2), 128),
    ],
    ids=str,
)
def test_packed_weights(target, patch, patches, registers, monkeypatch):
    force_xmx_tile(monkeypatch, patch, patches)
    artifact = assert_on_xmx(*linear_layers(SHAPES), target)
    has_pairs = target == "dg2" and patches[2] > 1
    for text in listings(artifact):
        assert ("dpasw.8x8" if has_pairs else "dpas.8x8") in text and ("dpasw" in text) == has_pairs
        assert ("load_block2d" in text) == (target == "bmg")
    for kernel in launched(artifact.manifest.variants[0], "GEMM"):
        assert ("split-K" in kernel.schedule) == (patches[0] > 1)
        assert registers in (None, native_kernel(artifact, kernel).setting("grf_count"))


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize("target", ["bmg", "dg2"])
@pytest.mark.parametrize(
    ("patch", "patches"), [((2, 2), (1, 2, 2)), ((4, 4), (1, 4, 4)), ((1, 1), (2, 2, 1))], ids=str
)
def test_two_inputs_that_lie_either_way(target, patch, patches, monkeypatch):
    def products(a, b, c, d):
        return a @ b, a @ c.mT, d.mT @ b, d.mT @ c.mT

    force_xmx_tile(monkeypatch, patch, patches)
    inputs = integers(2, 44, 72), integers(2, 72, 40), integers(2, 36, 72), integers(2, 72, 48)
    texts = listings(assert_on_xmx(products, inputs, target))
    if target == "bmg":
        transformed, transposed = ([form in text for text in texts] for form in (".d16v", ".d32t"))
        assert sum(transformed) == sum(transposed) == 2


SLICES = {
    "a legal slice": (lambda x: x[:, 1:41, 32:72], True),
    "a start within a line": (lambda x: x[:, :40, 8:48], False),
    "an odd start": (lambda x: x[:, :40, 1:41], False),
    "an odd width": (lambda x: x[:, :39, :39], False),
    "a narrow one": (lambda x: x[:, :24, :24], False),
    "a pitch of 8 bytes more": (lambda x: x.flatten(1)[:, : 40 * 44].unflatten(1, (40, 44))[..., :40], False),
    "batches that start within a line": (
        lambda x: x.flatten()[: 2 * 1608].view(2, -1)[:, :1600].view(2, 40, 40),
        False,
    ),
    "every other column": (lambda x: x[:, :40, :80:2], False),
    "one row, repeated": (lambda x: x[:, :1, :40].expand(2, 40, 40), False),
}


@pytest.mark.sweep(every=5)
@pytest.mark.parametrize("name", SLICES)
def test_2d_loads_read_only_the_slices_that_keep_their_rules(name):
    """Whatever lies around the slice is NaN."""
    cut, is_legal = SLICES[name]
    a, b = (torch.full((2, 42, 96), torch.nan).half() for _ in range(2))
    for each in a, b:
        places = cut(torch.arange(each.numel()).view_as(each))
        each.view(-1)[places] = integers(*places.shape)
    artifact = assert_on_xmx(lambda a, b: (cut(a) @ cut(b), cut(a) @ cut(b).mT), [a, b], "bmg")
    assert ["load_block2d" in text for text in listings(artifact)] == [is_legal] * 2


@pytest.mark.slow
@pytest.mark.parametrize("target", ["dg2", "bmg"])
@pytest.mark.parametrize("unit", [1, 32])
def test_dynamic_sizes_on_every_side(target, unit):
    def operands(m, n, k):
        return integers(m, k * unit), integers(k * unit, n * unit), integers(n * unit, k * unit)

    m, n, k = Dim("m", max=100), *(Dim(name, min=1, max=160 // unit) for name in "nk")
    n, k = (n, k) if unit == 1 else (unit * n, unit * k)
    sizes = [(1, 1, 1), (67, 3, 5), (9, 5, 1)] + [(33, 70, 131)] * (unit == 1)
    assert_on_xmx(
        lambda a, b, c: (a @ b, a @ c.T),
        operands(20, 2, 3),
        target,
        dynamic_shapes=({0: m, 1: k}, {0: k, 1: n}, {0: n, 1: k}),
        further_inputs=[operands(*each) for each in sizes],
    )


class Epilogues(nn.Module):
    def __init__(self):
        super().__init__()
        self.light, self.heavy = nn.Linear(40, 70), nn.Linear(40, 70)

    def forward(self, x, other):
        return (self.light(x) + other).relu(), functional.gelu(self.heavy(x) / 8).tanh() * other


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("target", ["dg2", "bmg"])
@pytest.mark.parametrize(("patch", "patches"), [((4, 4), (1, 2, 4)), ((1, 2), (1, 2, 1))], ids=str)
def test_a_light_and_a_heavy_epilogue_start_from_the_registers(target, patch, patches, monkeypatch):
    force_xmx_tile(monkeypatch, patch, patches)
    inputs = integers(45, 40), integers(45, 70)
    artifact = assert_on_xmx(with_integers(Epilogues()), inputs, target, tolerance=2e-3)
    assert len(launched(artifact.manifest.variants[0])) == 2


class Permute(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.order = order

    def forward(self, x):
        return x.permute(self.order)


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("target", ["dg2", "bmg"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["NCHW", "NHWC"])
def test_convolutions(target, order):
    """The second of two reads channels last, whatever the input's layout."""
    layers = [
        nn.Sequential(nn.Conv2d(3, 32, 1, bias=False), nn.Conv2d(32, 36, 3, padding=1, bias=False)),
        nn.Conv2d(40, 21, (3, 2), stride=(2, 1), padding=(2, 0), dilation=(1, 2), bias=False),
        nn.Conv2d(64, 24, 1, bias=False),
    ]
    shapes = (2, 3, 13, 9), (3, 40, 6, 7), (2, 64, 5, 8)
    inputs = [integers(*(shape[axis] for axis in order)) for shape in shapes]
    model = SideBySide(
        nn.Sequential(Permute([order.index(axis) for axis in range(4)]), each) for each in layers
    )
    assert_on_xmx(with_integers(model), inputs, target)
