"""Operands of different dtypes, with integers from their whole range."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers.eager import assert_matches_eager, compile_checked, load

BYTES = torch.tensor([[200, 5, 255, 128], [0, 127, 129, 3]], dtype=torch.uint8)


@pytest.mark.parametrize("x", [BYTES, BYTES > 127], ids=["uint8", "bool"])
def test_unsigned_operands_stay_positive_beside_floats(x):
    def model(x, y):
        return (
            torch.cat([x, y]),
            torch.stack([y.half(), x]),
            torch.atan2(x, y),
            torch.atan2(x, x.flip(0)),
            torch.ldexp(x, y),
            torch.ldexp(y * 2.0**-126, x.byte()).log2(),
            x.div(y, rounding_mode="trunc"),
            y.slice_scatter(x[:1], 0, 1),
            y.select_scatter(x[0], 0, 1),
            y.masked_fill(y > 0, x[0, 0]),
            (x.sqrt(), x.sigmoid(), x.erf(), x.log1p(), x.sum(1, dtype=torch.float32), x.cumsum(1)),
        )

    assert_matches_eager(model, x, torch.tensor([[1.5, -2, 3, 0.25], [7, -1, 2, -3]]), targets=["cpu"])


@pytest.mark.slow
def test_bytes_among_integers():
    def model(x, y):
        return (
            (torch.cat([x, y]), torch.cat([x, y.long()]), y.slice_scatter(x[:1], 0, 1), x @ x.T),
            (F.linear(y[None], y, y[:, 0]), torch.addmm(y[:, :2], y, y.T)),
            (
                x.abs(),
                x.sign(),
                x.relu(),
                -x,
                ~x,
                x.max(),
                y.max(),
                y.min(),
                x.argmax(),
                x.sort()[0],
                x.prod(1),
            ),
            (x.cumsum(1, dtype=torch.uint8), F.max_pool2d(x[None], 2), F.pad(x, (1, 1), value=200)),
        )

    assert_matches_eager(model, BYTES, BYTES.view(torch.int8).flip(1))


def test_ldexp_reaches_across_the_whole_range():
    def model(x, exponent):
        return (
            x.ldexp(exponent),
            x.double().ldexp(exponent * 4),
            x.half().ldexp(exponent),
            x.ldexp(exponent / 9),
        )

    x, exponent = torch.tensor([[1e-30, 1e30, 3, 0, -1.5], [200, -200, -7, 999, 999]])
    with load(compile_checked(model, x, exponent.long(), targets=["cpu"]), "cpu") as run:
        torch.testing.assert_close(run(x, exponent.long()), model(x, exponent.long()), atol=0, rtol=1e-5)


def test_integers_are_rounded_to_a_half_type_first():
    def model(whole, x):
        return whole * x, x / whole, whole - x * 2048, x * whole[1]

    assert_matches_eager(model, torch.tensor([2049, 70_000]), torch.tensor([1, 0.25]).half(), targets=["cpu"])
