"""An adapter's folder as a source, against peft running it unmerged."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import xpuc
from tests.helpers.adapters import save_adapter
from tests.pipelines.language.families import build, byte_tokenizer
from xpuc import XpucError
from xpuc.compiler.loading.load import load_model
from xpuc.format.adapters import read_adapter
from xpuc.format.repository import Repository
from xpuc.tools.summary import describe_weights, summarize

IDS = torch.arange(3, 15).view(2, 6)


def saved(model, folder, kind=None, **options):
    model.save_pretrained(folder)
    return (kind or type(model)).from_pretrained(folder, **options)


def assert_merged(folder, adapted):
    loaded = load_model(folder)
    torch.testing.assert_close(loaded.model(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=1e-4)
    assert loaded.adapter == folder.name
    return loaded


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma3_text", {"target_modules": ["embed_tokens"]}),
        ("gpt2", {"target_modules": ["c_proj", "wte", "lm_head"]}),
    ],
)
@pytest.mark.sweep(every=3)
def test_an_adapter_is_merged_into_the_base_that_it_names(tmp_path, family, config):
    base = saved(build(family, tie_word_embeddings=True), tmp_path / "base")
    assert_merged(tmp_path / "lora", save_adapter(base, tmp_path / "lora", task_type="CAUSAL_LM", **config))


def test_it_may_bring_a_tokenizer_more_tokens_and_pickled_weights(tmp_path):
    base, folder = saved(build("llama", tie_word_embeddings=True), tmp_path / "base"), tmp_path / "lora"
    base.resize_token_embeddings(base.config.vocab_size + 3, mean_resizing=False)
    adapted = save_adapter(base, folder)
    byte_tokenizer().save_pretrained(folder)
    torch.save(load_file(file := folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    file.unlink()
    assert assert_merged(folder, adapted).tokenizer.chat_template


def test_it_may_bring_a_head(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=20, dim=8, n_layers=1, n_heads=2, hidden_dim=8)
    kind = transformers.AutoModelForSequenceClassification
    base = saved(transformers.DistilBertForMaskedLM(config), tmp_path / "base", kind, num_labels=3)
    adapted = save_adapter(base, tmp_path / "lora", task_type="SEQ_CLS", target_modules=["q_lin"])
    assert_merged(tmp_path / "lora", adapted)


@pytest.mark.parametrize(
    ("name", "cause"), [(None, "does not name its base"), ("/gone/base", "a folder which is not there")]
)
def test_a_missing_base_is_named(tmp_path, name, cause):
    save_adapter(build("llama"), tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": name}))
    with pytest.raises(XpucError, match=cause):
        load_model(tmp_path)


@pytest.mark.parametrize("name", ["base", "models/base", "./models/base", "../run/base"])
def test_a_relative_base_is_found_from_where_the_training_ran(tmp_path, monkeypatch, caplog, name):
    (run := tmp_path / "run").mkdir()
    monkeypatch.chdir(run)
    adapted = save_adapter(saved(build("llama"), name), "out/lora")
    monkeypatch.chdir(tmp_path)
    Path("base").mkdir()  # It is no model.
    assert_merged(Path("run/out/lora"), adapted)
    assert f"base {name} is taken from {run}" in caplog.text


@pytest.mark.slow
def test_a_merged_adapter_is_not_added_again():
    base = saved(build("llama", num_hidden_layers=1, use_cache=False), "base")
    save_adapter(base, "lora")
    other = save_adapter(base, "other", target_modules=["k_proj"])
    xpuc.compile("lora", (IDS,), targets=["cpu"]).save("tuned.xpu")
    assert "with the adapter lora" in describe_weights(summarize(xpuc.Artifact.load("tuned.xpu")))
    for adapter in "lora", "other":
        with pytest.raises(XpucError, match="has the adapter lora merged in already"):
            xpuc.load_compiled("tuned.xpu", "cpu", adapter=adapter)
    with xpuc.load_compiled("tuned.xpu", "cpu", weights="base", adapter="other") as model:
        torch.testing.assert_close(model(IDS)["logits"], other(IDS).logits, atol=1e-4, rtol=1e-4)


def test_an_adapter_in_a_subfolder_is_pointed_to():
    save_adapter(build("llama"), "out/checkpoint-5")
    for read in load_model, lambda folder: read_adapter(Repository.at(folder)):
        with pytest.raises(XpucError, match=r"give the folder inside it: out.checkpoint-5"):
            read("out")
