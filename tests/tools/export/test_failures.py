"""Bad input, damaged data and a failing device give a code and a message."""

import os
import shutil
import subprocess
from ctypes import byref, c_void_p
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import c_export, level_zero
from tests.helpers.c_export import CError, DLTensor, assert_same_bits
from xpuc.runtime.drivers.level_zero.abi import FUNCTIONS, Result
from xpuc.support import cache

IDS = np.array([[1, 2, 3], [4, 5, 6]])


def failure(call, *arguments, **options):
    with pytest.raises(CError) as caught:
        call(*arguments, **options)
    return caught.value.code, str(caught.value)


def changed(**members):
    tensor = DLTensor.of(IDS)
    for name, value in members.items():
        setattr(tensor, name, value)
    return tensor


def shaped(*shape):
    tensor = changed(strides=None)
    tensor.shape[0], tensor.shape[1] = shape
    return tensor


def test_bad_calls_leave_the_model_usable(released):
    with released("dynamic").open("cpu") as model:
        wanted = model(IDS)
        for given, message in [
            (IDS.astype("i4"), "has the dtype {0, 32, 1}, but the model takes int64[batch, tokens]"),
            (IDS[0], "has a shape of 1 axes"),
            (np.zeros((9, 1), "i8"), "sets batch = 9, but the model was compiled for 1 <= batch <= 8"),
            (shaped(2, -3), "has shape [2, -3]"),
            (shaped(8, 2**61), "has shape [8, 2305843009213693952]"),
            (shaped(8, 2**40), "at most 2**31 - 1 elements"),
            (changed(device_type=2), "not in host memory"),
            (changed(lanes=4), "has the dtype"),
            (changed(data=None), "the data of input 'ids' is NULL"),
            (changed(shape=None), "the shape of input 'ids' is NULL"),
        ]:
            code, text = failure(model, given)
            assert code == c_export.BAD_ARGUMENT and message in text
        assert "no entry point 'step'\nhint: choose from main" in failure(model, IDS, entry="step")[1]
        code, text = failure(model, IDS + 4)
        assert code == c_export.MODEL_FAULT and "out of range" in text
        assert_same_bits(model(changed(data=IDS.ctypes.data - 16, byte_offset=16, strides=None)), wanted)


@pytest.mark.parametrize(
    "device", ["vulkan", "emulator:dg2", "cpu:0", "xpu:7", "xpu:0,xpu:1", "", "x" * 9000], ids=len
)
def test_a_device_that_is_not_there(released, device):
    code, text = failure(
        released("dynamic").call,
        "open",
        bytes(released("dynamic").folder),
        device.encode(),
        byref(c_void_p()),
    )
    assert code == c_export.NO_DEVICE and f"'{device[:20]}" in text


def test_damaged_data(released, tmp_path):
    library = released("dynamic")
    whole, path = (library.folder / "dynamic.data").read_bytes(), tmp_path / "dynamic.data"
    assert "cannot read" in failure(library.open, "cpu", tmp_path)[1]
    flipped = [
        whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :]
        for at in (0, len(whole) // 2, len(whole) - 100, len(whole) - 1)
    ]
    for damaged in (b"", whole[:-1], whole + b"\0", bytes(len(whole)), *flipped):
        path.write_bytes(damaged)
        code, text = failure(library.open, "cpu", tmp_path)
        assert code == c_export.BAD_DATA and f"{path} is damaged" in text
    path.write_bytes(whole)
    library.open("cpu", tmp_path).close()


def test_state_that_cannot_be_read_again_is_not_used(released, tmp_path):
    library, x = released("stateful"), np.ones(3, "f4")
    path = Path(shutil.copy(library.folder / "stateful.data", tmp_path))
    with library.open("cpu", tmp_path) as model:
        first, whole = model(x), path.read_bytes()
        path.write_bytes(b"")
        assert failure(model.reset)[0] == c_export.BAD_DATA
        assert "half written" in failure(model, x)[1]
        path.write_bytes(whole)
        model.reset()
        assert_same_bits(model(x), first)


