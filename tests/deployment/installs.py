"""The environments that `.ci/check-installs` makes, each used as a user would use it.

| Name | Python | From | Extras |
|---|---|---|---|
| all | the project's | git URL | all |
| cpu | 3.10 | wheel | cpu |
| plain | 3.12 | wheel | |
| oldest | 3.10 | git URL | none, and the oldest dependencies that are admitted |
"""

import json
import os
import subprocess
import sys
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import level_zero

HERE = Path(__file__).parent
WORK = Path(os.environ["XPUC_TEST_INSTALLS"])
SOURCE = WORK / "source"
MODELS = WORK / "models"

TYPED_PROGRAM = """
import xpuc

artifact = xpuc.compile("model.pt2", targets=["cpu"])
reveal_type(artifact)
reveal_type(xpuc.load_compiled(artifact))
xpuc.load_compiled("model.xpu", device=0)
"""


def execute(program, *arguments, status=0, folder=MODELS, environment=None):
    environment = environment or level_zero.plain_environment()
    done = subprocess.run([program, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def python(install):
    return WORK / install / "bin" / "python"


def xpuc(install, line, status=0):
    return execute(WORK / install / "bin" / "xpuc", *line.split(), status=status)


def distributions(install):
    """All but what a new environment has."""
    (folder,) = (WORK / install).glob("lib/python3.*/site-packages")
    found = {each.name.lower(): each for each in metadata.distributions(path=[str(folder)])}
    return {name: each for name, each in found.items() if name not in ("pip", "setuptools")}


def megabytes(install):
    files = {file.locate().resolve() for each in distributions(install).values() for file in each.files}
    return sum(file.stat().st_size for file in files if file.is_file()) / 1e6


def package_files():
    return set(execute("git", "ls-files", "xpuc", folder=SOURCE).stdout.splitlines())


@pytest.fixture(scope="module", autouse=True)
def models():
    MODELS.mkdir(exist_ok=True)
    execute(python("all"), HERE / "make_artifacts.py")
    xpuc("all", "compile model.pt2")
    xpuc("all", "compile writer --target cpu")


def test_the_wheel_holds_the_package_and_nothing_else():
    (path,) = WORK.glob("dist/*.whl")
    with zipfile.ZipFile(path) as wheel:
        names = set(wheel.namelist())
    described = {name for name in names if ".dist-info/" in name}
    assert names - described == package_files()
    assert "xpuc/py.typed" in names and any(name.endswith("/LICENSE") for name in described)


def test_the_source_distribution_adds_only_what_builds_it():
    (path,) = WORK.glob("dist/*.tar.gz")
    with tarfile.open(path) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    written = {name for name in names if not name.startswith("xpuc.egg-info/")} - {"PKG-INFO", "setup.cfg"}
    assert written == package_files() | {"LICENSE", "MANIFEST.in", "README.md", "pyproject.toml"}


def test_the_git_url_installs_what_the_wheel_does():
    def contents(install):
        files = distributions(install)["xpuc"].files
        wanted = [file for file in files if file.parts[0] == "xpuc" or file.name == "METADATA"]
        return {str(file): file.read_binary() for file in wanted if file.suffix != ".pyc"}

    assert contents("oldest") == contents("plain")


def test_the_plain_install_is_small():
    print({install: f"{megabytes(install):.0f} MB" for install in ("plain", "cpu", "all")})
    of_rich = {"markdown-it-py", "mdurl", "pygments", "rich"}
    assert distributions("plain").keys() == {"click", "ml_dtypes", "msgspec", "numpy", "xpuc", *of_rich}
    assert megabytes("plain") < 100
    assert not {"torch", "torch-mlir", "torch_mlir"} & distributions("cpu").keys()


@pytest.mark.parametrize(
    ("install", "device"), [("all", "cpu"), ("cpu", "cpu"), ("plain", "vulkan"), ("oldest", "vulkan")]
)
def test_artifacts_give_eagers_results(install, device):
    execute(python(install), HERE / "run_artifacts.py", device)
    xpuc(install, f"run model.xpu x.npy -o {install}.npz")
    (logits,) = np.load(MODELS / f"{install}.npz").values()
    np.testing.assert_allclose(logits, np.load(MODELS / "expected.npz")["logits"], atol=1e-5)


@pytest.mark.parametrize("install", ["plain", "oldest"])
def test_artifacts_run_through_level_zero(install):
    execute(python(install), HERE / "run_artifacts.py", "level_zero", environment=level_zero.environment())


def test_the_first_releases_files_run_with_the_oldest_dependencies():
    released = SOURCE / "tests" / "released"
    execute(python("oldest"), released / "replay.py", released / "0.1.0", "vulkan", "vulkan")


def test_all_verifies_and_generates_text():
    xpuc("all", "verify model.xpu model.pt2")
    done = execute(WORK / "all/bin/xpuc", "generate", "writer.xpu", "b c", "--max-new-tokens", "4")
    assert done.stdout.strip() == (MODELS / "expected.txt").read_text()


@pytest.mark.parametrize("install", ["plain", "oldest"])
def test_the_other_commands_need_no_extra(install):
    assert "vulkan:0" in xpuc(install, "devices").stdout
    assert "torch absent" in xpuc(install, "doctor").stdout
    assert "dg2" in xpuc(install, "targets a770").stdout
    assert json.loads(xpuc(install, "inspect model.xpu --json").stdout)
    assert json.loads(xpuc(install, "bench model.xpu --calls 2 --json").stdout)
    xpuc(install, f"inspect model.xpu --html {install}.html")
    assert "<style" in (MODELS / f"{install}.html").read_text()


@pytest.mark.parametrize(
    ("install", "line", "extra"),
    [
        ("plain", "compile model.pt2 -o other.xpu", "compile"),
        ("plain", "verify model.xpu model.pt2", "compile"),
        ("plain", "opt", "compile"),
        ("plain", "doctor --self-test", "compile"),
        ("plain", "run model.xpu x.npy --device cpu", "cpu"),
        ("plain", "run model.xpu x.npy --device emulator:dg2", "emulator"),
        ("cpu", "generate writer.xpu b", "generate"),
    ],
)
def test_a_command_names_the_extra_that_it_lacks(install, line, extra):
    message = xpuc(install, line, status=1).stderr
    assert f"the extra `{extra}`" in message and "Traceback" not in message


def test_the_runtimes_own_tests_pass_with_the_oldest_dependencies():
    """Those that need no PyTorch."""
    files = ["tests/runtime/test_execution.py", "tests/format/test_quantized_form.py", "tests/targets"]
    execute(python("oldest"), "-m", "pytest", *files, folder=SOURCE)


def mypy(*arguments, status=0):
    options = ["--python-executable", python("plain"), "--cache-dir", WORK / "mypy", "--strict"]
    return execute(sys.executable, "-m", "mypy", *options, *arguments, status=status).stdout


def test_a_users_type_checker_sees_the_types():
    lines = mypy("-c", TYPED_PROGRAM, status=1).splitlines()
    assert lines[0].endswith('.Artifact"') and lines[1].endswith('.CompiledModel"')
    assert '"device"' in lines[2] and lines[3].startswith("Found 1 error")
