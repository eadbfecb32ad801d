"""The first use of a matrix unit. The emulator has one, and the test driver presents an A770 but has none."""

import logging
import re
from dataclasses import replace

import pytest
import torch

import xpuc
from tests.helpers.eager import assert_same
from tests.helpers.emulator import assembly, require_emulator, with_assembly
from tests.helpers.level_zero import require_test_driver
from xpuc.runtime import placement
from xpuc.support.errors import warn_once
from xpuc.targets.profiles import TARGETS
from xpuc.tools.emulator import driver

DEVICE = "emulator:dg2"

torch.manual_seed(0)
MODEL, INPUT = torch.nn.Linear(32, 8).requires_grad_(False), torch.randn(16, 32)


@pytest.fixture(scope="module")
def artifact():
    """Its portable variant has native binaries too, so that the emulator can fall back to it."""
    require_emulator()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TARGETS, "intel-gpu", replace(TARGETS["intel-gpu"], ocloc=TARGETS["dg2"].ocloc))
        return xpuc.compile(MODEL, (INPUT,), targets=["intel-gpu", "dg2"], precision="fp16")


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """The probes that have run, in a process that has seen none before."""
    require_test_driver()
    warn_once.cache_clear()
    monkeypatch.setattr(placement, "_verdicts", {})
    seen, run = [], placement._run_probe
    monkeypatch.setattr(placement, "_run_probe", lambda *arguments: seen.append(arguments) or run(*arguments))
    return seen


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def load_twice(artifact, device=DEVICE):
    """The target that is chosen, once the model has given the right answer on it."""
    for _ in range(2):
        with xpuc.load_compiled(artifact, device=device) as run:
            assert_same(run(INPUT), MODEL(INPUT), tolerance=4e-3)
    return run.target


def only_dg2(artifact, **changes):
    variant = replace(artifact.manifest.variants[1], **changes)
    return replace(artifact, manifest=replace(artifact.manifest, variants=(variant,)))


def with_wrong_probe(artifact):
    """One of its dpas forgets the sums so far."""
    variant = artifact.manifest.variants[1]
    kernels = [variant.kernels[launch.kernel] for launch in variant.probes[0].program.launches]

    def drop_addend(lines):
        return re.sub(r"(dpas\S* \S+ (r\d+):f) \2:f", r"\1 null:f", "\n".join(lines), count=1).splitlines()

    return with_assembly(artifact, next(each for each in kernels if each.subgroup_size), drop_addend)


def test_a_right_matrix_unit_is_tested_once_and_used(artifact, runs, caplog, tmp_path):
    artifact.save(tmp_path / "model.xpu")
    assert load_twice(tmp_path / "model.xpu") == "dg2"
    assert len(runs) == 1 and not warnings(caplog)


def test_a_wrong_matrix_unit_gives_the_portable_variant_and_one_warning(artifact, runs, caplog):
    assert load_twice(with_wrong_probe(artifact)) == "intel-gpu"
    (warning,) = warnings(caplog)
    assert "of a float16 product are wrong" in warning and "variant intel-gpu" in warning
    assert len(runs) == 1


def test_an_unresolved_built_in_gives_the_portable_variant_and_one_warning(artifact, runs, caplog):
    assert load_twice(artifact, device="xpu") == "intel-gpu"
    (warning,) = warnings(caplog)
    assert "the float16 test does not run: cannot build kernel dg2/" in warning
    assert len(runs) == 2


def test_a_lack_of_memory_is_not_held_against_the_next_load(artifact, caplog, monkeypatch):
    def fail_once(*_):
        monkeypatch.setattr(driver, "check_allocation", check)
        raise xpuc.XpucError("out of memory")

    check = driver.check_allocation
    monkeypatch.setattr(driver, "check_allocation", fail_once)
    with xpuc.load_compiled(artifact, device=DEVICE) as run:
        assert run.target == "intel-gpu"
    assert "out of memory" in warnings(caplog)[0]
    assert load_twice(artifact) == "dg2"


def test_a_failure_is_an_error_if_there_is_no_other_choice(artifact):
    with pytest.raises(xpuc.XpucError, match=r"(?s)does not run.*leave out the target"):
        xpuc.load_compiled(artifact, device="xpu", target="dg2")
    with pytest.raises(xpuc.XpucError, match=r"(?s)does not run.*--target intel-gpu"):
        xpuc.load_compiled(only_dg2(artifact), device="xpu")
    with pytest.raises(xpuc.XpucError, match=r"(?s)product are wrong.*please report it"):
        xpuc.load_compiled(only_dg2(with_wrong_probe(artifact)), device=DEVICE)


def test_a_device_that_computes_nothing_is_not_refused_for_its_matrix_unit(artifact, caplog):
    """As Intel's simulated devices do. Here the launches of the probe and the model are taken away."""
    variant = artifact.manifest.variants[1]
    (probe,) = variant.probes
    idle = replace(probe, program=replace(probe.program, instructions=()))
    programs = {"main": replace(variant.programs["main"], instructions=())}
    with xpuc.load_compiled(only_dg2(artifact, probes=(idle,), programs=programs), "xpu", "dg2") as run:
        assert run.target == "dg2"
    (warning,) = warnings(caplog)
    assert "even a plain copy is wrong" in warning and "DO NOT TRUST" in warning


def test_the_16_wide_bfloat16_probe_passes(runs):
    artifact = xpuc.compile(MODEL, (INPUT,), targets=["bmg"], precision="bf16")
    with xpuc.load_compiled(artifact, device="emulator:bmg") as run:
        assert_same(run(INPUT), MODEL(INPUT), tolerance=3e-2)
    assert [probe.dtype for *_, probe in runs] == ["bfloat16"]


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("target", ["dg2", "bmg"])
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"quantize": "w4a8"}, "i4"),
        ({"quantize": "w8a8"}, "i8"),
        ({"precision": "bf16"}, "bf16"),
        ({"precision": "fp16"}, "f16"),
    ],
    ids=["i4", "i8", "bf16", "f16"],
)
def test_each_instruction_has_its_own_probe(target, options, name, runs, caplog):
    artifact = xpuc.compile(MODEL, (INPUT,), targets=[target], **options)
    (variant,) = artifact.manifest.variants
    (probe,) = variant.probes
    (kernel,) = [
        each for launch in probe.program.launches if (each := variant.kernels[launch.kernel]).subgroup_size
    ]
    element = {"i4": ":s4", "i8": ":b ", "bf16": ":bf", "f16": ":hf"}[name]
    assert any("dpas" in line and element in line for line in assembly(artifact, kernel))
    with xpuc.load_compiled(artifact, device=f"emulator:{target}"):
        assert len(runs) == 1 and not warnings(caplog)


def test_a_variant_without_the_matrix_unit_has_no_probe(artifact):
    plain = xpuc.compile(MODEL, (INPUT,), targets=["dg2"])
    for variant in (artifact.manifest.variants[0], *plain.manifest.variants):
        assert variant.matrix is None and not variant.probes


@pytest.mark.parametrize(
    ("change", "problem"),
    [({"rows": 0}, "bad size"), ({"depth": 1000}, "overflows its buffer"), ({"buffers": ()}, "no buffer")],
)
def test_a_damaged_probe_is_refused(artifact, change, problem):
    (probe,) = artifact.manifest.variants[1].probes
    with pytest.raises(xpuc.XpucError, match=problem):
        only_dg2(artifact, probes=(replace(probe, **change),))
