"""Imports go one way, and the runtime stays light."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from inspect import ismodule
from pathlib import Path

import pytest

import xpuc

ROOT = Path(xpuc.__file__).parent
LAYERS = [
    "support",
    "targets",
    "format",
    "runtime",
    "pipelines",
    "serving",
    "ir",
    "passes",
    "compiler",
    "tools",
    "torch",
    "cli",
]

WITHOUT_COMPILER = "import sys; sys.modules.update(torch=None, torch_mlir=None, sympy=None)"


def imports_of(layer):
    for file in (ROOT / layer).rglob("*.py"):
        package = ".".join(file.parent.relative_to(ROOT.parent).parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)


def python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT.parent)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_imports_only_those_below_it(layer):
    allowed = {"version", *LAYERS[: LAYERS.index(layer) + 1]}
    ours = [name for name in imports_of(layer) if name.split(".")[0] == "xpuc"]
    assert [name for name in ours if name.removeprefix("xpuc.").split(".")[0] not in allowed] == []


def test_the_runtime_needs_only_the_plain_install():
    packages = {name.split(".")[0] for layer in LAYERS[: LAYERS.index("ir")] for name in imports_of(layer)}
    for_text = {"huggingface_hub", "jinja2", "llguidance", "sentencepiece", "tokenizers"}
    optional = {*for_text, "PIL", "prometheus_client", "soundfile", "soxr", "starlette", "uvicorn"}
    assert packages - sys.stdlib_module_names == {"ml_dtypes", "msgspec", "numpy", "rich", "xpuc", *optional}
    result = python(f"import sys, xpuc.cli; assert not {optional} & sys.modules.keys()")
    assert result.returncode == 0, result.stderr


def test_importing_xpuc_and_asking_for_help_load_no_compiler():
    result = python(
        "import sys, xpuc.cli\n"
        "for command in [[], *([name] for name in xpuc.cli.main.commands)]:\n"
        "    xpuc.cli.main([*command, '--help'], standalone_mode=False)\n"
        "heavy = {'torch', 'torch_mlir', 'xpuc.compiler', 'xpuc.passes'} & sys.modules.keys()\n"
        "assert not heavy, heavy"
    )
    assert result.returncode == 0, result.stderr
    assert "Usage:" in result.stdout


@pytest.mark.parametrize("arguments", [["compile", __file__, "-o"], ["opt"]])
def test_a_missing_extra_is_named(tmp_path, arguments):
    result = python(f"{WITHOUT_COMPILER}; import xpuc.__main__", *arguments, str(tmp_path / "file"))
    assert result.returncode == 1
    assert "the extra `compile`" in result.stderr and "Traceback" not in result.stderr


def test_the_public_names():
    assert set(xpuc.__all__) == {
        "Artifact",
        "CompiledModel",
        "DeviceTensor",
        "Embedder",
        "Entry",
        "ImageGenerator",
        "LanguageModel",
        "SpeechRecognizer",
        "TrainingModel",
        "XpucError",
        "__version__",
        "compile",
        "compile_training",
        "load_compiled",
        "load_embedder",
        "load_image_generator",
        "load_language_model",
        "load_speech_recognizer",
    }
    assert all(hasattr(xpuc, name) for name in xpuc.__all__)
    visible = {name for name, value in vars(xpuc).items() if name[0] != "_" and not ismodule(value)}
    assert visible <= set(xpuc.__all__)


def test_bfloat16_is_imported_only_when_it_is_needed():
    result = python(
        "import sys, xpuc.cli; from xpuc.format.dtypes import DTYPES\n"
        "assert DTYPES['float16'].itemsize == 2 and 'ml_dtypes' not in sys.modules\n"
        "assert DTYPES['bfloat16'].name == 'bfloat16'"
    )
    assert result.returncode == 0, result.stderr
