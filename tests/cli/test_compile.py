"""From an exported file to results, with the real compiler and the CPU device."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import xpuc
from tests.runtime.models import affine


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10, 8)
        self.head = torch.nn.Linear(8, 3)

    def forward(self, ids, bias):
        return {"logits": self.head(self.table(ids)) + bias}


INPUTS = torch.tensor([1, 9, 4]), torch.tensor([0.5, -1, 2])


@pytest.fixture
def model(cli):
    torch.manual_seed(0)
    module = Classifier().eval()
    torch.export.save(torch.export.export(module, INPUTS), "model.pt")
    return module


def test_a_process_without_torch_runs_what_a_bare_compile_wrote(cli, model):
    result = cli("compile model.pt")
    stages = [line.partition(" s] ")[2] for line in result.stderr.splitlines()]
    assert stages[:2] == ["import PyTorch", "read"] and "generate cpu" in stages and stages[-1] == "save"
    assert result.stdout.startswith("wrote      model.xpu")
    assert "(ids: int64[3], bias: float32[3]) -> {'logits': float32[3, 3]}" in result.stdout

    np.savez("in.npz", ids=INPUTS[0].numpy(), bias=INPUTS[1].numpy())
    code = "import sys; sys.modules.update(torch=None, torch_mlir=None); import xpuc.__main__"
    arguments = ["run", "model.xpu", "in.npz", "-o", "out.npy", "--device", "cpu"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    torch.testing.assert_close(torch.from_numpy(np.load("out.npy")), model(*INPUTS)["logits"])


def test_the_options_reach_the_compiler(cli, model):
    cli(
        "compile model.pt -o half.xpu --target vulkan --target cpu "
        "--precision fp16 --external-weights --dump-ir ir"
    )
    summary = json.loads(cli("inspect half.xpu --json").stdout)
    assert {variant["target"] for variant in summary["variants"]} == {"vulkan", "cpu"}
    assert summary["options"]["precision"] == "fp16"
    assert Path("half.xpu.safetensors").exists() and list(Path("ir").rglob("*.mlir"))
    with xpuc.load_compiled("half.xpu", "cpu") as run:
        torch.testing.assert_close(run(*INPUTS), model(*INPUTS), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("files", "given", "hint"),
    [
        (["m.onnx.data"], "m.onnx.data", "give m.onnx, and keep"),
        (["m.onnx_data_1"], "m.onnx_data_1", "give m.onnx, and keep"),
        (["f/model.onnx"], "f", "give f/model.onnx"),
        (
            ["f/config.json", "f/onnx/a.onnx", "f/onnx/b.onnx"],
            "f",
            "give one of f/onnx/a.onnx, f/onnx/b.onnx",
        ),
        (["f/m-00001-of-00002.gguf", "f/m-00002-of-00002.gguf"], "f", "give f/m-00001-of-00002.gguf\n"),
    ],
)
def test_what_lies_near_a_model_points_to_it(cli, files, given, hint):
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"\x80\x02")
    assert hint in cli(f"compile {given}", status=1).output.replace("\\", "/")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("none.pt", "none.pt does not exist"),
        (".", "a directory with no config.json"),
        ("model.pt -o model.pt", "would overwrite the input model.pt"),
        ("model.xpu", "would overwrite the input model.xpu"),
        ("model.pt --tuning model.xpu", "would overwrite the input model.xpu"),
        ("model.pt -o no/model.xpu", "there is no folder"),
        ("model.pt --target tpu", "unknown target 'tpu'"),
        ("model.pt --precision fp7", "fp7"),
        ("model.pt", "model.pt"),
    ],
)
def test_a_failed_compile_changes_no_file(cli, line, message):
    files = {"model.pt": "not a model", "model.xpu": "an earlier artifact"}
    for name, text in files.items():
        Path(name).write_text(text)
    result = cli(f"compile {line}", status=1)
    assert message in result.stderr.partition("error: ")[2] and "--debug" not in result.stderr
    assert {file.name: file.read_text() for file in Path().iterdir()} == files


def test_a_file_that_is_no_model_is_refused_without_pytorch(cli, model):
    files = {
        "page.pt": b"<!DOCTYPE html>",
        "pointer.pt": b"version https://git-lfs.github.com/spec/v1",
        "cut.pt": Path("model.pt").read_bytes()[:500],
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    affine().save("model.xpu")
    lines = [*(f"compile {name}" for name in (*files, "none.pt", "owner/name")), "verify model.xpu page.pt"]
    code = (
        "import sys, xpuc.cli\n"
        "for line in sys.argv[1:]: xpuc.cli.main(line.split(), standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", code, *lines], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    errors = result.stderr.split("error: ")[1:]
    expected = ["HTML page", "LFS pointer", "cut short", "does not exist", "hf:owner/name", "HTML page"]
    assert all(words in error for words, error in zip(expected, errors, strict=True))


def test_the_summary_says_how_to_reach_xmx(cli):
    def summary(model, options):
        torch.export.save(torch.export.export(model, (torch.ones(32, 32),)), "model.pt2")
        return cli(f"compile model.pt2 {options}").stdout

    linear = torch.nn.Linear(32, 32)
    note, hint = summary(linear, "--target cpu --target dg2 --target mtl").splitlines()[-2:]
    assert note.startswith("note: no kernel uses XMX on dg2,") and "--precision fp16" in hint
    assert "XMX" not in summary(linear, "--target dg2 --precision fp16")
    assert "XMX" not in summary(linear, "--target mtl")
    assert "XMX" not in summary(torch.nn.ReLU(), "--target dg2")
