"""Loads ARTIFACT's variant TARGET on a Level Zero GPU, calls it, and prints what the driver accepted.

It is for a simulated device, where nothing executes, so it looks at no result. The target is forced, since
the matrix unit cannot pass its known-answer test there.
"""

import json
import sys
from collections import Counter

import numpy as np

import xpuc
from xpuc.runtime.devices import named_devices
from xpuc.runtime.drivers.level_zero import abi
from xpuc.runtime.drivers.level_zero.loader import Loader
from xpuc.runtime.selection import best_target

accepted, refused, spills = [], [], []
attempt = Loader.attempt


def watched(loader, function, *arguments):
    result = attempt(loader, function, *arguments)
    if function == "zeModuleCreate":
        function += " native" if arguments[2].format == abi.ZE_MODULE_FORMAT_NATIVE else " SPIR-V"
    if function == "zeKernelGetProperties":
        spills.append(arguments[1].spillMemSize)
    (refused if result else accepted).append(function)
    return result


Loader.attempt = watched
with xpuc.load_compiled(sys.argv[1], device="xpu", target=sys.argv[2]) as model:
    model(**{spec.name: np.zeros(spec.shape, spec.dtype) for spec in model.signature.inputs})
info = named_devices("xpu")[0].info
report = {
    "device": info.name,
    "driver": info.driver_version,
    "best_target": best_target(info),
    "limits": ["float64" in info.features, info.max_group_size, info.local_memory],
    "subgroup_sizes": sorted(info.subgroup_sizes),
    "accepted": Counter(accepted),
    # A simulated device refuses this one, which is only a request.
    "refused": sorted(set(refused) - {"zeContextMakeMemoryResident"}),
    "spilling_kernels": sum(map(bool, spills)),
}
print(json.dumps(report))
