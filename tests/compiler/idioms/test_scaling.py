"""Images that are resized by ratios of their dynamic sizes, or by fractions."""

import math

import pytest
import torch
from torch.nn import functional as F

from tests.compiler.idioms.modules import assert_matches

FREE = {2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}
FIRST, *OTHERS = [(torch.randn(1, 2, *size),) for size in ((16, 20), (49, 98), (30, 10))]


@pytest.mark.slow
def test_sizes_from_ratios_and_fractions():
    def resized(x):
        height, width = x.shape[2:]
        scale = 24 / max(height, width)
        return (
            F.interpolate(x, size=(32, math.ceil(32 * width / height)), mode="bilinear"),
            F.interpolate(x, size=(round(height * scale), round(width * scale))),
            F.interpolate(x, scale_factor=0.7, mode="bilinear"),
            F.interpolate(x, scale_factor=(1.3, 1 / 3), recompute_scale_factor=True),
            F.interpolate(x, scale_factor=24 / height, mode="bilinear", recompute_scale_factor=True),
            F.interpolate(x, scale_factor=24 / height, mode="bilinear"),
            F.pad(x, (0, math.ceil(width / 7) * 7 - width)) * (width / height),
        )

    assert_matches(resized, *FIRST, dynamic_shapes=[FREE], further_inputs=OTHERS, tolerance=1e-4)


def test_sizes_by_int():
    def resized(x):
        height, width = x.shape[2:]
        return F.interpolate(x, size=(int(height * 0.6), int(width * 12 / height)), mode="bilinear")

    assert_matches(resized, *FIRST, dynamic_shapes=[FREE], further_inputs=OTHERS, tolerance=1e-4)
