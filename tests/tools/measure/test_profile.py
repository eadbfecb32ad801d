import json
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import xpuc
from tests.helpers.level_zero import require_test_driver
from tests.helpers.vulkan import require_vulkan
from xpuc.format.sizes import evaluate
from xpuc.runtime.execution import submissions
from xpuc.tools.measure import ceilings, timing


@pytest.fixture(autouse=True)
def brief_measurements(monkeypatch):
    monkeypatch.setattr(timing, "_WARM_UP_SECONDS", 0)
    monkeypatch.setattr(ceilings, "_SECONDS", 0)
    monkeypatch.setattr(ceilings, "_GROUPS", dict.fromkeys(ceilings._GROUPS, 4))
    monkeypatch.setattr(ceilings, "_COPY_BYTES", dict.fromkeys(ceilings._COPY_BYTES, 2**16))


@pytest.mark.parametrize("device", ["cpu", "level_zero", "vulkan"])
def test_launches_lie_within_the_call(cli, classifier, device):
    require_test_driver()
    require_vulkan()
    line = ["profile", classifier, "--device", device, "--size", "n=100", "--json", "--trace", "trace.json"]
    report = json.loads(cli(line).stdout)
    launches = report["launches"]
    assert sum(row["flops"] for row in launches) == 4 * 2 * 100 * 32 * 32
    for first, second in pairwise(launches):
        assert 0 < first["time_us"] <= second["start_us"] - first["start_us"] + 1e-6
    assert report["kernels_us"] == pytest.approx(sum(row["time_us"] for row in report["kernels"]))
    assert report["kernels_us"] < report["call_us"]
    assert sum(row["launches"] for row in report["kernels"]) == len(launches) > len(report["kernels"])
    last = launches[-1]
    assert last["operators"] == ["aten.linear"] and last["bytes"] == 4 * (2 * 100 * 32 + 32 * 32)
    assert last["gflops"] == pytest.approx(last["flops"] / (last["time_us"] * 1e-6) / 1e9)
    assert last["bandwidth_share"] == pytest.approx(last["gbps"] / report["ceilings"]["gbps"])
    events = [each for each in json.loads(Path("trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert [(each["ts"], each["dur"]) for each in events] == [(r["start_us"], r["time_us"]) for r in launches]


def test_a_sliced_launch_is_one_row(cli, classifier, monkeypatch):
    require_test_driver()
    line = ["profile", classifier, "--device=level_zero", "--size", "n=500", "--json", "--calls=1"]
    whole = json.loads(cli(line).stdout)["launches"]
    monkeypatch.setitem(submissions.BUDGETS, "discrete", submissions.Budget(2**17, 2**19))
    sliced = json.loads(cli(line).stdout)["launches"]
    assert [row["index"] for row in sliced] == [row["index"] for row in whole]
    assert all(a["start_us"] + a["time_us"] <= b["start_us"] + 1e-6 for a, b in pairwise(sliced))


def test_table(cli, classifier):
    printed = cli(["profile", classifier, "--device=cpu"]).stdout
    assert "GFLOP/s in float32" in printed and "embedding" in printed


def test_the_trace_does_not_replace_the_artifact(cli, classifier):
    assert "would overwrite" in cli(["profile", classifier, "--trace", classifier], status=1).stderr


class Counted(torch.nn.Module):
    def forward(self, image, filters, heads, table, rows):
        attended = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return torch.nn.functional.conv2d(image, filters).relu(), attended, table[rows]


def test_what_is_counted():
    shapes = [(1, 3, 10, 10), (16, 3, 3, 3), (1, 2, 40, 16), (9000, 8)]
    artifact = xpuc.compile(Counted(), (*map(torch.randn, shapes), torch.arange(5)), targets=["cpu"])
    costs = {
        name: (evaluate(launch.flops, {}), evaluate(launch.nbytes, {}))
        for launch in artifact.manifest.variants[0].programs["main"].launches
        if launch.flops or "aten.index" in launch.operators
        for name in launch.operators
    }
    assert costs["aten.conv2d"][0] == pytest.approx(2 * 16 * 64 * 27, rel=0.02)
    assert costs["aten.scaled_dot_product_attention"][0] == 2 * (40 * 41 // 2) * 2 * (16 + 16)
    assert costs["aten.index"] == (0, 5 * 8 + 2 * 5 * 8 * 4)


def test_a_launch_names_only_its_own_operators():
    class Sums(torch.nn.Module):
        def forward(self, x, y):
            return x.sum(1), torch.mm(y, y)

    artifact = xpuc.compile(Sums(), (torch.randn(8, 5, 8), torch.randn(8, 8)), targets=["cpu"])
    launches = artifact.manifest.variants[0].programs["main"].launches
    assert [launch.operators for launch in launches] == [("aten.sum",), ("aten.mm",)]
