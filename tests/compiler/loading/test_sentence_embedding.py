"""Folders from sentence-transformers, against its formulas applied to each sentence without its padding."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import xpuc
from tests.compiler.loading.test_hugging_face import bert
from tests.helpers.eager import assert_same
from xpuc.compiler.loading.load import load_model

IDS = torch.randint(20, (3, 6), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1]])
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def save(model, *modules, folder=""):
    """Each module is its kind, its configuration and, if it has any, its weights."""
    model.save_pretrained(Path("model", folder))
    listed = [{"name": "0", "path": folder, "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config, *weights) in enumerate(modules, 1):
        path = Path("model", f"{number}_{kind}")
        listed.append(
            {"name": str(number), "path": path.name, "type": f"sentence_transformers.models.{kind}"}
        )
        if config:
            path.mkdir()
            (path / "config.json").write_text(json.dumps(config))
        for each in weights:
            save_file(nn.ModuleDict(each).state_dict(), path / "model.safetensors")
    Path("model/modules.json").write_text(json.dumps(listed))


def pooling(**config):
    return "Pooling", {"word_embedding_dimension": 8, **config}


def pooled(states, modes, skipped=(0, 0, 0)):
    rows = []
    for row, mask, start in zip(states, MASK, skipped, strict=True):
        tokens = row[mask.bool()][start:]
        ranks = torch.arange(len(tokens))[:, None] + start + 1
        sums = [tokens.mean(0), tokens.sum(0) / len(tokens) ** 0.5, (tokens * ranks).sum(0) / ranks.sum()]
        vectors = dict(zip(MODES, [tokens[0], tokens.amax(0), *sums, tokens[-1]], strict=True))
        rows.append(torch.cat([vectors[mode] for mode in modes]))
    return torch.stack(rows)


@torch.no_grad()
def test_the_modules_are_compiled_in_and_the_other_results_stay():
    model, linear, residual = bert(transformers.BertModel), nn.Linear(48, 5), nn.Linear(48, 5, bias=False)
    norm = nn.LayerNorm(5)
    norm.bias.normal_()
    dense = {"in_features": 48, "out_features": 5, "activation_function": "torch.nn.modules.activation.GELU"}
    save(
        model,
        pooling(pooling_mode=MODES[::-1], include_prompt=False),
        ("Dense", dense | {"use_residual": True}, {"linear": linear, "residual": residual}),
        ("Dropout", {"dropout": 0.5}),
        ("LayerNorm", {"dimension": 5}, {"norm": norm}),
        ("Normalize", None),
    )
    Path("model/config_sentence_transformers.json").write_text('{"truncate_dim": 4}')
    results, skipped = dict(model(IDS, MASK)), torch.tensor([2, 0, 1])
    x = pooled(results["last_hidden_state"], MODES[::-1], skipped)
    wanted = nn.functional.normalize(norm(nn.functional.gelu(linear(x)) + residual(x)))[:, :4]
    with xpuc.load_compiled(xpuc.compile("model", targets=["cpu"]), "cpu") as run:
        found = run(input_ids=IDS, attention_mask=MASK, prompt_length=skipped)
        assert model.state_dict().keys() < run.state_dict().keys()
    assert_same(found, results | {"sentence_embedding": wanted}, tolerance=1e-4)


def t5():
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    return model, model.encoder


def with_head(kind):
    model = bert(kind)
    return model, model.bert


@pytest.mark.parametrize(
    ("build", "folder"),
    [
        (t5, ""),
        (lambda: with_head(transformers.BertForMaskedLM), "0_Transformer"),
        (lambda: with_head(transformers.BertLMHeadModel), ""),
    ],
)
@torch.no_grad()
def test_only_the_encoder_of_a_checkpoint_is_used(build, folder):
    model, encoder = build()
    flags = {
        "pooling_mode_mean_tokens": True,
        "pooling_mode_max_tokens": False,
        "pooling_mode_cls_token": True,
    }
    save(model, pooling(**flags), folder=folder)
    loaded, states = load_model("model"), encoder(IDS, attention_mask=MASK).last_hidden_state
    assert list(loaded.default.kwargs) == ["input_ids", "attention_mask"]
    wanted = {"last_hidden_state": states, "sentence_embedding": pooled(states, ["cls", "mean"])}
    assert_same(loaded.model(IDS, MASK), wanted)


def test_a_cross_encoder_keeps_its_head():
    save(bert())
    assert list(load_model("model").model(IDS)) == ["logits"]


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (("LSTM", None), r"has the module sentence_transformers\.models\.LSTM"),
        (("Pooling", None), "2_Pooling .* config.json is missing"),
        (pooling(pooling_mode="median"), "median is no pooling mode"),
        (("Normalize", {"p": 1}), "unexpected keyword argument 'p'"),
        (("Dense", {"in_features": 8, "out_features": 2}), "2_Dense .* has no model.safetensors"),
        (("Dense", {"in_features": 8, "out_features": 2, "activation_function": "own.Tanh"}), "own.Tanh"),
    ],
)
def test_a_module_that_cannot_be_followed_is_refused(module, message):
    save(bert(transformers.BertModel), pooling(), module)
    with pytest.raises(xpuc.XpucError, match=message):
        load_model("model")
