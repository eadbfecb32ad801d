"""The two kernels of a GEMM whose rows range widely, and tuning on a matrix unit."""

import json

import pytest
import torch
from torch import nn
from torch.export import Dim

import xpuc
from tests.helpers.emulator import require_emulator, with_assembly
from tests.helpers.tiles import launched
from tests.helpers.vulkan import command_with_matrices
from tests.helpers.xmx import assert_on_xmx, integers, with_integers
from xpuc.format.sizes import evaluate
from xpuc.targets.tuning import write_tuning

ROWS = ({0: Dim("rows", max=4096)},)
FEW, MANY = 192, 193


class Layers(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(32, 24), nn.ReLU(), nn.Linear(24, 8))


def layers():
    torch.manual_seed(0)
    return with_integers(Layers())


@pytest.fixture(scope="module", params=["bmg", pytest.param("dg2", marks=pytest.mark.slow)])
def artifact(request):
    further = [[integers(rows, 32)] for rows in (1, FEW, MANY, 300, 2)]
    return assert_on_xmx(
        layers(), [integers(9, 32)], request.param, further_inputs=further, dynamic_shapes=ROWS
    )


def running(variant, rows):
    launches = variant.programs["main"].launches
    return [
        variant.kernels[each.kernel].module for each in launches if evaluate(each.groups[0], {"rows": rows})
    ]


def test_a_call_launches_one_of_the_two_kernels(artifact):
    (variant,) = artifact.manifest.variants
    few, many = running(variant, FEW), running(variant, MANY)
    assert len(few) == len(many) == 2 and len(launched(variant)) == len({*few, *many}) == 4


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("rows", [MANY, FEW])
def test_verify_follows_the_kernels_that_ran(artifact, rows, cli):
    (variant,) = artifact.manifest.variants
    artifact.save("model.xpu")
    torch.save(layers().state_dict(), "model.pt")
    line = "verify model.xpu model.pt --model tests.compiler.codegen.xmx.test_tuning:layers"
    line += f" --input {rows}x32 --device emulator:{variant.target}"
    assert json.loads(cli(f"{line} --json").stdout)["ok"]
    for module in running(variant, rows):
        kernel = next(each for each in variant.kernels if each.module == module)
        with_assembly(artifact, kernel, with_the_wrong_type).save("model.xpu")
        assert module in cli(line, status=1).output.partition("the first kernel that diverges")[2]


def with_the_wrong_type(lines):
    return [line.replace(":hf", ":bf") if "dpas" in line else line for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["dg2", "bmg"])
def test_a_tunable_artifact_offers_xmx_tiles_and_a_tuning_file_picks_one(target, tmp_path):
    require_emulator()
    model, x = with_integers(nn.Linear(96, 80)), integers(70, 96)
    trials = xpuc.compile(model, (x,), targets=[target], tunable=True).manifest.variants[0].trials
    assert len({trial.tile for trial in trials}) == len(trials) > 3
    assert all(trial.kernel.schedule == f"GEMM {trial.tile}, matrix unit" for trial in trials)
    last = trials[-1]
    write_tuning(tmp_path / "tuning.json", {last.problem: {target: last.tile}})
    (variant,) = assert_on_xmx(model, [x], target, tuning=tmp_path / "tuning.json").manifest.variants
    assert [kernel.schedule for kernel in launched(variant)] == [last.kernel.schedule]


@pytest.mark.slow
def test_profile_and_tune_take_the_kernel_that_runs(tmp_path):
    """The emulator has no clock, so this is on lavapipe."""

    def command(name, rows):
        return json.loads(command_with_matrices(tmp_path, name, "model.xpu", f"--size=rows={rows}", "--json"))

    model, options = nn.Linear(32, 24).half(), {"dynamic_shapes": ROWS, "targets": ["vulkan-lavapipe"]}
    xpuc.compile(model, (integers(9, 32),), tunable=True, **options).save(tmp_path / "model.xpu")
    for rows in FEW, MANY:
        (launch,) = command("profile", rows)["launches"]
        assert launch["flops"] == rows * 24 * (2 * 32 + 1)
    (few,), (many,) = command("tune", FEW), command("tune", MANY)
    assert many["problem"] == few["problem"] + " many rows"
    tuned = xpuc.compile(model, (integers(9, 32),), tuning=tmp_path / "model.tuning.json", **options)
    assert [kernel.schedule for kernel in launched(tuned.manifest.variants[0])] == [
        f"GEMM {min(each['seconds'], key=each['seconds'].get)}, matrix unit" for each in (few, many)
    ]
