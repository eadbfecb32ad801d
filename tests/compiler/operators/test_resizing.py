"""`interpolate` reads the pixels that eager reads, in both directions."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import xpuc
from tests.helpers.eager import TARGETS, assert_matches_eager, assert_same
from tests.helpers.training import assert_same_state, eager_step

NEAREST = ("nearest", "nearest-exact")
FREE_IMAGE = {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
FILTERS = [
    *({"mode": mode, "align_corners": each} for mode in ("bilinear", "bicubic") for each in (False, True)),
    *({"mode": mode, "antialias": True} for mode in ("bilinear", "bicubic", "lanczos")),
    {"mode": "bicubic", "antialias": True, "align_corners": True},
]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])
def test_nearest_in_each_of_pytorchs_kernels(dtype):
    """They round the source of some pixels differently, and only one leaves an unchanged axis alone."""

    def model(line, image, volume):
        channels_last = image.contiguous(memory_format=torch.channels_last) + 1
        calls = [
            (line, {"size": 123}),
            (line, {"size": 82}),
            (image, {"size": (123, 2)}),
            (image, {"size": (123, 126)}),
            (channels_last, {"size": (123, 126)}),
            (image, {"scale_factor": (1.4, 2.1)}),
            (image, {"scale_factor": (70, 1.1)}),
            (volume, {"scale_factor": (1.2, 2.3, 0.7)}),
        ]
        return [F.interpolate(x, mode=mode, **options) for x, options in calls for mode in NEAREST]

    shapes = (1, 2, 2), (1, 4, 2, 7), (1, 1, 4, 3, 10)
    assert_matches_eager(model, *(torch.randn(shape, dtype=dtype) for shape in shapes), targets=["cpu"])


@pytest.mark.slow
def test_nearest_between_dynamic_sizes():
    def model(x, other):
        sizes = {"size": other.shape[2:]}, {"scale_factor": (1.25, 2.125)}
        return [F.interpolate(x, mode=mode, **options) for options in sizes for mode in NEAREST]

    sizes = [
        (5, 6, 9, 12),
        (2, 3, 123, 126),
        (6, 7, 123, 126),
        (2, 2, 123, 2),
        (3, 70, 82, 94),
        (1, 26, 1, 22),
    ]
    first, *others = [(torch.randn(1, 1, *each[:2]), torch.randn(1, 1, *each[2:])) for each in sizes]
    assert_matches_eager(model, *first, dynamic_shapes=(FREE_IMAGE, FREE_IMAGE), further_inputs=others)


@pytest.mark.slow
@pytest.mark.parametrize("filters", [FILTERS[::4], pytest.param(FILTERS[1:], marks=pytest.mark.slow)])
def test_filters_with_a_factor_that_leaves_a_dynamic_size_as_it_is(filters):
    def model(x):
        return [F.interpolate(x, scale_factor=(1.125, 0.75), **options) for options in filters]

    assert_matches_eager(
        model,
        torch.randn(1, 2, 13, 9),
        dynamic_shapes=(FREE_IMAGE,),
        further_inputs=[(torch.randn(1, 2, 6, 20),), (torch.randn(1, 2, 3, 4),)],
        targets=["cpu"],
    )


def test_an_infinite_pixel_stays_infinite():
    x = torch.randn(1, 1, 4, 5)
    x[0, 0, 1, 2] = -torch.inf
    assert_matches_eager(lambda x: F.interpolate(x, (7, 11), mode="bilinear"), x, targets=["cpu"])


@pytest.mark.parametrize(
    ("filters", "size", "targets"),
    [
        (FILTERS[2:3], (17, 5), ["cpu"]),
        pytest.param(FILTERS[:1], (4, 13), TARGETS, marks=pytest.mark.slow),
        pytest.param(FILTERS[3:], (9, 1), ["cpu"], marks=pytest.mark.slow),
    ],
)
def test_bytes_are_weighed_in_fixed_point(filters, size, targets):
    image = torch.randint(0, 256, (2, 3, 11, 13), dtype=torch.uint8)
    assert_matches_eager(
        lambda x: [F.interpolate(x, size, **each) for each in filters], image, targets=targets
    )


class Resizes(nn.Module):
    def __init__(self, filters):
        super().__init__()
        self.filters = filters
        self.line, self.image = (nn.Parameter(torch.randn(shape)) for shape in ((1, 2, 4), (1, 2, 2, 6)))

    def forward(self, x):
        calls = [
            *((self.line, {"mode": mode, "scale_factor": 1.2}) for mode in (*NEAREST, "linear")),
            *((self.image, {"mode": mode, "size": (82, 123)}) for mode in NEAREST),
            *((self.image, {"scale_factor": (1.4, 1.1), **each}) for each in self.filters),
            (self.image, {"scale_factor": 2}),
            (x, {"scale_factor": (1.2, 1.5)}),
        ]
        results = [F.interpolate(source, **options).flatten() for source, options in calls]
        return sum((each * torch.arange(len(each)).cos()).sum() for each in results)


@pytest.mark.slow
@pytest.mark.parametrize("filters", [FILTERS[:1], pytest.param(FILTERS[2::2], marks=pytest.mark.slow)])
def test_training(filters):
    model, batch = Resizes(filters), (torch.randn(1, 1, 4, 6), torch.tensor(-1e3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    artifact = xpuc.compile_training(model, F.l1_loss, optimizer, batch[:1], batch[1], targets=["cpu"])
    with xpuc.load_compiled(artifact, device="cpu") as step:
        assert_same(step(*batch), eager_step(model, F.l1_loss, optimizer, *batch))
        assert_same_state(step, model, tolerance=1e-4)


def test_autocast_changes_nothing():
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            pairs = itertools.product((x, x.bfloat16()), ("nearest", "bilinear"))
            return [F.interpolate(each, scale_factor=(1.2, 1.5), mode=mode) for each, mode in pairs]

    assert_matches_eager(model, torch.randn(1, 1, 4, 6), targets=["cpu"])
