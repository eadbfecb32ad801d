"""The C export chooses the device, the variant and the kernels' binaries as Python does."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import xpuc
from tests.helpers import level_zero
from tests.helpers.c_export import NO_DEVICE, CError, Library, link
from tests.tools.export.conftest import RELEASED
from xpuc.runtime.drivers.opencl.driver import WORKAROUNDS, find_library
from xpuc.tools.export.tables import RUNTIME_FILES

# The loader reads its variables once, so each machine takes a process.
_CHOOSING = """
import ctypes, json, sys, xpuc
from xpuc.runtime.selection import select

folder, *devices = sys.argv[1:]
manifest, library = xpuc.Artifact.load(f"{folder}/model.xpu").manifest, ctypes.CDLL(f"{folder}/libmodel.so")
library.model_device.restype = library.model_target.restype = ctypes.c_char_p
choices = []
for device in (None, *devices):
    candidate, variant = select(manifest, device, None, {})
    model = ctypes.c_void_p()
    assert not library.model_open(folder.encode(), device and device.encode(), ctypes.byref(model))
    choices.append([library.model_device(model).decode(), library.model_target(model).decode()])
    assert choices[-1] == [candidate.name, variant.target], (device, choices[-1], candidate, variant.target)
    library.model_close(model)
print(json.dumps(choices))
"""


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    """Variants that claim a matrix unit and use none, so that the test driver runs them."""
    artifact = xpuc.Artifact.load(RELEASED / "external.xpu")
    cpu, gpu, _ = artifact.manifest.variants
    claims = [("dg2", 8), ("bmg", 16)]
    others = [replace(gpu, target=name, subgroup_size=n, matrix=(8, n, 16)) for name, n in claims]
    variants = (cpu, gpu, replace(gpu, target="adl"), *others)
    folder = tmp_path_factory.mktemp("families")
    replace(artifact, manifest=replace(artifact.manifest, variants=variants)).save(folder / "model.xpu")
    return Library(folder / "model.xpu", folder)


@pytest.mark.parametrize(("build", "on_arc_a"), [("39122", "dg2"), ("26690", "dg2"), ("26689", "intel-gpu")])
def test_each_gpu_gets_its_variant_unless_its_driver_is_too_old(families, build, on_arc_a):
    environment = level_zero.environment("4626,56a0,e20b,fffd,fffe") | {"XPUC_TEST_DRIVER_BUILD": build}
    devices = [*(f"xpu:{index}" for index in range(5)), " Level_Zero ", "cpu"]
    command = [sys.executable, "-c", _CHOOSING, families.folder, *devices]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    default, *named = json.loads(done.stdout)
    assert default == ["level_zero:1", on_arc_a]
    assert [target for _, target in named[:3]] == ["adl", on_arc_a, "bmg"] and named[-1] == ["cpu", "cpu"]
    assert ("the faster variant dg2 needs a newer driver" in done.stderr) == (on_arc_a != "dg2")


def test_a_matrix_unit_must_pass_its_test(released):
    """The test driver cannot build XMX code."""
    with pytest.raises(CError, match="fails the matrix unit's test for the variant dg2") as caught:
        released("matrix").open("xpu")
    assert caught.value.code == NO_DEVICE
    with pytest.raises(
        CError, match=r"the device 'cpu' cannot run this model\n  cpu .*: the variant dg2 needs"
    ):
        released("matrix").open("cpu")


@pytest.mark.slow
@pytest.mark.parametrize("is_right", [True, False])
def test_a_wrong_product_leads_to_the_portable_variant(is_right, capfd):
    """The probe is made of plain kernels here, and computes the product or twice that."""
    level_zero.require_test_driver()
    [probe] = xpuc.Artifact.load(RELEASED / "matrix.xpu").manifest.variants[0].probes

    class Product(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.right = torch.nn.Parameter(torch.ones(probe.weight.shape, dtype=torch.half))

        def forward(self, left):
            return left.float() @ self.right.float() * (2 - is_right), left.float()

    artifact = xpuc.compile(Product(), (torch.ones(probe.rows, probe.depth).half(),), targets=["intel-gpu"])
    [plain] = artifact.manifest.variants
    probe = replace(probe, buffers=plain.buffers, init=plain.init, program=plain.programs["main"])
    variants = plain, replace(plain, target="dg2", subgroup_size=8, matrix=(8, 8, 16), probes=(probe,))
    with Library(replace(artifact, manifest=replace(artifact.manifest, variants=variants))).open(
        "xpu"
    ) as model:
        assert model.target == ("dg2" if is_right else "intel-gpu")
    assert ("elements of a float16 product are wrong; using the slower" in capfd.readouterr().err) != is_right


def test_intels_driver_takes_the_native_binaries(released, tmp_path):
    """It executes nothing. A kernel that it had to build from SPIR-V would be in the cache."""
    folder, environment = released("matrix").folder, level_zero.simulated_dg2_environment()
    root = level_zero.current_driver()
    program = link(folder, "matrix", tmp_path / "example", folder / "matrix_example.c")
    command = [*level_zero.python_with_driver(root)[:-1], program, folder, "xpu"]
    environment["XPUC_CACHE_DIR"] = str(tmp_path / "cache")
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert "ran dg2 on level_zero:0" in done.stdout and "DO NOT TRUST" in done.stderr, done.stderr
    assert not list(tmp_path.glob("cache/*/*.xpuc"))


@pytest.mark.slow
def test_intels_driver_takes_it_through_opencl(released, tmp_path):
    folder, root = released("dynamic").folder, level_zero.current_driver()
    program = link(folder, "dynamic", tmp_path / "example", folder / "dynamic_example.c")
    command = [*level_zero.python_with_driver(root)[:-1], program, folder, "opencl"]
    environment = level_zero.simulated_dg2_environment() | level_zero.opencl_variables(root)
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.startswith("ran intel-gpu on opencl:1"), done.stderr


def test_the_cpu_runtime_is_told_by_its_files():
    assert RUNTIME_FILES.keys() == WORKAROUNDS.keys()
    assert any((find_library().parent / name).exists() for name in RUNTIME_FILES.values())
