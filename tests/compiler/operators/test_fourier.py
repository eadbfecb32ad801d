"""Fourier transforms. `sweep_numerics.py` has the lengths that take longer to compile."""

import pytest
import torch
from torch import fft
from torch.export import Dim

from tests.helpers.eager import assert_matches_eager, compile_checked, load
from xpuc import XpucError

_ERRORS = {torch.complex64: 1e-6, torch.complex128: 2e-15}


def assert_accurate(length, dtype, target):
    z = torch.randn(2, length, dtype=dtype)
    with load(compile_checked(fft.fft, z, targets=[target]), target) as run:
        actual, expected = run(z), fft.fft(z.cdouble())
    assert actual.dtype == dtype
    assert (actual - expected).norm() < _ERRORS[dtype] * expected.norm()


@pytest.mark.parametrize(
    ("length", "dtype", "target"), [(80, torch.complex64, "vulkan"), (7, torch.complex128, "intel-gpu")]
)
def test_the_error_is_a_few_roundings(length, dtype, target):
    assert_accurate(length, dtype, target)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "longest"),
    [
        ("cpu", torch.complex64, None),
        ("cpu", torch.complex128, 5000),
        *((each, torch.complex64, 5000) for each in ("vulkan", "dg2")),
    ],
)
def test_a_dynamic_length_is_as_accurate(target, dtype, longest):
    """At powers of two, at primes, and on both sides of the lengths that take one more stage."""
    shapes = [{1: Dim("length", max=longest)}]
    artifact = compile_checked(
        fft.ifft, torch.randn(3, 9, dtype=dtype), dynamic_shapes=shapes, targets=[target]
    )
    with load(artifact, target) as run:
        for length in (
            1,
            2,
            128,
            129,
            256,
            257,
            2047,
            2048,
            2049,
            4096,
            4999,
            *[32_771, 2**17] * (not longest),
        ):
            z = torch.randn(3, length, dtype=dtype)
            expected = fft.ifft(z.cdouble())
            assert (run(z) - expected).norm() < _ERRORS[dtype] * expected.norm(), length


def test_a_prime_length():
    assert_accurate(263, torch.complex64, "cpu")


def spectrogram_and_back(x):
    options = {"n_fft": 20, "hop_length": 6, "win_length": 17, "window": torch.hann_window(17)}
    spectrum = torch.stft(x, **options, return_complex=True)
    return spectrum.abs(), torch.istft(spectrum * 1j, **options)


@pytest.mark.slow
def test_a_spectrogram_and_back():
    assert_matches_eager(spectrogram_and_back, torch.randn(2, 100), targets=["cpu"])


def test_windows_that_leave_a_gap_raise_as_in_eager():
    def model(spectrum, window):
        return torch.istft(spectrum, 8, hop_length=8, window=window, length=26)

    spectrum = torch.randn(5, 4, dtype=torch.complex64)
    artifact = assert_matches_eager(model, spectrum, torch.hamming_window(8), targets=["cpu"])
    with pytest.raises(RuntimeError, match="window overlap add min"):
        model(spectrum, torch.hann_window(8))
    with load(artifact, "cpu") as run, pytest.raises(XpucError, match=r"aten\.istft: the windows leave"):
        run(spectrum, torch.hann_window(8))


def test_a_fixed_window_with_gaps_raises():
    def model(spectrum):
        return torch.istft(spectrum, 8, hop_length=8, window=torch.hann_window(8))

    spectrum = torch.ones(5, 4, dtype=torch.complex64)
    artifact = compile_checked(model, spectrum, targets=["cpu"])
    with pytest.raises(XpucError, match="the windows leave"), load(artifact, "cpu") as run:
        run(spectrum)


def test_frequencies():
    def model(x):
        return fft.fftshift(fft.fftfreq(5, 0.1)) + x, fft.rfftfreq(6)

    assert_matches_eager(model, torch.randn(5), targets=["cpu"])
