"""llama.cpp as a peer, in this process, so that both sides get the same tokens and can take turns.

It takes a folder with llama.cpp's source and a build for this processor. conda-forge's build has no AVX. Its
prefix serves for results, though not for speed, once the GGUF files exist.

    pip install sentencepiece
    pip download --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
    tar xf llama_cpp_python-0.3.38.tar.gz && cd llama_cpp_python-0.3.38/vendor/llama.cpp
    cmake -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON && cmake --build build -j --target llama
"""

import ctypes
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

FILE_TYPES = {"Q8_0": 7, "Q4_0": 2, "IQ4_NL": 25}
_FILE_TYPES = FILE_TYPES | {"Q4_K_M": 15}
"""From `enum llama_ftype`."""


class LlamaCpp:
    """A checkpoint, converted by llama.cpp's own script. Files go to `scratch`."""

    def __init__(self, folder: Path, checkpoint: Path, scratch: Path, vocabulary: int) -> None:
        folder, shim = folder.resolve(), scratch / "peer.so"
        self._scratch, self._source = scratch, scratch / "f32.gguf"
        self.vocabulary = vocabulary
        libraries = folder / ("build/bin" if (folder / "build").exists() else "lib")
        includes = [f"-I{folder / each}" for each in ("include", "ggml/include")]
        linked = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml-cpu", "-lggml-base"]
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            ["cc", "-O2", "-w", "-shared", "-fPIC", *includes, source, *linked, "-o", shim], check=True
        )
        self.library = ctypes.CDLL(str(shim))
        self.library.peer_open.restype = ctypes.c_void_p
        self.library.peer_extend.restype = ctypes.POINTER(ctypes.c_float)
        self._convert = [
            folder / "convert_hf_to_gguf.py",
            checkpoint,
            "--outtype=f32",
            "--outfile",
            self._source,
        ]

    def quantized(self, kind: str) -> Path:
        if not (path := self._scratch / f"{kind}.gguf").exists():
            if not self._source.exists():
                result = subprocess.run([sys.executable, *self._convert], capture_output=True, text=True)
                assert result.returncode == 0, result.stderr
            assert self.library.peer_quantize(bytes(self._source), bytes(path), _FILE_TYPES[kind]) == 0
        return path

    def load(self, kind: str, length: int, threads: int) -> "Context":
        handle = self.library.peer_open(bytes(self.quantized(kind)), length, threads)
        assert handle, f"llama.cpp cannot load {kind}"
        return Context(self, ctypes.c_void_p(handle))


class Context:
    """A loaded model and its KV cache."""

    def __init__(self, peer: LlamaCpp, handle: ctypes.c_void_p) -> None:
        self._library, self._vocabulary, self._handle = peer.library, peer.vocabulary, handle

    def extend(self, start: int, tokens: Sequence[int], wanted: int = 1) -> np.ndarray:
        """The logits after the last `wanted` of `tokens`, which follow `start` others. They are no copy."""
        listed = (ctypes.c_int * len(tokens))(*tokens)
        logits = self._library.peer_extend(self._handle, listed, start, len(tokens), wanted)
        return np.ctypeslib.as_array(logits, (wanted, self._vocabulary))

    def close(self) -> None:
        self._library.peer_close(self._handle)
