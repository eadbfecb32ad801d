"""Backward operators, called as autograd calls them."""

import pytest
import torch
from torch.nn import functional

from tests.helpers.eager import assert_matches_eager
from xpuc.compiler.frontend.decompositions.rules import aten

ALL = [True] * 3


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def convolution_case(image, weight, stride, padding, dilation, groups, extra=None):
    x, weight = torch.randn(image), torch.randn(weight)
    options = (stride, padding, dilation, extra is not None, extra or [0] * len(stride), groups)
    grad = torch.randn_like(aten.convolution(x, weight, None, *options))
    return lambda *each: aten.convolution_backward(*each, [grad.shape[1]], *options, ALL), grad, x, weight


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    "case",
    [
        ((2, 3, 9, 8), (4, 3, 3, 3), [2, 1], [1, 3], [1, 2], 1),
        ((2, 4, 8, 9), (6, 2, 1, 3), [2, 3], [0, 2], [1, 2], 2),
        ((3, 4, 11), (4, 1, 5), [3], [4], [1], 4),
        ((2, 4, 3, 4), (4, 3, 3, 2), [2, 1], [1, 0], [1, 3], 2, [1, 2]),
        ((1, 2, 4, 5, 4), (3, 2, 2, 3, 1), [2, 2, 1], [0, 1, 0], [1, 1, 1], 1),
    ],
    ids=["strided", "grouped", "depthwise", "transposed", "volume"],
)
def test_convolution(case):
    assert_matches_eager(*convolution_case(*case), targets=["cpu"])


def test_both_gradients_of_a_convolution_are_contractions():
    case = convolution_case((2, 8, 7, 7), (16, 8, 3, 3), [2, 2], [1, 1], [1, 1], 1)
    for variant in assert_matches_eager(*case).manifest.variants:
        assert sum(kernel.schedule.startswith("GEMM") for kernel in variant.kernels) == 2


def test_filters_that_change_are_packed_in_each_call():
    x, weight = torch.randn(1, 4, 34, 34), torch.randn(20, 2, 3, 3)
    assert_matches_eager(lambda x, weight: functional.conv2d(x, weight, groups=2), x, weight, launches=2)


def test_pooling():
    x = torch.randn(2, 3, 9, 7).round()

    def gradients(x):
        found = []
        for options in (([3, 3], [2, 2], [1, 1], [1, 1], False), ([2, 3], [4, 1], [0, 1], [2, 2], True)):
            y, indices = aten.max_pool2d_with_indices(x, *options)
            found.append(aten.max_pool2d_with_indices_backward(y + 5, x, *options, indices))
        for options in (([3, 2], [2, 3], [1, 0], True, False, None), ([2], [], [0], False, True, 3)):
            found.append(aten.avg_pool2d_backward(aten.avg_pool2d(x, *options), x, *options))
        found.append(aten._adaptive_avg_pool2d_backward(x[..., :3, :4], x))
        y, indices = aten.adaptive_max_pool2d(x, [2, 3])
        return [*found, aten.adaptive_max_pool2d_backward(y, x, indices)]

    assert_matches_eager(gradients, x, targets=["cpu"])


def test_resampling():
    def gradients(grad):
        sizes = ([8, 7], [2, 3, 4, 5])
        return (
            aten.upsample_nearest2d_backward(grad, *sizes),
            aten._upsample_nearest_exact2d_backward(grad, *sizes, 2.0, 1.5),
            aten.upsample_bilinear2d_backward(grad, *sizes, False, 2.0, 1.5),
            aten.upsample_linear1d_backward(grad[0], [7], [3, 8, 10], True),
        )

    assert_matches_eager(gradients, torch.randn(2, 3, 8, 7), targets=["cpu"])


@pytest.mark.parametrize(("shape", "training"), [((4, 3, 5, 2), True), ((6, 3), True), ((4, 3, 5), False)])
def test_batch_norm(shape, training):
    def both_ways(grad, x, weight, mean, variance):
        y, *saved = aten.native_batch_norm(x, weight, -weight, mean, variance, training, 0.1, 1e-5)
        return y, aten.native_batch_norm_backward(
            grad, x, weight, mean, variance, *saved, training, 1e-5, ALL
        )

    inputs = (torch.randn(shape), torch.randn(shape) + 3, torch.randn(3), torch.randn(3), torch.rand(3) + 1)
    assert_matches_eager(both_ways, *inputs, targets=["cpu"])


def test_likelihood():
    def gradients(x, target, weight):
        total, row, label = weight.sum(), x[:, :, 0, 0], target[:, 0, 0]
        return (
            aten.nll_loss2d_backward(weight[0], x, target, weight, 1, 2, total),
            aten.nll_loss_backward(row[:, 0], row, label, None, 0, 1, total),
            aten.nll_loss_backward(weight[1], row[0], label[0], weight, 2, -100, total),
        )

    inputs = (torch.randn(5, 4, 2, 3), torch.randint(4, (5, 2, 3)), torch.rand(4))
    assert_matches_eager(gradients, *inputs, targets=["cpu"])


def test_attention():
    query, (key, value) = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 2, 5, 8)
    mask = functional.pad(torch.randn(5, 4), (0, 1), value=-torch.inf)
    saved = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, True, attn_mask=mask)

    def gradients(*tensors):
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(*tensors[:-1], 0.0, True, attn_mask=tensors[-1])

    assert_matches_eager(gradients, torch.randn_like(query), query, key, value, *saved, mask, targets=["cpu"])
