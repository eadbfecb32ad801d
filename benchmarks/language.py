"""SmolLM2-135M-Instruct against transformers: size, perplexity, and tokens a second in decoding."""

import inspect
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import xpuc
from benchmarks.timing import median_times, print_row
from xpuc.pipelines.language.model import Decoder

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = ("fp32", "int8", "int4")
GPU_WEIGHTS = ("fp16", "int8", "int4")
_CONTEXT = 640
_PROMPT, _STEPS = 32, 32


def run(kinds: Sequence[str]) -> None:
    transformers.logging.disable_progress_bar()
    module = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32).eval()
    text = Path(__file__).with_name("text.txt").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)(text).input_ids
    wanted = _eager_logits(module, tokens)
    print(f"CPU, {torch.get_num_threads()} threads. The peer is transformers in fp32.")
    print(f"Its perplexity on {len(tokens)} tokens is {_perplexity(wanted, tokens):.2f}.\n")
    speeds = ("Peer, tokens/s", "xpuc, tokens/s", "Speed-up")
    print_row("Weights", "File, MB", "Perplexity", "Same next token", *speeds, header=True)
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.xpu")
            _compile(module, kind, "fp32", "cpu").save(path)
            with xpuc.load_compiled(path, "cpu") as model:
                found = _decoded_logits(model, tokens)
                same = np.mean(found.argmax(1) == wanted.argmax(1))
                quality = f"{_perplexity(found, tokens):.2f}", f"{same:.1%}"
                print_row(kind, round(path.stat().st_size / 1e6), *quality, *_speeds(module, model, tokens))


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
                print_row(kind, f"{error:.1e}", *_speeds(peer, model, tokens))


def _compile(module: Any, kind: str, precision: str, target: str, context: int = _CONTEXT) -> xpuc.Artifact:
    from xpuc.compiler.language.build import compile_language_model
    from xpuc.compiler.options import CompileOptions

    options = CompileOptions([target], precision=precision, quantize=None if kind == precision else kind)
    return compile_language_model(module, None, options, context)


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


def _perplexity(logits: np.ndarray, tokens: list[int]) -> float:
    return float(torch.nn.functional.cross_entropy(torch.from_numpy(logits), torch.tensor(tokens[1:])).exp())


def _speeds(module: Any, model: xpuc.CompiledModel, tokens: list[int]) -> list[str]:
    """Both sides are fed the same text after the same prompt, a token at a time, and pick the likeliest."""
    decoder = Decoder(model, _PROMPT + _STEPS)
    decoder.logits_after(tokens[:_PROMPT])

    def decode() -> list[int]:
        return [decoder.logits_after(tokens[: _PROMPT + step + 1]).argmax() for step in range(_STEPS)]

    theirs, ours = median_times([_eager_decoding(module, tokens), decode], rounds=3, repeats=2)
    return [f"{_STEPS / theirs * 1e3:.1f}", f"{_STEPS / ours * 1e3:.1f}", f"{theirs / ours:.2f}"]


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
