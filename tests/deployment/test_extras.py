"""What a user is told when the installation lacks something, or has another PyTorch."""

import sys
from pathlib import Path

import pytest
import torch

import xpuc
from xpuc.support.errors import warn_once
from xpuc.support.extras import TORCH_RELEASES

ROOT = Path(__file__).resolve().parents[2]


def compile_relu():
    return xpuc.compile(torch.nn.ReLU(), (torch.ones(2),), targets=["cpu"])


@pytest.fixture
def torch_version(monkeypatch):
    compile_relu()
    warn_once.cache_clear()
    return lambda version: monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))


def test_the_supported_releases_are_those_that_the_extra_admits():
    major, minor = TORCH_RELEASES[-1].split(".")
    assert f'"torch>={TORCH_RELEASES[0]},<{major}.{int(minor) + 1}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(("version", "warnings"), [("2.14.0+xpu", 0), ("2.1.2", 1), ("2.130.0.dev1", 1)])
def test_another_torch_gets_one_warning(torch_version, caplog, version, warnings):
    torch_version(version)
    compile_relu()
    compile_relu()
    assert caplog.text.count(f"supports PyTorch 2.13 and 2.14, but {version} is installed") == warnings


def test_a_torch_that_the_compiler_cannot_be_imported_with_is_named(torch_version, monkeypatch):
    monkeypatch.delattr("xpuc.compiler.frontend.Source")
    with pytest.raises(ImportError):
        compile_relu()
    torch_version("2.4.1")
    with pytest.raises(xpuc.XpucError, match=r"but 2\.4\.1 is installed: .*\nhint: .*the extra `compile`"):
        compile_relu()


def test_a_hugging_face_model_names_its_extra(monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.delitem(sys.modules, "xpuc.compiler.loading.hugging_face.model", raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(xpuc.XpucError, match=r"needs transformers.*\nhint: .*the extra `hub`"):
        xpuc.compile(tmp_path)
