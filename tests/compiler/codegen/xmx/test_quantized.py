"""Quantized weights on XMX: expanded for a GEMM of halves, and as they are for the integer dpas."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.helpers.eager import compile_checked, load
from tests.helpers.tiles import force_xmx_tile
from tests.helpers.xmx import (
    assert_on_xmx,
    has_integer_dpas,
    in_float64,
    integers,
    linear_layers,
    listings,
    with_codes,
)

on_both = pytest.mark.parametrize("target", ["dg2", "bmg"])


@pytest.mark.sweep(every=12)
@on_both
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("tile", [None, ((4, 2), (1, 4, 4)), ((1, 1), (2, 2, 2))], ids=str)
def test_prefill_gives_the_exact_product(target, bits, tile, monkeypatch):
    if tile:
        force_xmx_tile(monkeypatch, *tile)
    model, inputs = linear_layers([(37, 203, 53), (70, 256, 96), (5, 9, 2)])
    assert_on_xmx(with_codes(model, bits), inputs, target, quantize=f"int{bits}")


@pytest.mark.sweep(every=8)
@on_both
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_decoding_gives_the_exact_product(target, bits, dtype):
    model, inputs = linear_layers([(1, 1100, 70), (2, 203, 37), (3, 9, 2), (4, 128, 48)], dtype)
    artifact = assert_on_xmx(with_codes(model, bits, dtype), inputs, target, quantize=f"int{bits}")
    assert [has_integer_dpas(text, bits) for text in listings(artifact, "GEMV")] == [True] * 4


@pytest.mark.slow
@on_both
def test_decoding_with_wide_strips_and_a_dynamic_number_of_rows(target):
    model = with_codes(nn.Linear(72, 4200), 4, torch.float32)
    first, *others = ([integers(rows, 72, dtype=torch.float32)] for rows in (3, 1, 2, 4))
    shapes = ({0: Dim("rows", min=1, max=4)},)
    assert_on_xmx(model, first, target, further_inputs=others, dynamic_shapes=shapes, quantize="int4")


@pytest.fixture(
    scope="module", params=[("bmg", 4), pytest.param(("dg2", 8), marks=pytest.mark.slow)], ids=str
)
def decoder(request):
    target, bits = request.param
    torch.manual_seed(0)
    model = with_codes(nn.Linear(333, 50, bias=False), bits, torch.float32)
    artifact = compile_checked(model, torch.zeros(2, 333), targets=[target], quantize=f"int{bits}")
    with load(artifact, target) as run:
        yield model, run


@pytest.mark.parametrize("size", [1, 1e-20, 1e30])
@pytest.mark.parametrize("outlier", [1, 1e2, 1e4])
def test_decoding_is_as_exact_as_float32(decoder, size, outlier):
    """Each result is held to the size of its own terms, so an outlier that meets a zero excuses nothing."""
    (model, run), x = decoder, torch.randn(2, 333) * size
    x[:, 5::100] *= outlier
    error = (run(x).double() - in_float64(model, x.double())).abs()
    assert (error <= 2**-22 * (x.double().abs() @ model.weight.double().abs().T)).all()


def test_decoding_zeros_gives_zeros(decoder):
    (model, run), x = decoder, torch.zeros(2, 333)
    x[1, -1] = 1
    assert torch.equal(run(x), model(x))


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("place", [0, 170, 332])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(decoder, value, place):
    (model, run), x = decoder, integers(2, 333, dtype=torch.float32)
    x[1, place] = value
    found = run(x)
    assert torch.equal(found[0], model(x)[0]) and not found[1].isfinite().any()
