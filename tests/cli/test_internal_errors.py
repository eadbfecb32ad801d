"""A fault is put into a stage. The command in the error must bring that stage the same input again."""

import shlex
import tempfile
from pathlib import Path

import pytest
import torch

import xpuc
from xpuc.compiler import pipeline
from xpuc.compiler.codegen import cache
from xpuc.compiler.frontend import model
from xpuc.compiler.frontend.lowering import lower
from xpuc.ir.dialect import BARRIER
from xpuc.ir.verifier import InvalidModule
from xpuc.passes.order import PASSES
from xpuc.targets.tuning import write_tuning


class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).double().exp()


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Net(32, 8), (torch.ones(8, 32),))


@pytest.fixture(autouse=True)
def _awkward_folder(tmp_path, monkeypatch):
    folder = tmp_path / "it's a $folder"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))


@pytest.fixture
def repeated(cli, program):
    """Compiles, runs the command that the error gives, and returns the command's words."""

    def repeat(stage, problem="KeyError: 'planted'", **options):
        with pytest.raises(xpuc.XpucError, match=f"^internal error in {stage}: .*{problem}") as raised:
            xpuc.compile(program, **{"targets": ["cpu"], **options})
        name, *words = shlex.split(raised.value.hint.splitlines()[-1])
        assert name == "xpuc" and Path(words[1]).is_file()
        assert problem in cli(words, status=1).stderr
        return words

    return repeat


def plant(monkeypatch, owner, name, describe=lambda *_: None):
    """Gives a list of what the stage got each time."""
    seen = []

    def fail(*arguments, **_):
        seen.append(describe(*arguments))
        raise KeyError("planted")

    monkeypatch.setattr(owner, name, fail)
    return seen


@pytest.mark.parametrize("name", PASSES)
def test_any_pass(repeated, monkeypatch, name):
    seen = plant(monkeypatch, PASSES[name], "apply", lambda each, module: (each, str(module)))
    target = {"layouts": "dg2", "split-k": "vulkan-nvidia"}.get(name, "cpu")
    words = repeated(f"the pass {name}", targets=[target], fp64="demote", precision="fp16", quantize="int4")
    assert seen[-1] == seen[0] and words.count("--pass") == 1


def test_a_pass_that_needs_the_others_to_fail_gets_them_all(repeated, monkeypatch):
    modules = []
    normalize, fuse = PASSES["normalize"].apply, PASSES["fuse"].apply

    def fail_after_normalize(each, module):
        return {}["planted"] if any(module is other for other in modules) else fuse(each, module)

    monkeypatch.setattr(PASSES["normalize"], "apply", lambda *a: (modules.append(a[1]), normalize(*a)))
    monkeypatch.setattr(PASSES["fuse"], "apply", fail_after_normalize)
    assert "normalize" in repeated("the pass fuse")


@pytest.mark.parametrize(
    ("culprit", "finder"), [("normalize", "legalize-device"), ("hoist", "fuse"), ("layouts", "plan-memory")]
)
def test_each_stage_of_a_compile_ends_in_the_verifier(repeated, monkeypatch, culprit, finder):
    apply = PASSES[culprit].apply

    def misplace(each, module):
        apply(each, module)
        BARRIER.set(module.operation, True)

    monkeypatch.setattr(PASSES[culprit], "apply", misplace)
    assert culprit in repeated(f"the pass {finder}", "xpuc.barrier on builtin.module")


def test_the_front_ends_module_is_verified(repeated, monkeypatch):
    def misplace(imported, *_):
        with imported.module.context:
            BARRIER.set(imported.module.operation, True)

    monkeypatch.setattr(pipeline, "mark_wide_calls", misplace)
    repeated("the front end", "xpuc.barrier on builtin.module", precision="fp16")


def test_a_compile_checks_what_each_pass_needs(repeated, monkeypatch):
    monkeypatch.setattr(PASSES["normalize"], "apply", lambda *_: None)
    repeated("the pass split-reductions", "cannot take linalg.")


@pytest.mark.parametrize("target", ["cpu", "dg2"])
def test_code_generation(repeated, monkeypatch, tmp_path, target):
    write_tuning(tmp_path / "tiles", {"problem": {target: "tile"}})

    def describe(dispatch, profile, prefer, _span):
        return str(dispatch.function.op), profile.family, profile.fp64, prefer("problem")

    seen = plant(monkeypatch, cache, "generate", describe)
    repeated(f"code generation for {target}", targets=[target], fp64="emulate", tuning=tmp_path / "tiles")
    assert seen[1] == seen[0] and seen[0][1:] == ({"cpu": "cpu", "dg2": "gpu"}[target], False, "tile")


def test_a_kernel_beyond_the_profile(repeated, monkeypatch):
    def refuse(*_):
        raise InvalidModule("beyond its profile")

    monkeypatch.setattr(pipeline, "check_modules", refuse)
    repeated("code generation for cpu", "beyond its profile", tunable=True)


def test_decomposing(repeated, monkeypatch):
    plant(monkeypatch, model, "trace")
    assert repeated("decomposing")[0] == "compile"


@pytest.mark.parametrize(("step", "command"), [("run_upstream", "opt"), ("import_graph", "compile")])
def test_lowering_with_no_operator_to_blame(repeated, monkeypatch, step, command):
    plant(monkeypatch, lower, step)
    if step == "import_graph":
        plant(monkeypatch, xpuc.compiler.frontend.lowering.lower, step)
    monkeypatch.setattr(model, "failing_nodes", lambda *_: [])
    assert repeated("lowering to linalg", "planted")[0] == command


def test_a_disk_that_takes_no_files_does_not_hide_the_fault(program, monkeypatch):
    plant(monkeypatch, PASSES["fuse"], "apply")
    monkeypatch.setattr(tempfile, "tempdir", "absent")
    with pytest.raises(xpuc.XpucError, match="planted'\nIts input could not be saved"):
        xpuc.compile(program, targets=["cpu"])


def test_generate_gives_the_kernels_of_the_dump(cli, program):
    xpuc.compile(program, targets=["cpu"], dump_ir="ir")
    [planned], kernels = Path("ir").glob("*plan-memory.mlir"), sorted(Path("ir/cpu").iterdir())
    printed = cli(f"opt {planned} --target cpu --generate").stdout
    assert kernels and all(f"// {each.stem}\n{each.read_text()}".strip() in printed for each in kernels)
    assert "finished kernel" in cli(f"opt {kernels[0]}", status=1).stderr
    [fused] = Path("ir").glob("*fuse.mlir")
    assert "plan-memory first" in cli(f"opt {fused} --generate", status=1).stderr
