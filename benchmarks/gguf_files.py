"""GGUF files: SmolLM2's perplexity and speed against llama.cpp, and each type against int4 and int8."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import xpuc
from benchmarks.language import (
    _STEPS,
    CHECKPOINT,
    _decoded_logits,
    _decoding,
    _llama_cpp_decoding,
    _loss,
    _prose,
    _rates,
)
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.timing import print_row

KINDS = ("Q4_0", "Q4_K_M")
TYPES = ("Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q4_0", "Q3_K", "Q2_K")
_CONTEXT, _WINDOW, _WINDOWS = 640, 512, 2
_WIDTH, _LAYERS, _ROWS = 4096, 4, 64


def run(kinds: Sequence[str], llama_cpp: Path, folder: Path) -> None:
    """The perplexity is that of the artifact itself, which decodes the text a token at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    checkpoint = Path(transformers.utils.cached_file(CHECKPOINT, "config.json")).parent
    peer, threads = LlamaCpp(llama_cpp, checkpoint, folder, len(tokenizer)), _threads()
    tokens = tokenizer(_prose(), verbose=False).input_ids
    windows = [tokens[start : start + _WINDOW] for start in range(0, _WINDOW * _WINDOWS, _WINDOW)]
    print(f"CPU, {threads} threads, {_WINDOWS} windows of {_WINDOW} tokens\n")
    if not (llama_cpp / "build").exists():
        print("This llama.cpp was not built for this processor, so its speed says nothing.\n")
    titles = (
        "GGUF, MB",
        "Artifact, MB",
        "Perplexity: llama.cpp",
        "xpuc",
        "Tokens/s: llama.cpp",
        "xpuc",
        "Speed-up",
    )
    print_row("File", "`--quantize`", *titles, header=True)
    for kind in kinds:
        source = peer.quantized(kind)
        with closing(peer.load(kind, _CONTEXT, threads)) as context:
            theirs = _perplexity(lambda window: context.extend(0, window, _WINDOW)[:-1], windows)
            for quantize in None, "w8a8":
                if not (path := folder / f"{kind}-{quantize or 'as-is'}.xpu").exists():
                    xpuc.compile(source, targets=["cpu"], quantize=quantize, context_length=_CONTEXT).save(
                        path
                    )
                with xpuc.load_compiled(path, "cpu") as model:
                    ours = _perplexity(partial(_decoded_logits, model), windows)
                    sides = _llama_cpp_decoding(context, tokens), _decoding(model, tokens)
                    rates = _rates(*sides, _STEPS, rounds=2, repeats=1)
                sizes = (f"{each.stat().st_size / 1e6:.1f}" for each in (source, path))
                print_row(kind, quantize or "", *sizes, f"{theirs:.2f}", f"{ours:.2f}", *rates)


def _threads() -> int:
    return int(os.environ.get("XPUC_THREADS") or len(os.sched_getaffinity(0)))


def _perplexity(logits_of: Callable[[list[int]], np.ndarray], windows: list[list[int]]) -> float:
    return float(np.exp(np.mean([_loss(logits_of(each), each) for each in windows])))


class _Layers(torch.nn.Sequential):
    """Too large for a cache. With a `kind`, they have blocks of that type."""

    def __init__(self, kind: str | None) -> None:
        # The machine of the GPU's benchmarks loads this module, and has neither gguf nor the compiler.
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        from xpuc.compiler.frontend.coded_weights import attach
        from xpuc.compiler.loading.gguf.blocks import coded_weight

        super().__init__(*(torch.nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(_LAYERS)))
        for layer in self if kind else ():
            elements, nbytes = GGML_QUANT_SIZES[own := GGMLQuantizationType[kind]]
            # Such bytes make small normal halves, wherever a block has its scales.
            blocks = np.random.randint(4, 12, (_WIDTH, _WIDTH // elements * nbytes), np.uint8)
            attach(layer, "weight", coded_weight(blocks, own))

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [layer(x) for layer in self]


def run_types(types: Sequence[str], folder: Path) -> None:
    """Each time is the least of several, as a ratio to that of xpuc's own int4 in the same run."""
    folder.mkdir(parents=True, exist_ok=True)
    print(f"CPU, {_threads()} threads, {_LAYERS} layers of {_WIDTH} x {_WIDTH}\n")
    names, columns = ["int4", "int8", *types], []
    for rounds, rows in (False, 1), (True, 1), (False, _ROWS), (True, _ROWS):
        with ExitStack() as stack:
            x = np.random.randn(rows, _WIDTH).astype(np.float32)
            paths = [_compiled(name, rounds, folder) for name in names]
            models = [stack.enter_context(xpuc.load_compiled(each, "cpu")) for each in paths]
            calls = [partial(each if rows == 1 else each.entry("many"), x) for each in models]
            columns.append(
                np.min([[_seconds(call) for call in calls] for _ in range(12 if rows == 1 else 3)], 0)
            )
    print_row(
        "Weights", "1 row", "with int8 activations", f"{_ROWS} rows", "with int8 activations", header=True
    )
    for name, (*times,) in zip(names, zip(*columns, strict=True), strict=True):
        print_row(name, *(f"{each / columns[place // 2 * 2][0]:.2f}" for place, each in enumerate(times)))


def _compiled(name: str, rounds: bool, folder: Path) -> Path:
    if not (path := folder / f"layers-{name}{'-a8' * rounds}.xpu").exists():
        is_own = name.startswith("int")
        quantize = f"w{name[-1] if is_own else 8}a8" if rounds else name if is_own else None
        entries = {"many": xpuc.Entry((torch.zeros(_ROWS, _WIDTH),), method="forward")}
        model, example = _Layers(None if is_own else name), (torch.zeros(1, _WIDTH),)
        xpuc.compile(model, example, targets=["cpu"], quantize=quantize, entries=entries).save(path)
    return path


def _seconds(call: Callable[[], object]) -> float:
    """With one thread the processor's time, which other work on the machine does not lengthen."""
    clock = time.process_time if _threads() == 1 else time.perf_counter
    start = clock()
    call()
    return clock() - start
