"""The test driver shows the mistakes that other tests count on it to show."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
import torch

import xpuc
from tests.runtime.drivers import kernels
from tests.runtime.drivers.conformance import from_device, launch, to_device
from tests.runtime.drivers.level_zero.modules import square
from tests.runtime.models import with_variants
from xpuc.runtime.drivers.level_zero import abi
from xpuc.runtime.drivers.level_zero.context import CommandList
from xpuc.runtime.drivers.protocol import Barrier, Dispatch
from xpuc.support.errors import XpucError


def test_fresh_memory_is_not_a_number(device):
    buffer = device.allocate(64)
    for dtype in (np.float16, np.float32):
        assert np.isnan(from_device(buffer, 16, dtype)).all()


@pytest.mark.parametrize(("between", "expected"), [([Barrier()], 13), ([], 40)])
def test_missing_barrier_changes_the_answer(device, between, expected):
    buffer = to_device(device, np.ones(1, np.uint32))
    [kernel] = device.build([kernels.affine("kernel")])
    multiply, add = (Dispatch(kernel, (buffer, buffer), scalars, (1, 1, 1)) for scalars in ((10, 0), (1, 3)))
    device.record([multiply, *between, add]).run([], [])
    assert from_device(buffer, 1) == expected


def test_commands_between_barriers_run_in_a_new_order_each_time(device):
    buffer = device.allocate(4)
    [kernel] = device.build([kernels.affine("kernel")])
    digits = [Dispatch(kernel, (buffer, buffer), (10, digit), (1, 1, 1)) for digit in range(1, 6)]
    recording, orders = device.record(digits), []
    for _ in range(6):
        buffer.write(np.zeros(4, np.uint8))
        recording.run([], [])
        orders.append(str(from_device(buffer, 1)[0]))
    assert orders[0] == "54321" and len(set(orders)) > 3
    assert {"".join(sorted(order)) for order in orders} == {"12345"}


@pytest.mark.usefixtures("controls")
def test_a_compiled_model_is_wrong_without_any_one_of_its_barriers():
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))), torch.randn(4, 8)
    artifact = xpuc.compile(model, (x,), targets=["intel-gpu"])
    [variant] = artifact.manifest.variants
    main = variant.programs["main"]

    def is_right_without(place):
        launches = tuple(
            replace(each, barrier=each.barrier and i != place) for i, each in enumerate(main.launches)
        )
        changed = with_variants(artifact, {"programs": {"main": replace(main, instructions=launches)}})
        with xpuc.load_compiled(changed, "xpu") as run:
            return torch.allclose(run(x), model(x), atol=1e-5)

    barriers = [place for place, each in enumerate(main.launches) if each.barrier]
    assert is_right_without(None)
    assert [is_right_without(place) for place in barriers] == [False, False]


def test_write_before_a_buffer_loses_the_device(device, capfd):
    body = f"""
        %long = OpSConvert %u64 %scalar0
        {kernels.store("%index", "%buffer0", "%long")}
    """
    with pytest.raises(XpucError, match="the GPU was lost"):
        launch(device, kernels.kernel("kernel", body, buffers=1, scalars=1), [device.allocate(12)], (-1,))
    assert "before its start" in capfd.readouterr().err


def test_allocation_of_4_gib_is_rejected(device):
    context, description = device.allocate(4).context, abi.ze_device_mem_alloc_desc_t()
    with pytest.raises(XpucError, match="UNSUPPORTED_SIZE"):
        context.loader.create("zeMemAllocDevice", context.handle, description, 2**32, 64, context.gpu.handle)


def test_write_past_a_buffer_loses_the_device(device, capfd):
    with pytest.raises(XpucError, match="the GPU was lost"):
        launch(device, kernels.coordinates("kernel", 4), [device.allocate(12)], (4, 1))
    assert "past the end of a buffer" in capfd.readouterr().err


def test_local_memory_ends_at_64_kib(device):
    def reverse(words):
        body = f"""
            {kernels.load("%place", "%buffer0", "%index")}
            %mine = OpAccessChain %shared_one %shared %place
            OpStore %mine %local
            OpControlBarrier %c2 %c2 %c264
            %theirs = OpAccessChain %shared_one %shared %local
            %result = OpLoad %u32 %theirs
            {kernels.store("%result", "%buffer0", "%index")}
        """
        return kernels.kernel("kernel", body, buffers=1, group_size=4, shared=words)

    buffer = to_device(device, np.array([3, 2, 1, 0], np.uint32))
    launch(device, reverse(2**14), [buffer])
    assert from_device(buffer, 4).tolist() == [3, 2, 1, 0]
    with pytest.raises(XpucError, match="OUT_OF_DEVICE_MEMORY"):
        device.build([reverse(2**14 + 64)])


def test_unclosed_list_is_rejected(device):
    with pytest.raises(XpucError, match="INVALID_ARGUMENT"):
        CommandList(device.allocate(4).context).execute()


def test_wrong_stype_is_rejected(device):
    context = device.allocate(4).context
    description = abi.ze_host_mem_alloc_desc_t()
    description.stype = abi.ze_device_mem_alloc_desc_t.TAG
    with pytest.raises(XpucError, match="INVALID_ARGUMENT"):
        context.loader.create("zeMemAllocHost", context.handle, description, 4, 64)


def test_wrong_argument_size_is_rejected(device):
    [kernel] = device.build([square()])
    with pytest.raises(XpucError, match="INVALID_KERNEL_ARGUMENT_SIZE"):
        kernel.loader.call("zeKernelSetArgumentValue", kernel.handle, 0, 4, ctypes.byref(ctypes.c_int32()))


def test_group_size_must_be_the_modules(device):
    with pytest.raises(XpucError, match="INVALID_GROUP_SIZE_DIMENSION"):
        device.build([replace(kernels.affine("kernel", 64), group_size=32)])
