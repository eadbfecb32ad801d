"""Mixtures of experts, as transformers writes them."""

import pytest
import torch
from torch.export import Dim

import xpuc
from tests.helpers.eager import assert_matches_eager, assert_same, assert_valid, load
from tests.pipelines.language.families import CONTEXT, assert_same_logits, build, byte_tokenizer


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("implementation", ["eager", "auto", "batched_mm"])
def test_a_block_compiles_however_it_dispatches(implementation):
    model = build("mixtral", num_hidden_layers=1)
    model.set_experts_implementation(implementation)
    assert_matches_eager(
        model.model.layers[0].mlp,
        torch.randn(1, 5, 32),
        dynamic_shapes=({1: Dim("tokens", max=32)},),
        further_inputs=[(torch.randn(1, count, 32),) for count in (1, 32)],
        targets=["cpu"],
    )
    assert model.config._experts_implementation == implementation


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "target", "quantize"),
    [("gpt_oss", "cpu", "int4"), ("qwen2_moe", "vulkan", "int8"), ("mixtral", "bmg", None)],
)
def test_a_folder_generates_from_its_stored_weights(family, target, quantize, tmp_path):
    model = build(family, num_hidden_layers=1)
    for each in (model, byte_tokenizer()):
        each.save_pretrained(tmp_path)
    artifact = xpuc.compile(tmp_path, context_length=CONTEXT, targets=[target], quantize=quantize)
    assert_valid(artifact)
    for weight in artifact.manifest.weights:
        if weight.name.endswith(("gate_up_proj", "experts.down_proj", ".gate.weight", "router.weight")):
            assert bool(weight.quantization) == (bool(quantize) and "experts" in weight.name)
    with load(artifact, target) as run:
        model.load_state_dict({name: torch.as_tensor(value) for name, value in run.state_dict().items()})
    assert_same_logits(model, artifact, target)


@pytest.mark.slow
def test_a_whole_model_of_halves_takes_any_batch():
    model = build("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=24, use_cache=False).bfloat16()
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    example, ids = torch.randint(256, (2, 5)), torch.randint(256, (3, 40))
    artifact = xpuc.compile(model, (example,), dynamic_shapes=shapes, targets=["cpu"], precision="fp32")
    with load(artifact, "cpu") as run, torch.no_grad():
        assert_same(run(ids)["logits"], model.float()(ids).logits.bfloat16())
