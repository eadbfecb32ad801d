"""What OpenCL and Vulkan build goes through the disk cache. Level Zero's tests are in `test_native.py`."""

import ctypes
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers.tools import require
from tests.helpers.vulkan import validated
from tests.runtime.drivers import kernels
from tests.runtime.drivers.conformance import from_device, launch, to_device
from xpuc.runtime.drivers.opencl import api
from xpuc.runtime.drivers.opencl import driver as opencl
from xpuc.runtime.drivers.opencl.driver import OpenCLDriver
from xpuc.runtime.drivers.vulkan import structs
from xpuc.runtime.drivers.vulkan.context import Context
from xpuc.runtime.drivers.vulkan.driver import VulkanDriver
from xpuc.support.cache import CacheEntry


def run_affine(driver, group_size=1):
    with closing(driver.open(driver.devices()[0])) as device:
        buffer = to_device(device, np.full(group_size, 5, np.uint32))
        launch(device, kernels.affine(device.info.flavour, group_size), [buffer, buffer], (2, 1))
        assert from_device(buffer, group_size).tolist() == [11] * group_size


@pytest.mark.usefixtures("empty_cache")
class Caching:
    """`given` lists the cached data that the driver was handed."""

    def test_the_second_build_gets_the_result_of_the_first(self, driver, given, empty_cache):
        run_affine(driver)
        assert given == []
        [path] = empty_cache.glob("*/*")
        run_affine(driver)
        [data] = given
        assert path.read_bytes().endswith(data)

    def test_another_module_is_built_anew(self, driver, given):
        run_affine(driver, group_size=1)
        run_affine(driver, group_size=2)
        assert given == []

    @pytest.mark.parametrize("change", [{"driver_version": "newer"}, {"name": "other"}, {"device_id": 7}])
    def test_another_driver_or_device_builds_anew(self, driver, given, change, monkeypatch):
        run_affine(driver)
        info = driver.devices()[0]
        monkeypatch.setattr(type(info), "identity", replace(info, **change).identity)
        run_affine(driver)
        assert given == []

    def test_a_damaged_entry_never_reaches_the_driver_and_is_replaced(self, driver, given, empty_cache):
        run_affine(driver)
        [path] = empty_cache.glob("*/*")
        path.write_bytes(path.read_bytes()[:-1])
        run_affine(driver)
        assert given == []
        run_affine(driver)
        assert len(given) == 1

    def test_data_that_the_driver_refuses_costs_only_a_build(self, driver, given, monkeypatch):
        monkeypatch.setattr(CacheEntry, "read", lambda _: b"from somewhere else" * 10)
        run_affine(driver)
        assert len(given) == 1


class TestOpenCL(Caching):
    @pytest.fixture
    def driver(self):
        require(opencl.find_library() is not None, "intel-opencl-rt")
        return OpenCLDriver()

    @pytest.fixture
    def given(self, monkeypatch):
        binaries, create = [], api.Api.create

        def spy(self, name, *arguments):
            if name == "clCreateProgramWithBinary":
                size, data = (argument._obj for argument in arguments[3:5])
                binaries.append(ctypes.string_at(data, size.value))
            return create(self, name, *arguments)

        monkeypatch.setattr(api.Api, "create", spy)
        return binaries


class TestVulkan(Caching):
    @pytest.fixture
    def driver(self):
        with validated():
            yield VulkanDriver()

    @pytest.fixture
    def given(self, monkeypatch):
        saved, create = [], Context.create
        offset = structs.VkPipelineCacheCreateInfo.pInitialData.offset

        def spy(self, owner, name, *arguments):
            if name == "vkCreatePipelineCache" and (request := arguments[0]._obj).initialDataSize:
                address = ctypes.c_void_p.from_buffer(request, offset)
                saved.append(ctypes.string_at(address, request.initialDataSize))
            return create(self, owner, name, *arguments)

        monkeypatch.setattr(Context, "create", spy)
        return saved
