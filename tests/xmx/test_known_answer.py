"""The first use of a matrix unit. The test driver presents an Arc A770, and has no built-in of its own."""

import logging
from dataclasses import replace

import pytest
import torch

import xpuc
from tests.support import xmx
from tests.support.eager import assert_same
from tests.support.level_zero import controls, require_test_driver
from xpuc.runtime import probes
from xpuc.runtime.drivers.level_zero.abi import Result
from xpuc.runtime.errors import warn_once

torch.manual_seed(0)
MODEL, INPUT = torch.nn.Linear(32, 8).requires_grad_(False), torch.randn(4, 32)


@pytest.fixture(scope="module")
def artifact():
    return xpuc.compile(MODEL, (INPUT,), targets=["intel-gpu", "dg2"], precision="fp16")


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """The probes that have run, in a process that has seen none before."""
    require_test_driver()
    warn_once.cache_clear()
    monkeypatch.setattr(probes, "_verdicts", {})
    seen, run = [], probes._run
    monkeypatch.setattr(probes, "_run", lambda *arguments: seen.append(arguments) or run(*arguments))
    return seen


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def load_twice(artifact):
    """The target that is chosen, once the model has given the right answer on it."""
    for _ in range(2):
        with xpuc.load_compiled(artifact, device="xpu") as run:
            assert_same(run(INPUT), MODEL(INPUT), tolerance=4e-3)
    return run.target


def only_dg2(artifact, **changes):
    variant = replace(artifact.manifest.variants[1], **changes)
    return replace(artifact, manifest=replace(artifact.manifest, variants=(variant,)))


def test_a_right_built_in_is_tested_once_and_used(artifact, runs, caplog, tmp_path):
    xmx.with_software_builtin(artifact).save(tmp_path / "model.xpu")
    assert load_twice(tmp_path / "model.xpu") == "dg2"
    assert len(runs) == 1 and not warnings(caplog)


def test_a_wrong_built_in_gives_the_portable_variant_and_one_warning(artifact, runs, caplog):
    assert load_twice(xmx.with_software_builtin(artifact, wrong=True)) == "intel-gpu"
    (warning,) = warnings(caplog)
    assert "of a float16 product are wrong" in warning and "variant intel-gpu" in warning
    assert len(runs) == 1


def test_an_unresolved_built_in_gives_the_portable_variant_and_one_warning(artifact, runs, caplog):
    assert load_twice(xmx.without_native_code(artifact)) == "intel-gpu"
    (warning,) = warnings(caplog)
    assert "the float16 test does not run: cannot build kernel dg2/" in warning
    assert len(runs) == 2


def test_a_lack_of_memory_is_not_held_against_the_next_load(artifact, caplog):
    linked = xmx.with_software_builtin(artifact)
    controls().test_driver_fail_once(b"zeMemAllocDevice", Result.ERROR_OUT_OF_DEVICE_MEMORY)
    with xpuc.load_compiled(linked, device="xpu") as run:
        assert run.target == "intel-gpu"
    assert "out of memory" in warnings(caplog)[0]
    assert load_twice(linked) == "dg2"


def test_a_wrong_built_in_is_an_error_if_there_is_no_other_choice(artifact):
    wrong = xmx.with_software_builtin(artifact, wrong=True)
    with pytest.raises(xpuc.XpucError, match=r"(?s)product are wrong.*leave out the target"):
        xpuc.load_compiled(wrong, device="xpu", target="dg2")
    with pytest.raises(xpuc.XpucError, match=r"(?s)product are wrong.*--target intel-gpu"):
        xpuc.load_compiled(only_dg2(wrong), device="xpu")


def test_a_device_that_computes_nothing_is_not_refused_for_its_matrix_unit(artifact, caplog):
    """As Intel's simulated devices do. Here the probe's launches are taken away instead."""
    linked = xmx.with_software_builtin(artifact)
    (probe,) = linked.manifest.variants[1].probes
    idle = replace(probe, program=replace(probe.program, launches=()))
    with xpuc.load_compiled(only_dg2(linked, probes=(idle,)), device="xpu", target="dg2") as run:
        assert run.target == "dg2"
    (warning,) = warnings(caplog)
    assert "even a plain copy is wrong" in warning and "DO NOT TRUST" in warning


def test_the_16_wide_bfloat16_probe_passes(runs):
    artifact = xpuc.compile(MODEL, (INPUT,), targets=["bmg"], precision="bf16")
    with xpuc.load_compiled(xmx.for_any_device(artifact), device="cpu", target="bmg") as run:
        assert_same(run(INPUT), MODEL(INPUT), tolerance=3e-2)
    assert [probe.dtype for *_, probe in runs] == ["bfloat16"]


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
