from contextlib import closing

import numpy as np
import pytest

from tests.helpers.eager import _validate
from tests.helpers.level_zero import require_test_driver
from tests.helpers.vulkan import require_vulkan
from tests.runtime.drivers.conformance import from_device, launch, to_device
from xpuc.runtime.devices import named_devices
from xpuc.runtime.drivers.native import spans_of
from xpuc.tools.measure.build_kernels import FOLDER, PEAK_FACTOR, build_kernels
from xpuc.tools.measure.ceilings import COPIES, CPU_PEAKS, PEAK_STEPS, peak_kernel


@pytest.fixture(params=["cpu", "level_zero", "vulkan"])
def device(request):
    require_test_driver()
    require_vulkan()
    with closing(named_devices(request.param)[0].open()) as opened:
        yield opened


def test_the_shipped_kernels_are_what_the_compiler_builds():
    shipped = {file.name: file.read_bytes() for file in FOLDER.iterdir()}
    assert shipped == build_kernels(), "run: python -m xpuc.tools.measure.build_kernels"


def test_the_peak_kernel_does_the_work_that_it_claims(device):
    own, rounds = peak_kernel(device.info), 2
    for peak in CPU_PEAKS.values() if own.target == "cpu" else [own]:
        _validate(peak.file_name, peak.source().spirv, device.info.flavour)
        items = 3 * peak.group_size
        sums = device.allocate(4 * items)
        launch(device, peak.source(), [sums], [rounds], (3, 1, 1))
        values = np.arange(items)[:, None] + np.arange(peak.group_elements / peak.group_size)
        for _ in range(rounds * PEAK_STEPS):
            values = values * PEAK_FACTOR + 1
        np.testing.assert_allclose(from_device(sums, items, np.float32), values.sum(1), rtol=1e-5)


def test_the_copy_kernel_moves_the_bytes_that_it_claims(device):
    copy = COPIES[device.info.flavour]
    _validate(copy.file_name, copy.source().spirv, device.info.flavour)
    copied = 3 * copy.group_elements
    values = np.arange(1, 2 * copied + 1, dtype=np.float32)
    source, destination = to_device(device, values), to_device(device, np.zeros_like(values))
    launch(device, copy.source(), [source, destination], [3], (3, 1, 1))
    values[copied:] = 0
    np.testing.assert_array_equal(from_device(destination, values.size, np.float32), values)


def test_a_counter_may_wrap():
    assert spans_of([250, 4, 3, 100, 200, 20], bits=8, period=2) == [(0, 20), (18, 212), (412, 564)]
