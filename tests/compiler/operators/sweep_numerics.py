"""Transforms and complex functions that take too long for every run. `make conformance` runs them."""

import pytest
import torch
from torch import fft
from torch.export import Dim

from tests.compiler.operators.test_complex import assert_each_close, normal
from tests.compiler.operators.test_fourier import assert_accurate, spectrogram_and_back
from tests.helpers.eager import assert_matches_eager

CPU = ["cpu"]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("length", [1, 2, 61, 400, 37 * 41, 263, 2**13])
def test_every_kind_of_length(length, dtype):
    assert_accurate(length, dtype, "cpu")


def test_stages_in_emulated_float64():
    assert_accurate(77, torch.complex128, "intel-gpu")


def test_real_hermitian_and_many_dimensional_forms():
    def model(x, z):
        return (
            *(fft.rfft(x, 9, 1, "ortho"), fft.irfft(z), fft.irfft(z, 5, norm="forward"), fft.ifft(x.long())),
            *(fft.hfft(z, dim=1), fft.ihfft(x), fft.ifft2(z, (3, 8)), fft.irfftn(fft.rfftn(x), x.shape)),
        )

    assert_matches_eager(model, torch.randn(2, 5, 6), torch.randn(2, 5, 6, dtype=torch.cfloat), targets=CPU)


@pytest.mark.parametrize(
    "model", [lambda x: fft.irfft(fft.rfft(x).square(), x.shape[1]), spectrogram_and_back]
)
def test_a_dynamic_length(model):
    shapes, others = [{1: Dim.DYNAMIC}], [(torch.randn(2, 37),), (torch.randn(2, 1009),)]
    assert_matches_eager(
        model, torch.randn(2, 300), dynamic_shapes=shapes, further_inputs=others, targets=CPU
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.complex64, 3e-6), (torch.complex128, 1e-14)])
def test_functions_keep_their_digits_near_zero_and_their_side_of_a_cut(dtype, tolerance):
    names = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sigmoid reciprocal"
    names += " sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"

    def model(z):
        powers = {f"pow {exponent}": z**exponent for exponent in (0, 3, -2, 0.5, 0.3 - 0.2j)}
        return {name: getattr(z, name)() for name in names.split()} | powers | {"2 **": 2**z}

    cuts = [complex(*pair) for x in (-2, 2, -0.5) for zero in (0.0, -0.0) for pair in ((x, zero), (zero, x))]
    z = torch.cat([normal(40, dtype=dtype), normal(8, dtype=dtype) * 1e-9, torch.tensor(cuts, dtype=dtype)])
    assert_each_close(model, z, tolerance, "cpu")
