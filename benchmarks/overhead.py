"""Python's cost per call: a one-kernel model, against replaying its recording straight on the driver."""

from functools import partial

import numpy as np
import torch

import xpuc
from benchmarks.timing import median_times, print_row
from xpuc.format.dtypes import as_bytes
from xpuc.format.manifest import MAIN
from xpuc.runtime.devices import default_devices


def run() -> None:
    print("A ReLU of 16 floats, in microseconds. The driver's own time includes both transfers.\n")
    print_row("Device", "Driver", "Over it, NumPy", "Over it, torch", header=True)
    tensor = torch.linspace(-1, 1, 16)
    artifact, x = xpuc.compile(torch.nn.ReLU(), (tensor,)), tensor.numpy()
    for device in default_devices([]):
        with xpuc.load_compiled(artifact, device.name) as model:
            y = np.empty_like(x)
            [recording] = model._executor.plan(MAIN, (x.shape,)).first.submissions._recordings
            replay = partial(recording.run, [as_bytes(x)], [as_bytes(y)])
            replay()
            assert all(np.array_equal(each, tensor.relu()) for each in (y, model(x), model(tensor)))
            own, *calls = median_times(
                [replay, partial(model, x), partial(model, tensor)], rounds=5, repeats=2000
            )
        print_row(device, f"{1e3 * own:.1f}", *(f"{1e3 * (each - own):.1f}" for each in calls))
