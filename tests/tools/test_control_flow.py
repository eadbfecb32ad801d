"""The tools, on programs that have more than launches."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import xpuc
from tests.helpers.faults import with_wrong_arithmetic
from tests.runtime.models import branching, counting
from xpuc.format.manifest import Buffer, If, Read, TensorSpec, Tree
from xpuc.tools.measure import timing, tune
from xpuc.tools.measure.ceilings import Ceilings


def test_inspect_lists_the_instructions(cli):
    branching().save("model.xpu")
    text = cli("inspect model.xpu").stdout
    assert "-> (float32[4], float32[n], bool) where m >= 4, n >= 0 by the data" in text and " or more" in text
    assert text.endswith(
        "intel-gpu: main\n"
        "  launch 0\n"
        "  read n: int64 from buffer 1\n"
        "  check n <= m: more than there are\n"
        "  launch 1\n"
        "  if n\n"
        "    launch 2\n"
        "    let i = 0\n"
        "    while (n % 4) + (-1 * i)\n"
        "      launch 3\n"
        "      copy 4 * n bytes from buffer 4 to buffer 2\n"
        "      let i = i + 1\n"
    )
    cli("inspect model.xpu --html page.html")
    page = Path("page.html").read_text()
    assert "<br>check n &lt;= m: more" in page and "4 * n bytes to buffer 2" in page
    assert "Memory plan" not in page


@pytest.fixture(scope="module")
def looping(tmp_path_factory):
    """A GEMM that runs as often as an input says, with a read each time, and one that never runs."""
    artifact = xpuc.compile(torch.nn.Linear(40, 48), (torch.ones(30, 40),), targets=["cpu"], tunable=True)
    [variant], signature = artifact.manifest.variants, artifact.manifest.signatures["main"]
    program, place = variant.programs["main"], len(variant.buffers)
    [gemm], read = program.launches, Read("n", place, "int64")
    instructions = (read, If(0, (gemm,)), *counting("n", replace(gemm, barrier=True), read))
    program = replace(program, instructions=instructions, inputs=(*program.inputs, place))
    arguments = Tree("dict", children=(Tree("tensor", 0), Tree("tensor", 1)), keys=("x", "n"))
    manifest = replace(
        artifact.manifest,
        signatures={
            "main": replace(
                signature, inputs=(*signature.inputs, TensorSpec("n", "int64", ())), arguments=arguments
            )
        },
        variants=(
            replace(variant, buffers=(*variant.buffers, Buffer("arena", 8)), programs={"main": program}),
        ),
    )
    folder = tmp_path_factory.mktemp("looping")
    replace(artifact, manifest=manifest).save(folder / "model.xpu")
    np.save(folder / "n.npy", np.array(3))
    return str(folder / "model.xpu"), f"n={folder / 'n.npy'}"


def test_a_profile_has_a_row_for_each_time_that_a_launch_runs(cli, looping, monkeypatch):
    monkeypatch.setattr(timing, "measure_ceilings", lambda device: Ceilings(100, 10))
    text = cli(["profile", *looping, "--device=cpu", "--json"]).stdout
    [kernel], launches = (json.loads(text)[key] for key in ("kernels", "launches"))
    assert [row["index"] for row in launches] == [1, 1, 1]
    assert (kernel["launches"], kernel["flops"]) == (3, 3 * 30 * 48 * (2 * 40 + 1))
    Path("profile.json").write_text(text)
    cli(["inspect", looping[0], "--html=page.html", "--profile=profile.json"])
    assert "in 3 launches" in Path("page.html").read_text()
    Path("profile.json").write_text(text.replace('"index": 1', '"index": 2'))
    refused = cli(["inspect", looping[0], "--html=page.html", "--profile=profile.json"], status=1)
    assert "launch 2 differs" in refused.stderr


def test_bench_and_tune_follow_the_loop(cli, looping, monkeypatch):
    monkeypatch.setattr(tune, "_WARM_UP_SECONDS", 0)
    monkeypatch.setattr(tune, "_SAMPLING_SECONDS", 0)
    report = json.loads(
        cli(["bench", *looping, "--device=cpu", "--calls=2", "--seconds=0.01", "--json"]).stdout
    )
    assert report["calls"] == 2
    [problem] = json.loads(cli(["tune", *looping, "--device=cpu", "--json", "-o", "tuning.json"]).stdout)
    assert len(problem["seconds"]) > 1 and min(problem["seconds"].values()) > 0


class Masked(torch.nn.Module):
    limit = 0

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, x):
        kept = x[x[:, 0] > self.limit]
        return self.layer(kept).tanh(), x.sum().item()


class Stricter(Masked):
    limit = 1


class Branched(Masked):
    def forward(self, x):
        return torch.cond(x.abs().sum() > 0, self.layer, torch.cos, (x,))


@pytest.fixture
def verify(cli):
    def run(model, artifact, kind, status, options="--json"):
        artifact.save("model.xpu")
        torch.save(model.state_dict(), "model.pt")
        return cli(
            f"verify model.xpu model.pt --model tests.tools.test_control_flow:{kind} --device cpu {options}",
            status,
        ).stdout

    return run


def spoiled(artifact):
    [variant] = artifact.manifest.variants
    gemm = next(each for each in variant.programs["main"].launches if "aten.linear" in each.operators)
    module = variant.kernels[gemm.kernel].module
    return with_wrong_arithmetic(artifact, variant, module), module


def test_verify_compares_what_the_data_decide_and_steps_past_a_read(verify):
    model = Masked()
    artifact = xpuc.compile(model, (torch.ones(30, 8),), targets=["cpu"])
    [call] = json.loads(verify(model, artifact, "Masked", 0))["calls"]
    assert [(each["dtype"], each["status"]) for each in call["results"]] == [
        ("float32", "ok"),
        ("float64", "ok"),
    ]
    assert "MISMATCH: eager's has the shape" in verify(model, artifact, "Stricter", 1, "")
    wrong, module = spoiled(artifact)
    finding = json.loads(verify(model, wrong, "Masked", 1))["first_kernel"]
    assert (finding["cause"], finding["kernel"]) == ("mismatch", module)


def test_verify_blames_no_kernel_behind_a_branch(verify):
    model = Branched()
    wrong, _ = spoiled(xpuc.compile(model, (torch.ones(30, 8),), targets=["cpu"]))
    finding = json.loads(verify(model, wrong, "Branched", 1))["first_kernel"]
    assert finding["cause"] == "unknown" and "a branch or a loop" in finding["reason"]
