"""The CPU's own schedules, on sizes that fill no vector, strip or block."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.helpers.eager import assert_matches_eager, compile_checked, load
from xpuc.format.spirv import PREFETCH, Declarations
from xpuc.runtime.drivers.opencl import driver as opencl
from xpuc.support.errors import XpucError


class Branches(nn.Module):
    """Each layer on an image of its own. A `(channels, layer)` is first given so many, channels-last."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(1, each[0], 1), each[1]) if isinstance(each, tuple) else each
            for each in layers
        )

    def forward(self, images):
        return [layer(image).relu() for layer, image in zip(self.layers, images, strict=True)]


def check(layers, shapes, schedule, **options):
    torch.manual_seed(0)
    images = [torch.randn(shape) for shape in shapes]
    artifact = assert_matches_eager(Branches(*layers), images, targets=["cpu"], **options)
    (variant,) = artifact.manifest.variants
    used = [variant.kernels[launch.kernel].schedule for launch in variant.programs["main"].launches]
    assert sum(schedule in each for each in used) == len(layers), used


@pytest.fixture(params=[8, 16], ids=["avx2", "avx512"])
def register_lanes(request, monkeypatch):
    describe = opencl._describe
    monkeypatch.setattr(
        opencl, "_describe", lambda *each: dataclasses.replace(describe(*each), vector_lanes=request.param)
    )


def test_weights_are_requested_ahead_across_stretches_and_past_their_end(register_lanes):
    torch.manual_seed(0)
    model, x = nn.Linear(601, 531), torch.randn(37, 601)
    artifact = assert_matches_eager(model, x, targets=["cpu"])
    (variant,) = artifact.manifest.variants
    (launch,) = variant.programs["main"].launches
    assert Declarations.read(artifact.modules[variant.kernels[launch.kernel].module]).imports == [PREFETCH]


@pytest.mark.sweep(every=2)
def test_last_strips_of_other_lengths_and_weights_that_are_transposed_in_registers(register_lanes):
    def products(w, *xs):
        return [x[:, :53] @ w.T + x[:, 3:44] for x in xs]

    torch.manual_seed(0)
    xs = [torch.randn(rows, 60) for rows in (7, 128, 145)]
    assert_matches_eager(products, torch.randn(41, 53), *xs, targets=["cpu"])


@pytest.mark.sweep(every=2)
def test_attention_with_a_short_last_block_and_weights_that_vanish(register_lanes):
    torch.manual_seed(0)
    query, key, value = torch.randn(1, 2, 37, 10), torch.randn(1, 2, 79, 10), torch.randn(1, 2, 79, 22)
    bias = torch.linspace(0, -120, 79).roll(40).expand(37, -1).clone()
    assert_matches_eager(nn.functional.scaled_dot_product_attention, query, key, value, bias, targets=["cpu"])


def test_bags_of_rows_that_fill_several_vectors():
    def bags(indices, offsets, *tables):
        modes = zip(tables, ("sum", "mean", "max"), strict=True)
        return [nn.functional.embedding_bag(indices, table, offsets, mode=mode) for table, mode in modes]

    torch.manual_seed(0)
    indices, offsets = torch.randint(50, (3000,)), torch.randint(3000, (200,)).sort().values
    offsets[:2] = 0
    tables = [torch.randn(50, width) for width in (128, 96, 32)]
    artifact = assert_matches_eager(bags, indices, offsets, *tables, targets=["cpu"])
    indices[-1] = 50
    with load(artifact, "cpu") as run, pytest.raises(XpucError, match="out of range"):
        run(indices, offsets, *tables)


@pytest.mark.sweep(every=2)
def test_winograd(register_lanes):
    layers = [
        (72, nn.Conv2d(72, 77, 3, padding=1)),
        (48, nn.Conv2d(48, 80, 3, padding=(0, 2), groups=2)),
        nn.Conv2d(33, 48, 3, bias=False),
    ]
    check(layers, [(2, 1, 15, 17), (1, 1, 18, 14), (1, 33, 22, 21)], "Winograd")


def test_winograd_keeps_nan_infinity_and_huge_pixels_to_their_own_windows():
    torch.manual_seed(0)
    layer, image = nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 21, 21)
    image[0, 3, 4, 4] = image[0, 5, 9, 12] = image[0, 0, 20, 20] = torch.nan
    image[0, 7, 15, 5], image[0, 1, 2, 15], image[0, 2, 3, 16] = 1e30, torch.inf, -torch.inf
    artifact = compile_checked(layer, image, targets=["cpu"])
    assert any("Winograd" in kernel.schedule for kernel in artifact.manifest.variants[0].kernels)
    with load(artifact, "cpu") as run, torch.no_grad():
        found, wanted = run(image), layer.double()(image.double()).float()
    torch.testing.assert_close(found[..., 14:17, 4:7], wanted[..., 14:17, 4:7], rtol=0, atol=1e23)
    found[..., 14:17, 4:7] = wanted[..., 14:17, 4:7]
    torch.testing.assert_close(found, wanted, equal_nan=True)


