"""GPTQ, AWQ, compressed-tensors and fp8 checkpoints keep their values and their codes."""

import copy
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import xpuc
from tests.helpers.adapters import save_adapter
from tests.helpers.checkpoints import CASES, E4M3, FROM_GPTQMODEL, fp8, in_groups
from tests.helpers.eager import assert_same
from xpuc import XpucError
from xpuc.compiler.loading.hugging_face.activations import RoundedInput
from xpuc.compiler.loading.load import load_model
from xpuc.tools.summary import describe_weights, summarize

TOKENS = torch.arange(40).view(2, 20)


def save(quantize, settings, change=lambda tensors: None):
    """Writes the folder `model`, in two shards. Returns the model with the same values."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=40, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained("model")
    tensors = {name: each.data for name, each in model.named_parameters()}
    for name, layer in model.named_modules():
        if name.endswith("proj"):
            layer.weight.data, own = quantize(tensors.pop(f"{name}.weight").shape, **settings)
            tensors |= {f"{name}.{key}": each.contiguous() for key, each in own.items()}
    change(tensors)
    places = {name: f"{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == file}, f"model/{file}")
    Path("model/model.safetensors").unlink()
    Path("model/model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    stated = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(
        json.dumps(stated | ({"quantization_config": settings} if settings else {}))
    )
    return model


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_keeps_its_values_and_its_codes(case):
    model, loaded = save(*CASES[case]), load_model("model").model
    with torch.no_grad():
        assert_same(loaded(TOKENS).logits, model(TOKENS).logits)
    assert loaded.generation_config.repetition_penalty == 1.5
    held, stored = (
        (each.nbytes for each in loaded.model.state_dict().values()),
        Path("model").glob("*.safetensors"),
    )
    assert sum(held) <= 1.05 * sum(each.stat().st_size for each in stored)


@pytest.mark.parametrize("case", ["gptq, act-order", pytest.param("fp8 in blocks", marks=pytest.mark.slow)])
def test_a_checkpoint_compiles_and_is_not_quantized_again(case):
    model = save(*CASES[case])
    artifact = xpuc.compile("model", (TOKENS,), targets=["cpu"], quantize="int8")
    (table,) = (each for each in artifact.manifest.weights if each.quantization)
    assert describe_weights(summarize(artifact)).endswith("7 as codes, 1 as int8")
    save_adapter(model, "lora", target_modules=["up_proj"])
    for other in {"weights": model.state_dict()}, {"adapter": "lora"}:
        with pytest.raises(XpucError, match=r"holds .*_proj\.weight.* as the file that it was compiled from"):
            xpuc.load_compiled(artifact, "cpu", **other)
    with xpuc.load_compiled(artifact, "cpu") as run:
        model.lm_head.weight.copy_(torch.from_numpy(run.state_dict()[table.name]))
        assert_same(run(TOKENS)["logits"], model(TOKENS).logits, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_checkpoint_in_float16(precision):
    model, config = save(*CASES["awq"]), Path("model/config.json")
    config.write_text(config.read_text().replace("float32", "float16"))
    with xpuc.load_compiled(
        xpuc.compile("model", (TOKENS,), targets=["cpu"], precision=precision), "cpu"
    ) as run:
        logits = run(TOKENS)["logits"]
    assert logits.dtype == (torch.float32 if precision else torch.float16)
    assert_same(logits.float(), model(TOKENS).logits, tolerance=6e-2 if precision else 1e-2)


@pytest.mark.parametrize(
    ("settings", "given", "scale"),
    [
        ({"strategy": "token", "dynamic": True}, None, lambda x: x.abs().amax(-1, True) / 127.5),
        ({"strategy": "tensor"}, torch.tensor([0.01]), lambda x: 0.01),
        ({"strategy": "tensor", "type": "float"}, torch.tensor([2.0**-7]), lambda x: 2.0**-7),
        (
            {"strategy": "token", "dynamic": True, "type": "float"},
            None,
            lambda x: x.abs().amax(-1, True) / 448,
        ),
    ],
)
def test_inputs_are_rounded_as_the_checkpoint_says(settings, given, scale):
    x = torch.randn(3, 200, generator=torch.Generator().manual_seed(0)) ** 5
    codes = x / scale(x)
    codes = codes.clamp(-448, 448).to(E4M3).float() if "type" in settings else codes.round().clamp(-128, 127)
    assert_same(RoundedInput(settings | {"num_bits": 8}, given)(x), codes * scale(x))


def test_a_weight_in_act_order_may_be_read_without_calling_its_layer():
    class Both(nn.Sequential):
        def forward(self, x):
            return self[0](x), x @ self[0].weight.T

    plain = save(*CASES["gptq, act-order"]).get_submodule(UP)
    model, x = Both(load_model("model").model.get_submodule(UP)), torch.randn(2, 128)
    with xpuc.load_compiled(xpuc.compile(model, (x,), targets=["cpu"]), "cpu") as run:
        assert_same(run(x), Both(plain)(x))


def test_rounded_inputs_reach_the_compiled_model():
    rounding = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
    model = save(fp8, in_groups("float-quantized", rounding, num_bits=8, type="float"))
    layer, plain = load_model("model").model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.up_proj
    x = torch.randn(2, 128)
    with xpuc.load_compiled(xpuc.compile(nn.Sequential(layer), (x,), targets=["cpu"]), "cpu") as run:
        assert_same(run(x), plain(RoundedInput(rounding)(x)))


UP = "model.layers.0.mlp.up_proj"
INT4 = CASES["compressed int4"][1]["config_groups"]["group_0"]
BAD_PATTERN = {"config_groups": {"group_0": INT4 | {"targets": ["re:(up"]}}}


@pytest.mark.parametrize(
    ("case", "settings", "tensors", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, {}, "quantized with bitsandbytes, which xpuc cannot keep"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "gptq with checkpoint_format='marlin'"),
        ("gptq, 3 bits", FROM_GPTQMODEL, {}, "releases of GPTQModel store in different ways"),
        ("awq", {"version": "gemv"}, {}, "awq with version='gemv'"),
        ("compressed int4", {"kv_cache_scheme": {"num_bits": 8}}, {}, "with kv_cache_scheme="),
        ("compressed int4", BAD_PATTERN, {}, r"'re:\(up' is no regular"),
        ("gptq", {}, {f"{UP}.g_idx": torch.zeros(128).int()}, "its g_idx does not make groups of 64"),
        ("gptq", {}, {f"{UP}.scales": torch.ones(5, 192)}, "up_proj is not stored as gptq has it"),
        ("gptq", {}, {f"{UP}.bias": torch.ones(192)}, f"does not know: {UP}.bias"),
        ("awq", {}, {"model.layers.0.mlp.act_fn.scales": torch.ones(192)}, "does not know: .*act_fn.scales"),
        ("compressed int4", {}, {f"{UP}.weight_shape": torch.tensor([2**40] * 2)}, "is not rows of"),
        ("fp8 in blocks", {}, {f"{UP}.weight_scale_inv": torch.ones(7, 1)}, "7 scales do not fit an axis"),
        ("fp8 a tensor", {}, {f"{UP}.weight_scale_2": torch.ones(1)}, "does not know: .*weight_scale_2"),
        (
            "fp8 without settings",
            {},
            {f"{UP}.weight_scale": None, f"{UP}.dequant_scale": torch.ones(1)},
            "its float8 weight has no scale",
        ),
        ("fp8 in blocks", {}, {f"{UP}.weight_scale_inv": None}, "up_proj is not stored as fp8 has it"),
    ],
)
def test_what_cannot_be_kept_is_refused(case, settings, tensors, message):
    def change(own):
        own |= tensors
        for name in (name for name, each in tensors.items() if each is None):
            del own[name]

    save(CASES[case][0], CASES[case][1] | settings, change)
    with pytest.raises(XpucError, match=message):
        load_model("model")


def test_an_adapter_is_not_added_to_codes():
    adapted = peft.get_peft_model(save(*CASES["fp8 a tensor"]), peft.LoraConfig(target_modules=["up_proj"]))
    adapted.peft_config["default"].base_model_name_or_path = "model"
    adapted.save_pretrained("adapter")
    with pytest.raises(XpucError, match="whose quantized weights cannot be changed"):
        load_model("adapter")


def layer_in_fp8(dtype, **options):
    layer = nn.Linear(200, 130).requires_grad_(False)
    layer.weight.data, tensors = fp8(layer.weight.shape, **options)
    tensors |= {"weight": tensors["weight"].to(dtype), "bias": layer.bias.data}
    save_file(tensors, "weights.safetensors")
    torch.save(tensors, "weights.pt")
    return layer, tensors


@pytest.mark.parametrize("file", ["weights.safetensors", "weights.pt"])
@pytest.mark.parametrize("options", [{}, {"weight_block_size": [128, 128]}, {"quant_method": "fbgemm_fp8"}])
def test_a_file_of_weights_is_read_with_its_scales(file, options):
    layer, _ = layer_in_fp8(E4M3, **options)
    loaded = load_model(file, lambda: nn.Linear(200, 130)).model
    assert torch.equal(loaded.weight, layer.weight)


def test_other_weights_are_read_with_their_scales():
    artifact = xpuc.compile(nn.Linear(200, 130), (torch.zeros(1, 200),), targets=["cpu"])
    for dtype in E4M3, torch.bfloat16:
        layer, tensors = layer_in_fp8(dtype, weight_block_size=[128, 128])
        for weights in "weights.safetensors", tensors:
            with xpuc.load_compiled(artifact, "cpu", weights=weights) as run:
                assert np.array_equal(run.state_dict()["weight"], layer.weight)
    tensors = copy.copy(layer_in_fp8(torch.float8_e5m2)[1])
    tensors["dequant_scale"] = tensors.pop("weight_scale")
    with pytest.raises(XpucError, match="comes with 'dequant_scale'"):
        xpuc.load_compiled(artifact, "cpu", weights=tensors)
