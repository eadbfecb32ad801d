"""What needs a process of its own, because the loader picks its drivers once."""

import shutil

import pytest

from tests.helpers import level_zero

EXPLAIN = """
    for _ in range(2):
        with pytest.raises(XpucError) as raised:
            LevelZeroDriver().devices()
    print(raised.value)
"""


def test_driver_that_reads_no_spirv_1_2_is_too_old(run):
    message = run(EXPLAIN, level_zero.environment() | {"XPUC_TEST_SPIRV_VERSION": "0x10000"})
    assert "Intel Arc A770 is too old: it reads SPIR-V up to 1.0" in message and "newer driver" in message


def test_driver_that_does_not_load_is_named(run, tmp_path):
    absent = str(tmp_path / "absent.so")
    message = run(EXPLAIN, level_zero.environment() | {"ZE_ENABLE_ALT_DRIVERS": absent})
    assert f"no Level Zero driver can be loaded from ZE_ENABLE_ALT_DRIVERS={absent}" in message


def test_mask_that_hides_every_device_is_named(run):
    assert "ZE_AFFINITY_MASK=5" in run(EXPLAIN, level_zero.environment() | {"ZE_AFFINITY_MASK": "5"})


def test_each_gpu_holds_kernels_to_its_own_limits(run):
    script = """
        from xpuc.runtime.drivers.level_zero.kernel import build_kernels

        driver = LevelZeroDriver()
        sources = [square(64), square(subgroup_size=8), kernels.affine("kernel", 1024)]
        for info in driver.devices():
            device = driver.open(info)
            for source in sources:
                try:
                    # Past xpuc's own checks, so that it is the driver that refuses.
                    build_kernels(device.allocate(4).context, [source])
                    print("yes")
                except XpucError:
                    print("no")
    """
    answers = run(script, level_zero.environment("4626,56a0,e20b")).split()
    assert answers == ["no", "yes", "no", "no", "yes", "yes", "yes", "no", "yes"]


def test_two_drivers_give_two_devices_and_survive_a_failed_build(run, tmp_path):
    """With two drivers the loader wraps every handle."""
    environment = level_zero.environment()
    twin = shutil.copy(environment["ZE_ENABLE_ALT_DRIVERS"], tmp_path)
    environment["ZE_ENABLE_ALT_DRIVERS"] += f",{twin}"
    script = """
        driver = LevelZeroDriver()
        for info in driver.devices():
            device = driver.open(info)
            with pytest.raises(XpucError, match="MODULE_BUILD_FAILURE"):
                device.build([square(64)])
            buffer = to_device(device, np.array([3 + info.index], np.float32))
            launch(device, square(), [buffer])
            print(int(from_device(buffer, 1, np.float32)[0]))
            device.close()
    """
    assert run(script, environment).split() == ["9", "16"]


@pytest.mark.parametrize("order", ["LevelZeroDriver(), OpenCLDriver()", "OpenCLDriver(), LevelZeroDriver()"])
@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_shares_a_process_with_opencl(run, order, library):
    script = f"""
        from {library} import ones
        total = (ones((256, 256)) @ ones((256, 256))).mean()
        devices = [driver.open(driver.devices()[0]) for driver in ({order})]
        for device in devices * 2:
            buffer = to_device(device, np.array([total], np.float32))
            launch(device, square(), [buffer])
            print(int(from_device(buffer, 1, np.float32)[0]))
    """
    environment = level_zero.environment()
    environment.pop("LD_LIBRARY_PATH", None)
    assert run(script, environment).split() == ["65536"] * 4


def test_intels_driver_builds_and_accepts_launches_on_a_simulated_dg2(run):
    """Nothing executes there, so no result is compared."""
    script = """
        driver = LevelZeroDriver()
        [info] = driver.devices()
        assert (info.kind, info.vendor_id, info.device_id) == ("discrete", 0x8086, 0x56A0), info
        assert (info.max_group_size, info.local_memory) == (1024, 2**16), info
        assert info.subgroup_sizes == {8, 16, 32}, info
        assert info.features == {"float16", "int8", "int16", "int64"}, info

        device = driver.open(info)
        sources = [kernels.affine("kernel", 256), kernels.reverse_groups("kernel", 256)]
        affine, reverse, half = device.build([*sources, square(16, subgroup_size=8)])
        data = random_words(1024)
        first, second = to_device(device, data), device.allocate(data.nbytes)
        steps = [
            Upload(first, data.nbytes),
            Dispatch(affine, (first, second), (3, -1), (4, 1, 1)),
            Dispatch(reverse, (second,), (), (4, 1, 1)),
            Dispatch(half, (second,), (), (1, 1, 1)),
            Copy(second, first, data.nbytes),
            Download(first, data.nbytes),
        ]
        recording = device.record([command for step in steps for command in (step, Barrier())])
        for _ in range(2):
            recording.run([as_bytes(data)], [np.empty(data.nbytes, np.uint8)])
        from_device(second, data.size)
        device.record([]).run([], [])

        for refused in (square(64), square(version="1.6")):
            with pytest.raises(XpucError) as raised:
                device.build([refused])
            print(raised.value)
        device.close()
    """
    errors = run(script, level_zero.simulated_dg2_environment())
    assert "double type is not supported" in errors.lower()
    assert "it is SPIR-V 1.6" in errors
