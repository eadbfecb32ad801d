"""Flan-T5, whose encoder has values in the thousands, in fp16."""

import pytest
import torch
import transformers

import xpuc
from benchmarks.models import relative_error

CHECKPOINT = "google/flan-t5-small"
PROMPTS = ["translate English to German: The house is wonderful.", "1 + 1 = ?\n\n...", "Is it good? Yes!"]


@pytest.mark.slow
@torch.no_grad()
def test_flan_t5_is_right_in_fp16():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(CHECKPOINT)
    inputs = dict(
        transformers.AutoTokenizer.from_pretrained(CHECKPOINT)(PROMPTS, padding=True, return_tensors="pt")
    )
    inputs |= {"decoder_input_ids": model.generate(**inputs, max_new_tokens=8), "use_cache": False}
    artifact = xpuc.compile(model, (), inputs, precision="fp16", targets=["cpu"])
    wide = [each.name for each in artifact.manifest.weights if each.dtype == "float32" and each.shape[1:]]
    assert wide == [f"encoder.block.{block}.layer.1.DenseReluDense.wo.weight" for block in (1, 2, 6, 7)]
    with xpuc.load_compiled(artifact, "cpu") as run:
        assert relative_error(run(**inputs), model(**inputs)) < 1e-2
