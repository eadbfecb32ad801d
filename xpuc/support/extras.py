"""Naming the extra that an installation lacks, and a PyTorch that the compiler was not made for."""

import sys
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

from xpuc.support.errors import XpucError, warn_once

TORCH_RELEASES = ("2.13", "2.14")
"""Those that the extra `compile` admits."""


def install_hint(extra: str) -> str:
    return f'install xpuc with the extra `{extra}`: `pip install ".[{extra}]"` in its checkout'


@contextmanager
def importing_compiler() -> Iterator[None]:
    """Another PyTorch may well work, so it gets a warning, and an error only if the import fails."""
    with _importing(
        "the compiler", "compile", ("elftools", "mpmath", "sympy", "torch", "torch_mlir", "yaml")
    ):
        try:
            yield
        except (ImportError, AttributeError) as error:
            mismatch = _torch_mismatch()
            if mismatch is None or _missing_package(error) == "torch_mlir":
                raise
            raise XpucError(f"{mismatch}: {error}", install_hint("compile")) from error
    if mismatch := _torch_mismatch():
        warn_once(f"xpuc: {mismatch}; check what it compiles with `xpuc verify`")


def importing_generation() -> AbstractContextManager[None]:
    return _importing(
        "working with text", "generate", ("jinja2", "llguidance", "sentencepiece", "tokenizers")
    )


def importing_speech() -> AbstractContextManager[None]:
    return _importing("transcribing speech", "speech", ("soundfile", "soxr"))


def importing_drawing() -> AbstractContextManager[None]:
    return _importing("writing an image", "draw", ("PIL",))


def importing_server() -> AbstractContextManager[None]:
    return _importing(
        "the server", "serve", ("anyio", "prometheus_client", "python_multipart", "starlette", "uvicorn")
    )


def importing_diffusers() -> AbstractContextManager[None]:
    return _importing("a diffusion pipeline", "diffusers", ("diffusers",))


def importing_gguf() -> AbstractContextManager[None]:
    return _importing("a GGUF file", "gguf", ("gguf", "transformers"))


def importing_onnx() -> AbstractContextManager[None]:
    return _importing("an ONNX file", "onnx", ("onnx",))


def importing_emulator() -> AbstractContextManager[None]:
    return _importing("the emulator", "emulator", ("cffi", "elftools", "yaml"))


def importing_hub() -> AbstractContextManager[None]:
    return _importing("a Hugging Face model", "hub", ("huggingface_hub", "safetensors", "transformers"))


@contextmanager
def _importing(user: str, extra: str, packages: Collection[str]) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = _missing_package(error)
        if package not in packages:
            raise
        raise XpucError(f"{user} needs {package}, which is not installed", install_hint(extra)) from error


def _missing_package(error: Exception) -> str | None:
    return (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else None


def _torch_mismatch() -> str | None:
    """None too if PyTorch has not been imported."""
    version = getattr(sys.modules.get("torch"), "__version__", None)
    if version is None or ".".join(version.split(".")[:2]) in TORCH_RELEASES:
        return None
    return f"the compiler supports PyTorch {' and '.join(TORCH_RELEASES)}, but {version} is installed"
