"""Real kernels on a real device, for shapes that never settle."""

import os
from pathlib import Path

import numpy as np
import torch

from tests.helpers.eager import compile_checked, load


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def test_memory_stays_bounded_over_thousands_of_shapes():
    sizes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("columns")}
    artifact = compile_checked(lambda x: x.sum(1), torch.ones(2, 3), targets=["cpu"], dynamic_shapes=[sizes])
    ones = np.ones((40, 50), np.float32)
    with load(artifact, "cpu") as run:
        for rows in range(1, 41):
            if rows == 10:
                settled = resident_bytes()
            for columns in range(1, 51):
                assert run(ones[:rows, :columns]).tolist() == [columns] * rows
        assert resident_bytes() - settled < 2 * 2**20
        assert run(np.ones((3, 2**20), np.float32)).tolist() == [2**20] * 3
