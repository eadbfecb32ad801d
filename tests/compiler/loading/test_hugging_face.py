"""Folders from `save_pretrained`, with small seeded models."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import xpuc
from tests.helpers.eager import assert_same
from xpuc.compiler.loading.load import load_model
from xpuc.compiler.options import CompileOptions

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def bert(kind=transformers.BertForSequenceClassification):
    return kind(transformers.BertConfig(vocab_size=20, max_position_embeddings=16, **SMALL)).eval()


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_text_model_takes_any_batch_and_length(cli):
    model = bert()
    model.save_pretrained("my bert-1.5")
    assert "1 <= tokens <= 16" in cli("compile 'my bert-1.5/' --target cpu").stdout
    with xpuc.load_compiled("my bert-1.5.xpu", "cpu") as run, torch.no_grad():
        for shape in [(1, 1), (3, 16), (2, 2)]:
            inputs = {"input_ids": torch.randint(20, shape), "attention_mask": torch.ones(shape).long()}
            inputs["attention_mask"][0, 1:] = 0
            assert_same(run(**inputs), dict(model(**inputs)))


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **SMALL))


def whisper():
    layers = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")}
    config = transformers.WhisperConfig(d_model=8, max_source_positions=10, **layers)
    return transformers.WhisperForConditionalGeneration(config)


def wav2vec2():
    return transformers.Wav2Vec2ForCTC(
        transformers.Wav2Vec2Config(conv_dim=[4] * 7, num_conv_pos_embedding_groups=2, **SMALL)
    )


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (vit, {"pixel_values": (3, 32, 32)}),
        (whisper, {"input_features": (80, 20), "decoder_input_ids": (8,)}),
        (wav2vec2, {"input_values": (1600,)}),
    ],
)
def test_the_class_and_the_inputs_follow_the_configuration(build, shapes):
    model = build()
    model.save_pretrained("model")
    loaded = load_model("model")
    assert type(loaded.model) is type(model) and not loaded.model.training
    assert {name: example.shape[1:] for name, example in loaded.default.kwargs.items()} == shapes


def test_the_dtype_is_the_checkpoints_unless_a_precision_is_given():
    vit().bfloat16().save_pretrained("model")
    assert load_model("model").default.kwargs["pixel_values"].dtype == torch.bfloat16
    artifact = xpuc.compile("model", inputs=["1x3x32x32"], precision="fp32", targets=["cpu"])
    assert artifact.manifest.signatures["main"].outputs[0].dtype == "float32"


@pytest.mark.parametrize(
    ("generates", "precision", "dtype"),
    [(True, "fp16", torch.bfloat16), (True, "bf16", torch.float32), (False, "fp16", torch.float32)],
)
def test_a_language_model_is_not_copied_to_float32_where_a_pass_widens_it(generates, precision, dtype):
    model = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **SMALL))
        if generates
        else bert()
    )
    model.bfloat16().save_pretrained("model")
    kept = CompileOptions(precision=precision).widened_dtypes
    assert load_model("model", float32=True, kept=kept).model.dtype == dtype


def test_a_head_without_weights_is_refused():
    bert(transformers.BertModel).save_pretrained("model")
    edit_config("model", architectures=["BertForSequenceClassification"])
    with pytest.raises(xpuc.XpucError, match=r"lacks weights .*: classifier.bias, classifier.weight"):
        load_model("model")


def test_a_clone_without_its_weights_is_named():
    bert().save_pretrained("model")
    Path("model/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(xpuc.XpucError, match=r"model\.safetensors is a Git LFS pointer"):
        load_model("model")


def test_code_in_the_folder_needs_trust():
    bert().save_pretrained("model")
    Path("model/own.py").write_text(f"open({str(Path('marker').absolute())!r}, 'w')")
    edit_config("model", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(xpuc.XpucError, match=r"(?s)code of its own.*--trust"):
        load_model("model")
    assert not Path("marker").exists()


def test_a_causal_model_without_inputs_is_compiled_for_generation(cli):
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, n_positions=32)
    transformers.GPT2LMHeadModel(config).save_pretrained("model")
    assert "positions end at 32" in cli("compile model --context-length 33", status=1).stderr
    assert "without inputs" in cli("compile model --context-length 16 --input 1x4", status=1).stderr


def test_a_model_that_returns_a_cache_is_told_how_to_stop():
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(**sizes, num_hidden_layers=1)).eval()
    with pytest.raises(xpuc.XpucError, match="hint: set use_cache=False"):
        xpuc.compile(model, (torch.ones(1, 4, dtype=torch.int64),))