def test_a_damaged_cache_only_costs_time(released, empty_cache):
    x, results = np.ones(3, "f4"), []
    for _ in range(2):
        with released("stateful").open("cpu") as model:
            results.append(model(x))
        entries = list(empty_cache.glob("*/*.xpuc"))
        assert entries
        for entry in entries:
            entry.write_bytes(entry.read_bytes()[:200].ljust(entry.stat().st_size, b"x"))
    assert_same_bits(*results)


def test_the_cache_drops_what_was_used_longest_ago(released, empty_cache):
    """Python's entries are on the same shelves, and count against the same limit."""
    old, recent, foreign = f"{'0' * 64}.{'0' * 16}.draft", f"{'1' * 64}.xpuc", f"{'2' * 64}.mine"
    for shelf in range(cache._SHELVES):
        (folder := empty_cache / f"{shelf:02x}").mkdir(parents=True)
        for age, name in enumerate((recent, old, foreign)):
            with open(folder / name, "wb") as file:
                file.seek(cache._LIMIT // cache._SHELVES // 2 - 1)
                file.write(b"\0")
            os.utime(folder / name, (10**9 - 100 * age,) * 2)
    released("stateful").open("cpu").close()
    entries = [each for each in empty_cache.glob("*/*") if each.name not in (old, recent, foreign)]
    assert entries and all(cache._OUR_FILES.fullmatch(each.name) for each in entries)
    for entry in entries:
        assert [entry.with_name(name).exists() for name in (old, recent, foreign)] == [False, True, True]
        os.utime(entry, (10**9, 10**9))
    released("stateful").open("cpu").close()
    assert all(entry.stat().st_mtime > 10**9 for entry in entries)


def test_a_lost_device(released):
    controls = level_zero.controls()
    before = controls.test_driver_live_objects()
    with released("dynamic").open("xpu") as model:
        wanted = model(IDS)
        controls.test_driver_fail_once(b"zeFenceHostSynchronize", Result.ERROR_DEVICE_LOST)
        for _ in range(2):
            code, text = failure(model, IDS)
            assert code == c_export.DEVICE_LOST and "was lost" in text
    assert controls.test_driver_live_objects() == before
    with released("dynamic").open("xpu") as model:
        assert_same_bits(model(IDS), wanted)


def test_any_call_of_the_driver_may_fail(released):
    """Nothing stays behind, no rule of Level Zero is broken, and a model that is open recovers."""
    controls, library, failures = level_zero.controls(), released("dynamic"), 0
    before = controls.test_driver_live_objects(), controls.test_driver_rejections()
    with library.open("xpu") as model:
        wanted = model(IDS)
    for function in (name.encode() for name in FUNCTIONS if not name.endswith(("Destroy", "Free"))):
        controls.test_driver_fail_once(function, Result.ERROR_OUT_OF_DEVICE_MEMORY)
        try:
            library.open("xpu").close()
        except CError:
            failures += 1
        controls.test_driver_fail_once(b"", 0)
        with library.open("xpu") as model:
            controls.test_driver_fail_once(function, Result.ERROR_OUT_OF_DEVICE_MEMORY)
            try:
                model(IDS)
            except CError as error:
                assert error.code == c_export.NO_MEMORY
                failures += 1
            controls.test_driver_fail_once(b"", 0)
            assert_same_bits(model(IDS), wanted)
    assert failures >= 10
    assert (controls.test_driver_live_objects(), controls.test_driver_rejections()) == before


@pytest.mark.parametrize(
    ("device", "calls"),
    [("cpu", 100_000), ("xpu", 300), pytest.param("xpu", 100_000, marks=pytest.mark.slow)],
)
def test_sanitizers_find_nothing_and_calls_leak_nothing(released, device, calls):
    folder, source = released("dynamic").folder, Path(__file__).with_name("endurance.c")
    if not (program := folder / "endurance").exists():
        c_export.link(folder, "dynamic", program, source, flags=c_export.SANITIZED)
    # The drivers keep memory until the process ends, so the program counts the heap's bytes itself.
    environment = level_zero.environment() | {"ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run(
        [program, folder, device, str(calls)], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "the heap grew by 0 bytes\n"
