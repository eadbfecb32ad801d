"""`weights=` from shards, and `--weights` from a file of PyTorch's."""

import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import xpuc
from tests.format.fuzz.mutations import fuzzed, spoiled_json
from tests.helpers.adapters import save_adapter
from tests.helpers.checkpoints import fp8, in_hub_cache
from xpuc import XpucError
from xpuc.compiler.loading.hugging_face.saved_names import with_saved_names
from xpuc.format.manifest import Manifest, Weight
from xpuc.format.saved_names import with_model_names
from xpuc.format.weights import open_checkpoint, store_weights

STATE = {"weight": torch.arange(6.0).view(2, 3), "bias": torch.ones(2)}
X, WANTED = np.ones((1, 3), np.float32), [[4, 13]]
INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def artifact():
    return xpuc.compile(torch.nn.Linear(3, 2), (torch.from_numpy(X),), targets=["cpu"])


def shards(folder, **places):
    folder.mkdir(parents=True, exist_ok=True)
    for name, each in STATE.items():
        save_file({name: each}, folder / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in STATE} | places}
    (folder / INDEX).write_text(json.dumps(index), "utf-8-sig")
    return folder


def test_weights_may_be_a_folder_or_an_index(artifact, tmp_path):
    save_file(STATE, tmp_path / "model.safetensors")
    cached = in_hub_cache(shards(tmp_path / "fetched"), tmp_path / "hub")
    for weights in (tmp_path, shards(tmp_path / "a [b]"), tmp_path / "a [b]" / INDEX, cached, cached / INDEX):
        with xpuc.load_compiled(artifact, "cpu", weights=weights) as model:
            np.testing.assert_array_equal(model(X), WANTED)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("../outside.safetensors", "not inside it"),
        ("{}/outside.safetensors", "not inside it"),
        ("link", "leads out of its folder"),
        ("gone", "is missing"),
        ("pointer", "Git LFS pointer"),
        ("cut", "not a whole safetensors file"),
        ("weight.safetensors", "the shards lack tensors .*: bias"),
    ],
)
def test_a_bad_shard_is_refused(artifact, tmp_path, name, cause):
    folder = shards(tmp_path / "model", bias=name.format(tmp_path))
    save_file(STATE, outside := tmp_path / "outside.safetensors")
    (folder / "link").symlink_to(outside)
    (folder / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    (folder / "cut").write_bytes(outside.read_bytes()[:-1])
    with pytest.raises(XpucError, match=cause):
        xpuc.load_compiled(artifact, "cpu", weights=folder)


def tiny(family, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False}
    config = transformers.AutoConfig.for_model(family, vocab_size=40, **sizes, **heads, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def weights_of(model):
    return [Weight(name, "float32", tuple(x.shape), "float32") for name, x in model.state_dict().items()]


@pytest.mark.parametrize(
    ("family", "options"),
    [("mixtral", {"num_local_experts": 11}), ("qwen3_moe", {"num_experts": 3, "moe_intermediate_size": 16})],
)
def test_experts_that_are_saved_one_by_one_are_stacked(family, options):
    (model := tiny(family, **options)).save_pretrained("model")
    stored = store_weights(weights_of(model), "model")
    assert all(np.array_equal(stored[name], each) for name, each in model.state_dict().items())


def test_an_expert_is_read_with_its_scale():
    wanted = [Weight("mlp.experts.down_proj", "float32", (2, 4, 6), "float32")]
    values, saved = zip(fp8((4, 6)), fp8((4, 6)), strict=True)
    tensors = {f"mlp.experts.{n}.w2.{key}": x for n, own in enumerate(saved) for key, x in own.items()}
    assert np.array_equal(store_weights(wanted, tensors)[wanted[0].name], torch.stack(values))
    with pytest.raises(XpucError, match="not matrices of one shape"):
        store_weights(wanted, tensors | {"mlp.experts.2.w2.weight": torch.ones(2)})


def test_the_error_for_other_renamed_weights_names_a_way_out():
    (model := tiny("phimoe", num_local_experts=2)).save_pretrained("model")
    with pytest.raises(XpucError, match="save_original_format=False"):
        store_weights(weights_of(model), "model")
    model.save_pretrained("model", save_original_format=False)
    assert store_weights(weights_of(model), "model").keys() == model.state_dict().keys()


def small(family, kind=transformers.AutoModel):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, vocab_size=20, image_size=16, use_cache=False)
    return kind.from_config(config).eval()


@pytest.mark.parametrize(
    ("make", "saved", "compiled"),
    [
        (lambda: small("vit", transformers.AutoModelForImageClassification), "", ""),
        (lambda: small("vit", transformers.AutoModelForImageClassification), "", "vit"),
        (lambda: small("gpt2", transformers.AutoModelForCausalLM), "transformer", ""),
        (lambda: small("bert", transformers.AutoModelForMaskedLM), "", "bert"),
        (lambda: tiny("phimoe", num_local_experts=2), "", ""),
    ],
    ids=["renamed", "renamed and with a head", "without its head", "with a head", "experts"],
)
def test_weights_are_found_under_the_names_that_transformers_saves(make, saved, compiled):
    whole = make()
    whole.get_submodule(saved).save_pretrained("model")
    state, wanted = (model := whole.get_submodule(compiled)).state_dict(), weights_of(model)
    if "lm_head.weight" in state and model.config.tie_word_embeddings:
        wanted = [replace(wanted[0], aliases=("lm_head.weight",)), *wanted[1:-1]]
    manifest = with_saved_names(Manifest({}, {}, {}, tuple(wanted), ()), model)
    for checkpoint in "model", state:
        stored = store_weights(wanted, checkpoint, manifest)
        assert all(np.array_equal(stored[each.name], state[each.name]) for each in wanted)


def test_a_saved_name_may_be_that_of_another_weight():
    wanted = tuple(Weight(f"norm{n}.weight", "float32", (), "float32") for n in (1, 2))
    pairs = ("norm1.weight", "norm0.weight"), ("norm2.weight", "norm1.weight")
    saved = {
        "norm0.weight": np.float32(1),
        "norm1.weight": np.float32(2),
        "norm1.weight_scale": np.float32(3),
    }
    found = with_model_names(saved, Manifest({}, {}, {}, wanted, (), saved_names=pairs))
    assert found == {"norm1.weight": 1, "norm2.weight": 2, "norm2.weight_scale": 3}


@pytest.mark.slow
def test_an_artifact_of_vit_takes_another_folder():
    first, second = (small("vit", transformers.AutoModelForImageClassification) for _ in range(2))
    first.save_pretrained("first")
    second.save_pretrained("second")
    xpuc.compile("first", (x := torch.randn(1, 3, 16, 16),), targets=["cpu"]).save("vit.xpu")
    with xpuc.load_compiled("vit.xpu", "cpu", weights="second") as model:
        torch.testing.assert_close(model(x)["logits"], second(x).logits)


@pytest.mark.slow
def test_a_quantized_mixture_takes_an_adapter_with_its_folder():
    (model := tiny("mixtral", num_local_experts=4)).save_pretrained("model")
    ids, merged = torch.arange(6)[None], save_adapter(model, "lora", target_modules=["q_proj"])
    artifact = xpuc.compile("model", (ids,), targets=["cpu"], quantize="int8")
    with (
        xpuc.load_compiled(artifact, "cpu", weights="model", adapter="lora") as found,
        xpuc.load_compiled(artifact, "cpu", weights=merged.merge_and_unload().state_dict()) as wanted,
    ):
        torch.testing.assert_close(found(ids)["logits"], wanted(ids)["logits"], atol=1e-3, rtol=1e-3)


@fuzzed
@given(data=st.data())
def test_a_spoiled_index_opens_or_is_refused(tmp_path, data):
    index = shards(tmp_path) / INDEX
    index.write_bytes(data.draw(spoiled_json(index.read_bytes())))
    with contextlib.suppress(XpucError):
        assert open_checkpoint(index).keys() <= STATE.keys()


@pytest.fixture
def run(cli, artifact):
    artifact.save("model.xpu")
    np.save("x.npy", X)
    return lambda status=0: cli("run model.xpu x.npy -o y.npy --device cpu --weights w.pt", status)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "content",
    [STATE, {"epoch": 3, "loss": torch.ones(()), "model": {f"module.{k}": v for k, v in STATE.items()}}],
)
def test_a_command_takes_a_state_dict(run, content, is_zip):
    torch.save(content, "w.pt", _use_new_zipfile_serialization=is_zip)
    run()
    np.testing.assert_array_equal(np.load("y.npy"), WANTED)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({**STATE, "extra": MakesAFolder()}, "could run code\nhint: save the weights by themselves"),
        ({"first": STATE, "second": STATE}, "several state dicts"),
        ({**STATE, "bias": torch.ones(()).expand(2**50)}, "bias has shape"),
        ([1], "holds no state dict"),
    ],
)
def test_a_bad_state_dict_is_refused(run, content, cause):
    torch.save(content, "w.pt")
    assert cause in run(status=1).output
    assert not Path("ran").exists()
