import json
import subprocess
import sys

import pytest

from tests.helpers import level_zero

# Allocators and drivers keep pools, which move a little. These do not grow with the counts, so in the full
# run they leave no room for a block of the heap a call, or for a mapping or a file a load.
LIMITS = {
    "resident bytes": 8 * 2**20,
    "heap bytes": 2**20,
    "Python blocks": 1000,
    "mappings": 16,
    "files": 0,
    "threads": 0,
    "resources": 0,
    "handles": 0,
}


@pytest.mark.parametrize("device", ["level_zero", "vulkan", "cpu"])
@pytest.mark.parametrize(("calls", "cycles"), [(1000, 6), pytest.param(100_000, 500, marks=pytest.mark.slow)])
def test_calls_and_loads_leak_nothing(ledger, small, tmp_path, device, calls, cycles):
    paths = [tmp_path / "ledger.xpu", tmp_path / "small.xpu"]
    ledger.save(paths[0])
    small.save(paths[1], external_weights=True)
    command = [sys.executable, "-m", "tests.runtime.endurance.leaks", *paths, device, str(calls), str(cycles)]
    done = subprocess.run(command, cwd=level_zero.ROOT, env=level_zero.environment(), capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    for work, grown in json.loads(done.stdout).items():
        assert all(grown[name] <= limit for name, limit in LIMITS.items()), (work, grown)
