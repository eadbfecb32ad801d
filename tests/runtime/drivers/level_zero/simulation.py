"""Real models on Intel's own driver, which simulates a device: it builds and accepts, and executes nothing.

`make simulate` runs this module with a recent driver, for every family:

    python -m tests.runtime.drivers.level_zero.simulation DRIVER_ROOT [FAMILY]...
"""

import json
import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from unittest import mock

import xpuc
from benchmarks.models import seeded
from tests.helpers import level_zero
from xpuc.targets.intel_gpus import FAMILIES
from xpuc.targets.profiles import TARGETS

MODELS = ("resnet-50", "minilm")
# On a simulated Crescent Island, 26.27's recorder of commands aborts when it loads MiniLM's kernel with GELU.
SIMULATED = tuple(family.name for family in FAMILIES if family.name != "cri")


def compile_without_ocloc(program, targets, precision):
    """So that the driver's own compiler sees every kernel."""
    with mock.patch.dict(os.environ, PATH=""):
        return xpuc.compile(program, targets=targets, precision=precision)


def load_and_call(path, family, root):
    """What the driver accepted, checked to be everything. `root` holds an unpacked driver."""
    script = Path(__file__).with_name("load_and_call.py")
    command = [*level_zero.python_with_driver(root), script, path, family]
    environment = level_zero.simulated_environment(family) | {"XPUC_CACHE_DIR": "off"}
    # The driver writes all that it is given to a file in the working directory.
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr}"
    report = json.loads(done.stdout.splitlines()[-1])

    target = TARGETS[family]
    [variant] = [each for each in xpuc.Artifact.load(path).manifest.variants if each.target == family]
    launches = variant.init.launches + variant.programs["main"].launches
    assert report["best_target"] == family and not report["refused"], report
    assert report["limits"] == [target.fp64, target.max_group_size, target.local_memory], report
    assert target.subgroup_size in (None, *report["subgroup_sizes"]), report
    assert report["accepted"]["zeKernelCreate"] >= len({launch.kernel for launch in launches}), report
    assert report["accepted"]["zeCommandListAppendLaunchKernel"] >= len(launches), report
    return report


def main(root, *families):
    families = families or SIMULATED
    failures = 0
    for name, precision in product(MODELS, ("fp32", "fp16")):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.xpu")
            compile_without_ocloc(seeded(name).export(), families, precision).save(path)
            for family in families:
                try:
                    outcome = _summarize(load_and_call(path, family, root))
                except AssertionError as error:
                    failures, outcome = failures + 1, f"FAILED: {error}"
                print(f"{name} {precision} on {family}: {outcome}", flush=True)
    print(f"{failures} failed. Nothing was executed, so this says nothing of results or speed.")
    return 1 if failures else 0


def _summarize(report):
    accepted = report["accepted"]
    return (
        f"{report['device']}, driver {report['driver']}: {accepted['zeKernelCreate']} kernels built, "
        f"{report['spilling_kernels']} with spills, "
        f"{accepted['zeCommandListAppendLaunchKernel']} launches accepted"
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
