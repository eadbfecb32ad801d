"""Python's cost per call: a one-kernel model, against replaying its recording straight on the driver."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import xpuc
from benchmarks.timing import median_times, print_row
from xpuc.format.dtypes import Array, as_bytes
from xpuc.format.manifest import MAIN
from xpuc.runtime.devices import default_devices
from xpuc.runtime.execution.recorder import Plan


def _replay(plan: Plan, x: Array, y: Array) -> Callable[[], None]:
    """The device `cpu` works in the caller's arrays, and the others copy them."""
    [recording], [upload], [(*_, download)] = (
        plan.first.submissions._recordings,
        plan.uploads,
        plan.first.downloads,
    )
    if not (upload and download):
        return partial(recording.run, [as_bytes(x)], [as_bytes(y)])
    addresses = x.ctypes.data, y.ctypes.data

    def replay() -> None:
        upload.address, download.address = addresses
        recording.run([], [])

    return replay


def run() -> None:
    print("A ReLU of 16 floats, in microseconds. The driver's own time includes any transfers.\n")
    print_row("Device", "Driver", "Over it, NumPy", "Over it, torch", header=True)
    tensor = torch.linspace(-1, 1, 16)
    artifact, x = xpuc.compile(torch.nn.ReLU(), (tensor,)), tensor.numpy()
    for device in default_devices([]):
        with xpuc.load_compiled(artifact, device.name) as model:
            y = torch.empty(16).numpy()
            replay = _replay(model._executor.plan(MAIN, (x.shape,)), x, y)
            replay()
            assert all(np.array_equal(each, tensor.relu()) for each in (y, model(x), model(tensor)))
            own, *calls = median_times(
                [replay, partial(model, x), partial(model, tensor)], rounds=5, repeats=2000
            )
        print_row(device, f"{1e3 * own:.1f}", *(f"{1e3 * (each - own):.1f}" for each in calls))
