"""Codes and scales, apart from any kernel."""

import numpy as np
import pytest

from xpuc import XpucError
from xpuc.format.manifest import Quantization
from xpuc.format.quantization import dequantize, quantize


def round_trip(array, bits, axis=-1, dtype="float32"):
    form = Quantization(bits, axis % array.ndim, 32, array.shape, "w.scales", dtype)
    return dequantize(*quantize(array, form, "w"), form)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_the_first_of_two_codes_is_the_low_half_of_a_byte():
    codes, scales = quantize(np.float32([-4, 3.5, -0.5]), Quantization(4, 0, 32, (3,), "s", "float32"), "w")
    assert (codes.view(np.uint8).tolist(), scales.tolist()) == ([0x78, 0x0F], [0.5])


@pytest.mark.parametrize(("bits", "error"), [(8, 0.006), (4, 0.085)])
@pytest.mark.parametrize(("shape", "axis"), [((999,), 0), ((1100, 67), 1), ((67, 50), 0), ((5, 33, 3, 3), 1)])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_error(bits, error, shape, axis, size):
    array = normal(*shape)
    assert np.linalg.norm(round_trip(array * size, bits, axis) / size - array) < error * np.linalg.norm(array)


def test_the_search_beats_scaling_by_the_largest_element():
    array = normal(500, 32)
    step = np.abs(array).max(1, keepdims=True) / 7
    assert np.linalg.norm(round_trip(array, 4) - array) < 0.87 * np.linalg.norm(
        np.rint(array / step) * step - array
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_stay_and_an_outlier_harms_only_its_group(bits):
    array = normal(3, 96)
    array[0], array[1, 40] = 0, 1e6
    after = round_trip(array, bits)
    assert not after[0].any() and after[1, 40] == pytest.approx(1e6, rel=0.01)
    groups, errors = (np.abs(each).reshape(-1, 32).max(1) for each in (array, after - array))
    assert (errors <= groups / (2 ** (bits - 1) - 1)).all()


@pytest.mark.parametrize("factor", [0.3, 2])
def test_a_channel_whose_weights_stand_out_gets_less_error(factor):
    array = normal(2000, 64)
    array[:, 5] *= factor
    errors = np.square(round_trip(array, 4) - array).mean(0)
    assert errors[5] < 0.85 * np.median(errors)


def test_codes_do_not_depend_on_how_the_work_is_shared(monkeypatch):
    array = normal(300, 70)
    whole = round_trip(array, 4)
    monkeypatch.setattr("xpuc.format.quantization._CHUNK", 2**9)
    assert np.array_equal(round_trip(array, 4), whole)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantizing_again_changes_nothing(bits):
    once = round_trip(normal(2000, 70), bits)
    assert np.array_equal(round_trip(once, bits), once)


def test_what_fp16_cannot_hold_is_refused_by_name():
    with pytest.raises(XpucError, match=r"'w' has values too large .* float16"):
        round_trip(normal(4, 32) * 1e5, 8, dtype="float16")
