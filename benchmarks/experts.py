"""A mixture of experts against a dense model of its active size: tokens a second on the CPU device."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers

import xpuc
from benchmarks.language import _compile, _decoding, _in_turn, _prefill, _rates
from benchmarks.models import relative_error
from benchmarks.timing import print_row
from xpuc.pipelines.decoding.decoder import Decoder

_EXPERTS, _CHOSEN, _EXPERT_WIDTH = 32, 8, 512
_SHAPE = {
    "vocab_size": 8192,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
"""With the three above, the layers of Granite 3.0 1B-A400M."""
LAYERS = 8
_PROMPT, _STEPS = 256, 32


def seeded(layers: int, *, is_mixture: bool) -> Any:
    torch.manual_seed(0)
    mixture = {
        "num_experts": _EXPERTS,
        "num_experts_per_tok": _CHOSEN,
        "moe_intermediate_size": _EXPERT_WIDTH,
    }
    family, own = ("qwen3_moe", mixture) if is_mixture else ("qwen3", {})
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=layers, intermediate_size=_CHOSEN * _EXPERT_WIDTH, **_SHAPE, **own
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def checked(module: Any, kind: str) -> xpuc.Artifact:
    """Compiled, and held to transformers over the stored weights, which the module keeps."""
    artifact, (prompt, _) = _compile(module, kind, "fp32", "cpu", _PROMPT), _prompts()
    with xpuc.load_compiled(artifact, "cpu") as model, torch.no_grad():
        module.load_state_dict({name: torch.as_tensor(value) for name, value in model.state_dict().items()})
        wanted, decoder = module(torch.tensor([prompt[:_STEPS]])).logits[0], Decoder(model, _PROMPT)
        for length in (_STEPS - 1, _STEPS):
            error = relative_error({"": decoder.logits_after(prompt[:length])}, {"": wanted[length - 1]})
            assert error < (0.1 if kind.endswith("a8") else 1e-4), f"{kind} is off by {error:.1e}"
    return artifact


def _prompts() -> list[list[int]]:
    return (
        torch.randperm(_SHAPE["vocab_size"], generator=torch.Generator().manual_seed(1))[: 2 * _PROMPT]
        .view(2, -1)
        .tolist()
    )


def compare(kind: str, dense: Any, mixture: Any) -> None:
    with xpuc.load_compiled(dense, "cpu") as first, xpuc.load_compiled(mixture, "cpu") as second:
        prompts = _prompts()
        decoding = _rates(*(_decoding(each, prompts[0]) for each in (first, second)), _STEPS, repeats=1)
        fills = (_in_turn(partial(_prefill, each, _PROMPT), prompts) for each in (first, second))
        print_row(kind, *decoding, *_rates(*fills, _PROMPT, repeats=1))


def run(kinds: Sequence[str], layers: int = LAYERS) -> None:
    print(f"{layers} layers that choose {_CHOSEN} of {_EXPERTS} experts. Prefill is of {_PROMPT} tokens.\n")
    columns = ("dense, tokens/s", "mixture", "ratio")
    print_row(
        "Weights", *(f"{work}: {each}" for work in ("Decoding", "Prefill") for each in columns), header=True
    )
    for kind in kinds:
        compare(kind, *(checked(seeded(layers, is_mixture=each), kind) for each in (False, True)))
