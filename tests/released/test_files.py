"""Every file that a release wrote opens, whole, and gives what it gave then."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.archives import members_of
from tests.helpers.level_zero import require_test_driver
from tests.helpers.vulkan import require_vulkan
from xpuc import Artifact
from xpuc.targets.tuning import read_tuning

HERE = Path(__file__).parent
RELEASES = sorted(file.parent for file in HERE.glob("*/tuning.json"))

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.mark.parametrize(
    ("device", "target", "require"),
    [
        ("cpu", "cpu", None),
        ("level_zero", "intel-gpu", require_test_driver),
        ("vulkan", "vulkan", require_vulkan),
    ],
)
def test_its_artifacts_and_its_checkpoint_run_without_torch(release, device, target, require):
    if require:
        require()
    command = [sys.executable, HERE / "replay.py", release, device, target]
    environment = os.environ | {"PYTHONPATH": str(HERE.parents[1])}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr


def test_saving_its_artifacts_again_loses_nothing(release, tmp_path):
    for path in release.glob("*.xpu"):
        artifact = Artifact.load(path)
        artifact.save(tmp_path / path.name, external_weights=artifact.weights_file is not None)
        before, after = members_of(path), members_of(tmp_path / path.name)
        kept = {
            name: each for name, each in before.items() if name not in ("manifest.json", "checksums.json")
        }
        assert kept.items() <= after.items(), path.name
        assert Artifact.load(tmp_path / path.name).manifest == artifact.manifest


def test_its_tuning_file_is_read(release):
    tiles = json.loads((release / "tuning.json").read_text())["tiles"]
    assert tiles and read_tuning(release / "tuning.json") == tiles
