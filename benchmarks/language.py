"""SmolLM2-135M-Instruct against llama.cpp and transformers: size, perplexity, and tokens a second."""

import inspect
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers

import xpuc
from benchmarks.llama_cpp import FILE_TYPES, Context, LlamaCpp
from benchmarks.timing import median_times, print_row
from xpuc.pipelines.decoding.decoder import Decoder

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = ("fp32", "int8", "w8a8", "int4", "w4a8")
GPU_WEIGHTS = ("fp16", "int8", "int4")
_LLAMA_CPP_KINDS = {"int8": "Q8_0", "w8a8": "Q8_0", "int4": "Q4_0", "w4a8": "Q4_0"}
_CONTEXT = 640
_PROMPT, _STEPS = 32, 32
_WINDOW, _WINDOWS = 512, 20


def run(kinds: Sequence[str], llama_cpp: Path | None = None) -> None:
    """Without llama.cpp's folder, and for fp32, the peer is transformers in fp32."""
    transformers.logging.disable_progress_bar()
    # The CPU device takes every processor that the process may use.
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    module = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    tokens = tokenizer(_prose(), verbose=False).input_ids[: _WINDOW * _WINDOWS]
    windows = [tokens[start : start + _WINDOW] for start in range(0, len(tokens), _WINDOW)]
    assert len(tokens) == _WINDOW * _WINDOWS
    print(f"CPU, {torch.get_num_threads()} threads, {_WINDOWS} windows of {_WINDOW} tokens\n")
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(transformers.utils.cached_file(CHECKPOINT, "config.json")).parent
        peer = llama_cpp and LlamaCpp(llama_cpp, checkpoint, Path(folder), module.config.vocab_size)
        paths = {kind: Path(folder, f"{kind}.xpu") for kind in kinds}
        for kind, path in paths.items():
            _compile(module, kind, "fp32", "cpu", tokenizer=tokenizer).save(path)
        _print_quality(module, paths, peer, windows)
        print()
        _print_speeds(module, paths, peer, windows)


def _prose() -> str:
    """The paragraphs of Python's language reference, as `help()` has them."""
    paragraphs = (each for topic in topics.values() for each in topic.split("\n\n"))
    plain = (" ".join(each.split()) for each in paragraphs if each[:1].isalpha() and each.endswith("."))
    return "\n".join(dict.fromkeys(plain))


def _print_quality(
    module: Any, paths: dict[str, Path], peer: LlamaCpp | None, windows: list[list[int]]
) -> None:
    """A language model's artifact gives only the last logits, so windows go through one that gives all."""
    likeliest: list[np.ndarray] = []

    def judge(name: str, path: Path | None, logits_of: Callable[[list[int]], np.ndarray]) -> None:
        losses, chosen = [], []
        for window in windows:
            logits = logits_of(window)[: len(window) - 1]
            losses.append(_loss(logits, window))
            chosen.append(logits.argmax(1))
        likeliest[:] = likeliest or chosen
        size = f"{path.stat().st_size / 1e6:.1f}" if path else ""
        print_row(name, size, f"{np.exp(np.mean(losses)):.2f}", f"{np.mean(np.equal(chosen, likeliest)):.1%}")

    print_row("Weights", "File, MB", "Perplexity", "Same next token", header=True)
    judge("transformers, fp32", None, partial(_eager_logits, module))
    for kind, path in paths.items():
        quantize, example = None if kind == "fp32" else kind, torch.tensor([windows[0][:-1]])
        whole = xpuc.compile(_AllLogits(module), (example,), targets=["cpu"], quantize=quantize)
        with xpuc.load_compiled(whole, "cpu") as scorer, xpuc.load_compiled(path, "cpu") as model:
            judge(kind, path, lambda window: scorer(np.array([window[:-1]]))[0])
            start = windows[0][: _PROMPT + _STEPS]
            wanted = scorer(example.numpy())[0][: len(start) - 1]
            difference = _loss(_decoded_logits(model, start), start) - _loss(wanted, start)
            assert abs(difference) < 0.05, f"decoding with {kind} is off by {difference:.2f} nats a token"
    for kind in FILE_TYPES if peer else ():
        with closing(peer.load(kind, _CONTEXT, torch.get_num_threads())) as context:
            judge(f"llama.cpp, {kind}", peer.quantized(kind), partial(context.extend, 0, wanted=_WINDOW))


