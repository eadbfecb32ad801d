"""Results that stay on the device, and models that share one."""

import gc

import numpy as np
import pytest
import torch

import xpuc
from tests.helpers.eager import TARGETS, assert_same, compile_checked, load
from xpuc import DeviceTensor, XpucError
from xpuc.runtime.drivers.protocol import Download, Upload
from xpuc.runtime.leases import Lease


def step(x, total):
    total += x
    return {"next": x * 2, "sum": total.sum(), "none": x[:0]}


@pytest.fixture(scope="module")
def artifact():
    length = {0: torch.export.Dim("n")}
    return compile_checked(step, torch.ones(3), torch.ones(3), dynamic_shapes=(length, length))


@pytest.mark.parametrize("target", TARGETS)
def test_results_feed_another_model_without_crossing_to_the_host(artifact, target, monkeypatch):
    x, total = np.arange(1000, dtype="f4"), np.zeros(1000, "f4")
    with load(artifact, target) as first, xpuc.load_compiled(artifact, first, target) as second:
        kept = first.entry(on_device=True)
        doubled, mutated = kept(x, total)["next"], kept(x, total)["next"]
        assert isinstance(doubled, DeviceTensor) and (total == 2 * x).all()

        commands, record = [], Lease.record
        monkeypatch.setattr(Lease, "record", lambda self, each: commands.extend(each) or record(self, each))
        result = second.entry(on_device=True)(doubled, mutated)
        assert commands and not any(isinstance(each, Upload | Download) for each in commands)

        assert (np.asarray(result["next"]) == 4 * x).all() and result["none"].numpy().shape == (0,)
        assert (mutated.numpy() == 4 * x).all() and (doubled.numpy() == 2 * x).all()
        expected = step(torch.from_numpy(4 * x), torch.ones(1000))
        assert_same(first(result["next"], torch.ones(1000)), expected)


def test_a_loop_reuses_the_buffers_that_it_drops(artifact, monkeypatch):
    with load(artifact, "cpu") as run:
        call, x = run.entry(on_device=True), np.ones(4, "f4")
        for turn in range(10):
            if turn == 3:
                monkeypatch.delattr(Lease, "allocate")
            x = call(x, np.zeros(4, "f4"))["next"]
        assert x.numpy().tolist() == [1024] * 4


def test_a_tensor_lasts_as_long_as_its_model_and_a_device_as_long_as_any(artifact):
    first, ones = load(artifact, "cpu"), np.ones(2, "f4")
    second = xpuc.load_compiled(artifact, device=first)
    tensor = first.entry(on_device=True)(ones, ones.copy())["next"]
    with load(artifact, "cpu") as apart, pytest.raises(XpucError, match="loaded apart"):
        apart(tensor, ones.copy())
    with pytest.raises(XpucError, match="shares memory"):
        first(tensor, tensor)
    first.close()
    with pytest.raises(XpucError, match="its model is closed"):
        second(tensor, ones.copy())

    tensor = second.entry(on_device=True)(ones, ones.copy())["next"]
    del second
    gc.collect()
    assert tensor.numpy().tolist() == [2, 2]
    del tensor
    gc.collect()
    with pytest.raises(XpucError, match="the model is closed"):
        xpuc.load_compiled(artifact, device=first)


def test_empty_state_takes_no_room_in_the_file(tmp_path):
    class Tally(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.zeros(2**20), persistent=False)

        def forward(self, place):
            self.counts[place] = 1.5
            return self.counts.sum()

    compile_checked(Tally(), torch.tensor([0]), targets=["cpu"]).save(tmp_path / "first.xpu")
    xpuc.Artifact.load(tmp_path / "first.xpu").save(tmp_path / "again.xpu")
    assert (tmp_path / "again.xpu").stat().st_size < 2**16
    with load(tmp_path / "again.xpu", "cpu") as run:
        assert [run(np.array([place])) for place in (5, 6)] == [1.5, 3]
        run.reset()
        assert run(np.array([7])) == 1.5
