"""Small Hugging Face models with random weights, through all three drivers."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.helpers.eager import assert_matches_eager

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = {**SMALL, "vocab_size": 50, "use_cache": False}
IDS = torch.arange(3, 17).reshape(2, 7)
TOKENS = {"input_ids": IDS, "attention_mask": (IDS < 15).long()}
IMAGE = {"pixel_values": torch.linspace(-9, 9, 3 * 32 * 32).sin().reshape(1, 3, 32, 32)}
SOUND = {
    "conv_dim": (8, 8),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embedding_groups": 2,
}

MODELS = {
    "bert": (TEXT, TOKENS),
    "roberta": (TEXT, TOKENS),
    "gpt2": (TEXT, {"input_ids": IDS}),
    "llama": ({**TEXT, "num_key_value_heads": 1}, TOKENS),
    "t5": ({**TEXT, "d_ff": 8, "num_decoder_layers": 1}, {**TOKENS, "decoder_input_ids": IDS[:, :4]}),
    "vit": ({**SMALL, "image_size": 32, "patch_size": 8}, IMAGE),
    "swin": ({"patch_size": 2, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4}, IMAGE),
    "convnext": ({"hidden_sizes": [4, 8], "depths": [1, 1], "num_stages": 2}, IMAGE),
    "mobilenet_v2": ({"depth_multiplier": 0.25}, IMAGE),
    "wav2vec2": ({**SMALL, **SOUND}, {"input_values": torch.arange(200.0).sin()[None]}),
}
SLOW = ("roberta", "t5", "mobilenet_v2")


def build(name):
    return transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(name, **MODELS[name][0])
    ).eval()


class Positional(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name in SLOW else []) for name in MODELS]
)
def test_matches_eager(name):
    torch.manual_seed(0)
    inputs = MODELS[name][1]
    assert_matches_eager(Positional(build(name), list(inputs)), *inputs.values(), tolerance=1e-4)


@pytest.mark.slow
def test_a_file_loads_quietly_without_its_library(tmp_path):
    torch.export.save(torch.export.export(build("bert"), (), TOKENS), tmp_path / "bert.pt2")
    path = (tmp_path / "bert.pt2").rename(tmp_path / "bert.pt")
    script = (
        "import sys; from xpuc.compiler.frontend import Source, import_entries;"
        "from xpuc.compiler.loading.load import load_model;"
        "imported = import_entries({'main': Source(load_model(sys.argv[1]).model)});"
        "print(*imported.signatures['main'].result.keys, 'transformers' in sys.modules)"
    )
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script, path], cwd=root, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("last_hidden_state pooler_output False\n", "")
