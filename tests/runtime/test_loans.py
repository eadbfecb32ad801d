"""Kernels on the CPU device work in the caller's arrays."""

import numpy as np
import pytest
import torch
from torch.export import Dim

from tests.helpers.eager import compile_checked, load
from xpuc.runtime.drivers.opencl.device import OpenCLBuffer
from xpuc.runtime.execution import loans


def model(x):
    return (x.softmax(0) @ x.T).softmax(0).sum(1), x.cumsum(1)


@pytest.fixture(scope="module")
def artifact():
    return compile_checked(model, torch.randn(5, 32), dynamic_shapes=[{0: Dim("rows")}], targets=["cpu"])


def test_only_an_input_that_is_not_aligned_is_copied(artifact, monkeypatch):
    written, write, room = [], OpenCLBuffer.write, torch.randn(200)
    with load(artifact, "cpu") as run:
        monkeypatch.setattr(
            OpenCLBuffer, "write", lambda self, data: written.append(data) or write(self, data)
        )
        for start, copies in [(0, 0), (1, 1), (16, 1)]:
            x = room[start : start + 160].view(5, 32)
            torch.testing.assert_close(run(x), model(x))
            assert len(written) == copies


def test_inputs_and_earlier_results_stay_as_they_were(artifact, monkeypatch):
    monkeypatch.setattr(loans, "_LARGE", 1)
    inputs = [torch.randn(rows, 32) for rows in (5, 5, 300, 1, 5)]
    arrays = [x.clone().numpy() for x in inputs]
    with load(artifact, "cpu") as run:
        results = list(map(run, arrays))
    for x, array, actual in zip(inputs, arrays, results, strict=True):
        assert np.array_equal(array, x.numpy())
        torch.testing.assert_close(tuple(map(torch.from_numpy, actual)), model(x))
