"""The module that is exported, in eager PyTorch. sweep_families.py compiles it for every family."""

import pytest
import torch

import xpuc
from tests.helpers.eager import assert_same
from tests.pipelines.language.families import CONTEXT, FAMILIES, assert_same_logits, build
from xpuc.compiler.language.step import step_inputs, with_cache


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "opt", "phi3"])
@torch.no_grad()
def test_steps_give_the_logits_of_the_whole_text(family):
    model, tokens = build(family), list(range(20, 32))
    step = with_cache(model, CONTEXT, None)
    wanted = model(torch.tensor([tokens])).logits
    for start, end in (0, 8), (8, 9), (9, 12):
        assert_same(step(*step_inputs(tokens[start:end], end, 64)), wanted[:, end - 1], tolerance=1e-4)
    assert step.state_dict().keys() == model.state_dict().keys()


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_a_batch(family):
    assert with_cache(build(family), CONTEXT, None).batches


@pytest.mark.parametrize(
    ("changes", "given", "lengths"),
    [
        ({}, (None, None), (80, 640)),
        ({"max_position_embeddings": 2**17}, (None, None), (8192, 65536)),
        ({"max_position_embeddings": 2**17}, (None, 1000), (1000, 1000)),
        ({"max_position_embeddings": 2**17}, (20000, 30000), (20000, 30000)),
    ],
)
def test_the_lengths_of_the_context_and_the_cache(changes, given, lengths):
    assert with_cache(build("llama", **changes), given[0], None, given[1]).lengths == lengths


def test_the_users_model_stays_as_it_was():
    model = build("phi3").train()
    step = with_cache(model, CONTEXT, None)
    assert model.training and not hasattr(model, "kv_cache")
    assert model.model.rotary_emb.rope_type == "longrope"
    assert step.lm_head.weight is model.lm_head.weight


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mamba", {}, "MambaForCausalLM .* holds more than keys and values"),
        ("rwkv", {}, "RwkvForCausalLM .* does not keep its past in a cache of keys and values"),
        (
            "gpt_neo",
            {"attention_types": [[["global", "local"], 1]], "window_size": 8},
            "GPTNeoForCausalLM .* results change when the cache has room to spare",
        ),
    ],
)
def test_what_cannot_work_is_refused(family, changes, message):
    with pytest.raises(xpuc.XpucError, match=message):
        xpuc.compile(build(family, **changes))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2", {"context_length": 81}, "positions end at 80"),
        ("phi3", {"context_length": 81}, "positions end at 80"),
        ("gpt2", {"context_length": 0}, "the context length cannot be 0"),
        ("gpt2", {"context_length": 80, "cache_length": 40}, "cannot hold a context of 80"),
        ("gpt2", {"tokenizer": "gpt2"}, "a str is not a tokenizer"),
    ],
)
def test_bad_options(family, options, message):
    with pytest.raises(xpuc.XpucError, match=message):
        xpuc.compile(build(family), **options)


@pytest.mark.slow
def test_values_that_fp16_cannot_hold_stay_wide_in_the_cache_too():
    model = build("llama", num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight.data *= 1e5
    attention.o_proj.weight.data /= 1e3
    artifact = xpuc.compile(model, targets=["cpu"], precision="fp16")
    assert {each.dtype for each in artifact.manifest.weights if each.mutable} == {"float32"}
    assert_same_logits(model, artifact, "cpu", tolerance=2e-2)
