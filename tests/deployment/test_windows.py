"""Windows is simulated: this shows that nothing stands in its way, not that it works."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import xpuc
from tests.helpers import level_zero
from tests.helpers.eager import TARGETS
from tests.helpers.vulkan import require_vulkan
from xpuc.runtime.drivers.opencl.driver import find_library

DEVICES = ("level_zero", "vulkan", "cpu")


def test_each_driver_runs_a_model_with_windows_names_and_no_unix_calls(tmp_path):
    require_vulkan()
    environment = level_zero.environment() | {"PYTHONPATH": str(Path(xpuc.__file__).parents[1])}
    model, x = torch.nn.Linear(4, 2), torch.randn(3, 4)
    xpuc.compile(model, (x,), targets=TARGETS).save(tmp_path / "model.xpu")
    np.save(tmp_path / "x.npy", x.numpy())
    folder = tmp_path / "Library" / "bin"
    folder.mkdir(parents=True)
    (folder / "intelocl64.dll").write_bytes(b"MZ")

    lines = ["devices", "doctor", "inspect model.xpu", "bench model.xpu --device cpu --calls 2"]
    lines += [f"run model.xpu x.npy --device {device} -o {device}.npz" for device in DEVICES]
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("as_on_windows.py"), find_library()],
        input="\n".join(lines),
        cwd=tmp_path,
        env=environment | {"XPUC_CACHE_DIR": "", "LOCALAPPDATA": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    printed = done.stdout.splitlines()
    for library in ("ze_loader.dll", "vulkan-1.dll", "OpenCL.dll", "intelocl64.dll"):
        assert f"library {library}" in printed
    assert f"folder {folder}" in printed
    assert list((tmp_path / "xpuc").rglob("*.xpuc"))
    for device in DEVICES:
        (result,) = np.load(tmp_path / f"{device}.npz").values()
        np.testing.assert_allclose(result, model(x).detach(), atol=1e-5)