@pytest.mark.sweep(every=2)
def test_patches(register_lanes):
    layers = [
        nn.Conv2d(3, 41, 7, stride=2, padding=3),
        (24, nn.Conv2d(24, 24, (3, 2), padding=(2, 1), dilation=(2, 1), groups=3)),
        (16, nn.Conv2d(16, 3, 3, stride=2)),
        nn.Conv1d(2, 150, 11, stride=3),
        nn.Conv3d(2, 5, (2, 3, 2), padding=1),
    ]
    check(layers, [(2, 3, 23, 37), (1, 1, 11, 13), (1, 1, 7, 20), (2, 2, 431), (1, 2, 3, 9, 6)], "pixels by")


def test_depthwise_convolutions_and_pooling():
    layers = [
        (24, nn.Conv2d(24, 24, 3, padding=1, groups=24)),
        (19, nn.Conv2d(19, 19, 5, stride=2, padding=2, groups=19)),
        (16, nn.Conv2d(16, 16, (2, 7), padding=(1, 6), dilation=2, groups=16)),
        (20, nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
        (16, nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
    ]
    shapes = [(2, 1, 5, 19), (1, 1, 9, 22), (1, 1, 4, 3), (2, 1, 8, 25), (1, 1, 5, 11)]
    check(layers, shapes, "windows")


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("layer", "schedule"),
    [
        (lambda: (32, nn.Conv2d(32, 40, 3, padding=1)), "Winograd"),
        (lambda: nn.Conv2d(1, 20, 3, padding=1), "pixels by"),
        (lambda: (24, nn.Conv2d(24, 24, 3, padding=1, groups=24)), "windows"),
    ],
    ids=["winograd", "patches", "depthwise"],
)
def test_dynamic_batch_height_and_width(layer, schedule):
    sizes = {0: Dim("n", min=1, max=4), 2: Dim("h", min=1, max=200), 3: Dim("w", min=1, max=200)}
    further = [([torch.randn(n, 1, h, w)],) for n, h, w in [(1, 1, 1), (3, 2, 3), (1, 19, 141), (2, 8, 8)]]
    check([layer()], [(2, 1, 9, 10)], schedule, dynamic_shapes=([sizes],), further_inputs=further)


def test_halves():
    layers = [(32, nn.Conv2d(32, 32, 3))]
    check(layers, [(1, 1, 20, 20)], "Winograd", precision="fp16")


@pytest.mark.slow
def test_a_transposed_convolution_multiplies_no_zeros():
    torch.manual_seed(0)
    layers = [
        nn.ConvTranspose2d(6, 10, (4, 2), stride=2, padding=(1, 0), output_padding=(1, 0), groups=2),
        nn.ConvTranspose1d(5, 7, 9, stride=3, padding=4, bias=False),
        nn.ConvTranspose3d(2, 3, (2, 3, 2), stride=(2, 1, 2), padding=(0, 1, 1)),
    ]
    images = [torch.randn(2, 6, 5, 4), torch.randn(1, 5, 11), torch.randn(1, 2, 3, 4, 5)]
    sizes = [{2: Dim("h", min=2, max=40), 3: Dim("w", min=2, max=40)}, None, None]
    further = [([torch.randn(2, 6, 2, 17), *images[1:]],)]
    assert_matches_eager(Branches(*layers), images, dynamic_shapes=(sizes,), further_inputs=further)

    layer = nn.ConvTranspose2d(8, 8, 2, stride=2, bias=False)
    (variant,) = compile_checked(layer, torch.randn(1, 8, 6, 6), targets=["cpu"]).manifest.variants
    assert sum(launch.flops for launch in variant.programs["main"].launches) == 2 * 12 * 12 * 8 * 8


def test_rows_that_are_read_in_place_through_views():
    def products(x, w):
        sliced, broadcast = x[:, 1::2, 3:304] @ w, x[:1, :, :301].expand(2, -1, -1).bmm(w.expand(2, -1, -1))
        return sliced, broadcast, x.transpose(0, 1)[..., 5:306] @ w, x[..., :602:2] @ w

    torch.manual_seed(0)
    assert_matches_eager(products, torch.randn(2, 19, 610), torch.randn(301, 40), targets=["cpu"])


@pytest.mark.parametrize("causal", [False, True], ids=["stored bias", "causal"])
def test_attention_with_several_pairs_of_panels(causal):
    def attend(query, key, value, bias):
        return nn.functional.scaled_dot_product_attention(
            query, key, value, None if causal else bias, 0, causal
        )

    def inputs(rows, keys):
        shapes = (rows, 24), (keys, 24), (keys, 18), (rows, keys)
        return tuple(torch.randn(1, 8, *shape) for shape in shapes)

    torch.manual_seed(0)
    rows, keys = Dim("rows", min=1, max=400), Dim("keys", min=1, max=400)
    artifact = assert_matches_eager(
        attend,
        *inputs(131, 150),
        targets=["cpu"],
        dynamic_shapes=({2: rows}, {2: keys}, {2: keys}, {2: rows, 3: keys}),
        further_inputs=[inputs(1, 1), inputs(300, 70), inputs(49, 257)],
    )
    assert any("128 rows" in kernel.schedule for kernel in artifact.manifest.variants[0].kernels)