class _AllLogits(torch.nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.module(ids, use_cache=False).logits


def _print_speeds(
    module: Any, paths: dict[str, Path], peer: LlamaCpp | None, windows: list[list[int]]
) -> None:
    columns = ("peer, tokens/s", "xpuc", "speed-up")
    titles = [f"{work}: {each}" for work in ("Decoding", "Prefill") for each in columns]
    print_row("Weights", "Peer", *titles, header=True)
    for kind, path in paths.items():
        with xpuc.load_compiled(path, "cpu") as model, ExitStack() as stack:
            if peer and (name := _LLAMA_CPP_KINDS.get(kind)):
                context = stack.enter_context(closing(peer.load(name, _CONTEXT, torch.get_num_threads())))
                decode, prefill = _llama_cpp_decoding(context, windows[0]), partial(context.extend, 0)
            else:
                name, decode = "transformers", _eager_decoding(module, windows[0])
                prefill = torch.inference_mode()(
                    lambda tokens: module(torch.tensor([tokens]), logits_to_keep=1)
                )
            decoding = _rates(decode, _decoding(model, windows[0]), _STEPS, rounds=7)
            fills = (_in_turn(each, windows[:2]) for each in (prefill, partial(_prefill, model, _CONTEXT)))
            print_row(kind, name, *decoding, *_rates(*fills, _WINDOW, repeats=1))


def _prefill(model: xpuc.CompiledModel, context: int, tokens: list[int]) -> np.ndarray:
    """A new decoder knows of nothing in the KV cache."""
    return Decoder(model, context).logits_after(tokens)


def _in_turn(prefill: Callable[[list[int]], object], prompts: list[list[int]]) -> Callable[[], object]:
    return partial(next, map(prefill, cycle(prompts)))


def prepare_gpu(folder: Path, kinds: Sequence[str]) -> None:
    """Programs without weights, since the GPU's machine may have neither the compiler nor the hub."""
    folder.mkdir(parents=True, exist_ok=True)
    for kind in kinds:
        path = folder / f"smollm2-{kind}.xpu"
        _compile(_seeded(), kind, "fp16", "vulkan-nvidia", 2 * _PROMPT).save(path, external_weights=True)
        Path(f"{path}.safetensors").unlink()


def run_gpu(folder: Path) -> None:
    print(f"{torch.cuda.get_device_name()}, seeded weights. The peer is transformers in fp16.\n")
    print_row("Weights", "Error", "Peer, tokens/s", "xpuc, tokens/s", "Speed-up", header=True)
    module, tokens = _seeded(), list(range(1000, 1000 + _PROMPT + _STEPS))
    peer = _seeded().half().cuda()
    for kind in GPU_WEIGHTS:
        if (path := folder / f"smollm2-{kind}.xpu").exists():
            with xpuc.load_compiled(path, "vulkan", weights=module.state_dict()) as model:
                # With the weights as the artifact has them, the error is that of the kernels alone.
                twin = _seeded()
                twin.load_state_dict({name: torch.tensor(each) for name, each in model.state_dict().items()})
                wanted = _eager_logits(twin, tokens)
                error = np.linalg.norm(_decoded_logits(model, tokens) - wanted) / np.linalg.norm(wanted)
                assert error < 1e-2, f"{kind} is off by {error:.1e}"
                print_row(
                    kind,
                    f"{error:.1e}",
                    *_rates(_eager_decoding(peer, tokens), _decoding(model, tokens), _STEPS),
                )


def _compile(
    module: Any, kind: str, precision: str, target: str, context: int = _CONTEXT, tokenizer: Any = None
) -> xpuc.Artifact:
    from xpuc.compiler.language.build import compile_language_model
    from xpuc.compiler.options import CompileOptions

    options = CompileOptions([target], precision=precision, quantize=None if kind == precision else kind)
    return compile_language_model(module, tokenizer, options, context)


def _seeded() -> Any:
    """The same layers and weight names as the pretrained model."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config).eval()


@torch.inference_mode()
def _eager_logits(module: Any, tokens: list[int]) -> np.ndarray:
    """After each token but the last."""
    return module(torch.tensor([tokens[:-1]])).logits[0].numpy()


def _decoded_logits(model: xpuc.CompiledModel, tokens: list[int]) -> np.ndarray:
    decoder = Decoder(model, len(tokens))
    return np.stack([decoder.logits_after(tokens[:end]) for end in range(1, len(tokens))])


def _loss(logits: np.ndarray, tokens: list[int]) -> float:
    return float(torch.nn.functional.cross_entropy(torch.from_numpy(logits), torch.tensor(tokens[1:])))


def _rates(
    theirs: Callable[[], object], ours: Callable[[], object], tokens: int, rounds: int = 3, repeats: int = 2
) -> list[str]:
    times = median_times([theirs, ours], rounds, repeats)
    return [*(f"{tokens / each * 1e3:.1f}" for each in times), f"{times[0] / times[1]:.2f}"]


def _decoding(model: xpuc.CompiledModel, tokens: list[int]) -> Callable[[], list[int]]:
    """Each side is fed the same text after the same prompt, a token at a time, and picks the likeliest."""
    decoder = Decoder(model, _PROMPT + _STEPS)
    decoder.logits_after(tokens[:_PROMPT])
    return lambda: [decoder.logits_after(tokens[: _PROMPT + step + 1]).argmax() for step in range(_STEPS)]


def _llama_cpp_decoding(context: Context, tokens: list[int]) -> Callable[[], list[int]]:
    context.extend(0, tokens[:_PROMPT])
    return lambda: [context.extend(at, [tokens[at]]).argmax() for at in range(_PROMPT, _PROMPT + _STEPS)]


@torch.inference_mode()
def _eager_decoding(module: Any, tokens: list[int]) -> Callable[[], list[int]]:
    ids = torch.tensor([tokens], device=module.device)
    cache = transformers.DynamicCache(config=module.config)
    # Its name depends on the version, and the wrong one would be swallowed.
    past = {"cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values": cache}
    module(ids[:, :_PROMPT], **past)

    @torch.inference_mode()
    def decode() -> list[int]:
        steps = ids[:, _PROMPT : _PROMPT + _STEPS].split(1, 1)
        chosen = [int(module(step, **past).logits.argmax()) for step in steps]
        assert cache.get_seq_length() == _PROMPT + _STEPS
        cache.crop(-_STEPS)
        return chosen

    return decode
