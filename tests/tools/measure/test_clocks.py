from contextlib import closing

import numpy as np
import pytest

from tests.helpers.eager import _validate
from tests.helpers.level_zero import require_test_driver
from tests.helpers.vulkan import require_vulkan
from tests.runtime.drivers.conformance import from_device, launch, to_device
from xpuc.runtime.devices import named_devices
from xpuc.runtime.drivers.native import spans_of
from xpuc.tools.measure.copy_kernel import GROUP_BYTES, copy_kernel
from xpuc.tools.measure.peak_kernel import FACTOR, STEPS, peak_kernel


@pytest.mark.parametrize("name", ["cpu", "level_zero", "vulkan"])
def test_the_peak_kernel_does_the_work_that_it_claims(name):
    require_test_driver()
    require_vulkan()
    with closing(named_devices(name)[0].open()) as device:
        peak, rounds = peak_kernel(device.info), 2
        _validate(name, peak.source.spirv, device.info.flavour)
        items = 3 * peak.source.group_size
        sums = device.allocate(4 * items)
        launch(device, peak.source, [sums], [rounds], (3, 1, 1))
        values = np.arange(items)[:, None] + np.arange(peak.flops / 2 / STEPS)
        for _ in range(rounds * STEPS):
            values = values * FACTOR + 1
        np.testing.assert_allclose(from_device(sums, items, np.float32), values.sum(1), rtol=1e-5)


@pytest.mark.parametrize("name", ["cpu", "level_zero", "vulkan"])
def test_the_copy_kernel_moves_the_bytes_that_it_claims(name):
    require_test_driver()
    require_vulkan()
    with closing(named_devices(name)[0].open()) as device:
        kernel, copied = copy_kernel(device.info, 3), 3 * GROUP_BYTES // 4
        _validate(name, kernel.spirv, device.info.flavour)
        values = np.arange(1, 2 * copied + 1, dtype=np.float32)
        source, destination = to_device(device, values), to_device(device, np.zeros_like(values))
        launch(device, kernel, [source, destination], [], (3, 1, 1))
        values[copied:] = 0
        np.testing.assert_array_equal(from_device(destination, values.size, np.float32), values)


def test_a_counter_may_wrap():
    assert spans_of([250, 4, 3, 100, 200, 20], bits=8, period=2) == [(0, 20), (18, 212), (412, 564)]
