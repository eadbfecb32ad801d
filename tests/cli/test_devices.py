def test_every_driver_lists_its_devices_or_says_why_not(cli, machine):
    machine.install({}, {"driver": "opencl", "kind": "cpu", "name": "Xeon", "features": {"float64"}})
    assert cli("devices").stdout.splitlines() == [
        "level_zero",
        "  level_zero:0  Fake GPU  discrete GPU  16.0 MiB  driver 1  float16, int16, int64, int8",
        "vulkan",
        "  none: the vulkan library is missing",
        "  hint: install it",
        "opencl",
        "  opencl:0, cpu  Xeon  processor  16.0 MiB  driver 1  float64",
        "emulator",
        "  none: the emulator library is missing",
        "  hint: install it",
    ]
