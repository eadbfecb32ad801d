"""The benchmark of the 8B Llama, at a tiny size."""

import pytest
import torch
import transformers

import xpuc
from benchmarks import large_model

SHAPE = large_model.SHAPE | {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
}


@pytest.mark.slow
def test_the_programs_without_weights_are_those_of_a_real_compile_and_run(tmp_path, capsys):
    large_model.prepare_gpu(tmp_path, SHAPE, context=128, target="vulkan")
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).eval()
    real = xpuc.compile(model, targets=["vulkan"], precision="fp16", quantize="int4", context_length=128)
    prepared = xpuc.Artifact.load(tmp_path / "llama-8b.xpu")
    assert (prepared.manifest.variants, prepared.modules) == (real.manifest.variants, real.modules)

    large_model.run_gpu(tmp_path, contexts=(8, 80), peer="cpu")
    assert [row.split()[1] for row in capsys.readouterr().out.splitlines()[-2:]] == ["8", "80"]
