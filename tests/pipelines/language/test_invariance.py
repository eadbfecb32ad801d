"""A text's logits have the same bits whatever other texts the model runs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import xpuc
from tests.helpers.eager import load
from tests.pipelines.language.families import build, byte_tokenizer
from tests.pipelines.language.invariance import assert_invariant

LENGTHS = [70, 700, 4, 5, 300, 130, 66, 260, 516]
"""Of many windows and splits. The longest fills a context that is no multiple of any block."""


def compile_wide(family, targets, cache_length=3000, **options):
    sizes = {"max_position_embeddings": 700, "hidden_size": 128, "intermediate_size": 192}
    model = build(family, initializer_range=0.1, num_hidden_layers=2, **sizes)
    return xpuc.compile(
        model, tokenizer=byte_tokenizer(), targets=targets, cache_length=cache_length, **options
    )


@pytest.fixture(scope="module")
def quantized():
    return compile_wide("llama", ["cpu"], cache_length=1000, quantize="int8", precision="fp16")


def test_quantized_and_in_half_precision(quantized):
    """The cache cannot hold all the texts, so some lose their places and are run again."""
    with load(quantized, "cpu") as model:
        assert_invariant(model, LENGTHS)


def test_a_function_has_the_same_bits_in_a_vector_and_left_over():
    class Functions(torch.nn.Module):
        def forward(self, x):
            names = ("rsqrt", "exp", "tanh", "erf", "sin", "cos", "log", "sigmoid", "reciprocal")
            return [getattr(x, name)() for name in names]

    shapes = ({0: torch.export.Dim("length", min=1)},)
    artifact = xpuc.compile(Functions(), (torch.ones(5),), dynamic_shapes=shapes, targets=["cpu"])
    x = np.geomspace(1e-3, 1e4, 256, dtype=np.float32)
    with load(artifact, "cpu") as model:
        np.testing.assert_array_equal(model(x), np.concatenate([model(each) for each in x[:, None]], 1))


@pytest.mark.slow
def test_threads_get_the_logprobs_that_they_would_alone(quantized):
    def logprobs(speaker, prompt):
        generation = speaker.generate(f"{prompt}?", max_new_tokens=70, logprobs=2)
        list(generation)
        return generation.logprobs

    prompts, alone = ["", "ab" * 40, "ab" * 200, "c" * 300, "ab" * 41], []
    for prompt in prompts:
        with xpuc.load_language_model(quantized, "cpu") as speaker:
            alone.append(logprobs(speaker, prompt))
    with xpuc.load_language_model(quantized, "cpu") as speaker, ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda prompt: logprobs(speaker, prompt), prompts)) == alone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bloom", {}),
        ("deepseek_v3", {}),
        ("gemma2", {"precision": "bf16"}),
        ("gpt2", {"quantize": "w8a8"}),
        ("gpt_oss", {}),
        ("llama", {"quantize": "int8", "precision": "fp16"}),
        ("mixtral", {"quantize": "int4"}),
        ("qwen3", {"quantize": "w4a8"}),
    ],
)
def test_other_kinds_of_attention_and_weights(family, options):
    targets = ["cpu", "vulkan"]
    artifact = compile_wide(family, targets, **options)
    for target in targets:
        with load(artifact, target) as model:
            assert_invariant(model, LENGTHS)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "quantize"), [("dg2", "int4"), ("bmg", "w8a8"), ("bmg", None)])
def test_arcs_machine_code(target, quantize):
    model = build("llama", hidden_size=64, intermediate_size=64, head_dim=16, num_hidden_layers=1)
    with load(xpuc.compile(model, targets=[target], precision="fp16", quantize=quantize), target) as run:
        assert_invariant(run, [20, 70, 3, 4, 12], steps=2)


@pytest.mark.slow
def test_strips_of_rows_do_not_spill():
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    (variant,) = xpuc.compile(
        build("llama", head_dim=64, **sizes).bfloat16(), targets=["bmg"]
    ).manifest.variants
    strips = [each for each in variant.kernels if each.schedule.startswith("GEMV 4x")]
    assert {each.native.spill_bytes for each in strips} == {0}
