"""XMX kernels against eager PyTorch, as Intel's machine code on the emulator."""

import pytest
import torch
from torch import nn

from tests.helpers import eager
from tests.helpers.eager import assert_same, compile_checked
from tests.helpers.tiles import launched
from tests.helpers.xmx import integers, with_integers

FORMS = [("dg2", "fp16"), ("dg2", "bf16"), ("bmg", "fp16"), ("bmg", "bf16")]
WIDTHS = [("dg2", torch.float16), ("bmg", torch.bfloat16)]
TOLERANCES = {"fp16": 4e-3, "bf16": 3e-2}


def load(model, inputs, target, **options):
    artifact = compile_checked(model, *inputs, targets=[target], **options)
    (variant,) = artifact.manifest.variants
    contractions = launched(variant, "GEMM")
    assert contractions and all(kernel.schedule.endswith("matrix unit") for kernel in contractions)
    return eager.load(artifact, target)


class SmallCnn(nn.Module):
    """A ragged depth, a window over whole channels with a residual, and a stride."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.block = nn.Conv2d(32, 32, 3, padding=1)
        self.head = nn.Conv2d(32, 21, 1, stride=2)

    def forward(self, image):
        features = self.stem(image)
        return self.head((features + self.block(features)).relu())


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("target", "precision"), FORMS)
def test_a_small_cnn(target, precision):
    model, image = SmallCnn().eval(), torch.randn(2, 3, 11, 9)
    with load(model, [image], target, precision=precision) as run, torch.no_grad():
        assert_same(run(image), model(image), tolerance=TOLERANCES[precision])


@pytest.mark.slow
@pytest.mark.parametrize(("target", "precision"), [FORMS[1], FORMS[2]])
def test_a_transformer_layer_with_a_dynamic_batch_and_length(target, precision):
    model = nn.TransformerEncoderLayer(32, 2, 40, dropout=0, activation="gelu", batch_first=True).eval()
    shapes = ({0: torch.export.Dim("batch", max=8), 1: torch.export.Dim("length", max=64)},)
    example = [torch.randn(2, 19, 32)]
    with load(model, example, target, precision=precision, dynamic_shapes=shapes) as run:
        for batch, length in [(2, 19), (1, 5), (3, 32)]:
            tokens = torch.randn(batch, length, 32)
            assert_same(run(tokens), model(tokens).detach(), tolerance=TOLERANCES[precision])


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(("target", "dtype"), WIDTHS)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(5, 3, 2), (37, 203, 53), (333, 64, 250)])
def test_packed_weights_give_the_exact_product(target, dtype, rows, depth, columns):
    """The padding of the packed weights is unwritten, and must reach no result."""
    model = with_integers(nn.Linear(depth, columns, bias=False), dtype)
    left = integers(rows, depth, dtype=dtype)
    with load(model, [left], target) as run:
        assert torch.equal(run(left), (left.float() @ model.weight.float().T).to(dtype))


@pytest.mark.parametrize(("target", "dtype"), WIDTHS)
def test_a_grouped_dilated_convolution_gives_the_exact_product(target, dtype):
    model = with_integers(nn.Conv1d(32, 26, 5, padding=3, dilation=2, groups=2, bias=False), dtype)
    signal = integers(2, 32, 23, dtype=dtype)
    with load(model, [signal], target) as run:
        assert torch.equal(run(signal), model.float()(signal.float()).to(dtype))


@pytest.mark.parametrize(("target", "dtype"), WIDTHS)
def test_operands_that_are_views_of_inputs_give_the_exact_product(target, dtype):
    """An odd start or stride rules out block reads, which need four-byte alignment."""

    def products(a, b):
        return a[..., 1:33] @ b[:, :32], a[..., 2:34] @ b.transpose(1, 2)[:, :32, :13]

    a, b = integers(3, 10, 34, dtype=dtype), integers(3, 33, 48, dtype=dtype)
    with load(products, [a, b], target) as run:
        for found, wanted in zip(run(a, b), products(a.float(), b.float()), strict=True):
            assert torch.equal(found, wanted.to(dtype))


def test_an_infinity_at_the_end_of_a_ragged_depth_stays_an_infinity():
    a, b = torch.ones(4, 19).half(), torch.ones(19, 6).half()
    a[1, -1] = b[-1, 2] = torch.inf
    with load(torch.matmul, [a, b], "dg2") as run:
        assert torch.equal(run(a, b), (a.float() @ b.float()).half())
