"""llama.cpp's GGUF files: `reader` opens one, and `config`, `blocks` and `tokenizer` make a `model`."""

from xpuc.compiler.loading.gguf.model import load_gguf

__all__ = ["load_gguf"]
