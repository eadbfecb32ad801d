"""The same model, options and tools give the same file, whatever else differs."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import xpuc
from tests.helpers.archives import members_of

HERE = Path(__file__).parent
EVERY_KIND = [
    "mixed",
    "native",
    "convolutions",
    "quantized",
    "training",
    "parallel_training",
    "language",
    "files",
]


def compile_in(folder, names, number, cache):
    source = folder / f"checkout {number}" / "models.py"
    source.parent.mkdir(parents=True)
    shutil.copy(HERE / "models.py", source)
    settings = {"PYTHONHASHSEED": number, "OMP_NUM_THREADS": number, "TZ": f"UTC+{number}", "TMPDIR": folder}
    settings |= {"XPUC_CACHE_DIR": cache, "PYTHONPATH": HERE.parents[2]}
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    done = subprocess.run([sys.executable, source, *names], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return sorted(folder.glob("*.xpu*"))


def compile_here(folder, names, cache):
    """In the tests' own process, which has compiled much else and need not import PyTorch again."""
    folder.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XPUC_CACHE_DIR", str(cache))
        patch.setattr(sys, "argv", ["models.py", *names])
        runpy.run_path(str(HERE / "models.py"), run_name="__main__")
    return sorted(folder.glob("*.xpu*"))


@pytest.mark.parametrize(
    ("names", "caches"),
    [(["mixed", "native"], ["warm"]), pytest.param(EVERY_KIND, ["warm", "off"], marks=pytest.mark.slow)],
)
def test_processes_folders_threads_caches_and_earlier_compiles_leave_no_trace(tmp_path, names, caches):
    first = compile_here(tmp_path / "cold", names, tmp_path / "cache")
    others = (
        compile_in(
            tmp_path / cache, names[:: (-1) ** n], n + 1, cache if cache == "off" else tmp_path / "cache"
        )
        for n, cache in enumerate(caches, 1)
    )
    assert len(first) >= len(names)
    for files in others:
        for one, other in zip(first, files, strict=True):
            if one.suffix == ".xpu":
                left, right = members_of(one), members_of(other)
                assert [name for name in left if left[name] != right.get(name)] == [], one.name
            assert one.read_bytes() == other.read_bytes()


def saved(model, inputs, path):
    xpuc.compile(model, inputs, targets=["cpu"]).save(path)
    return path.read_bytes()


def test_the_order_of_the_source_files_folders_leaves_no_trace(tmp_path):
    def model_in(folder):
        names = {"torch": torch}
        source = "class {}(torch.nn.Module):\n def forward(self, x): return {}"
        exec(compile(source.format("Half", "x / 2"), "/library/layers.py", "exec"), names)
        exec(compile(source.format("Model", "self.half_of(x) + x"), f"{folder}/model.py", "exec"), names)
        model = names["Model"]()
        model.half_of = names["Half"]()
        return model

    inputs = (torch.ones(2, dtype=torch.float64),)
    assert saved(model_in("/home"), inputs, tmp_path / "a") == saved(model_in("/srv"), inputs, tmp_path / "b")
