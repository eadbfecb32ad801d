"""Every family through the whole compiler. Too slow for the default suite: `make zoo` runs it."""

import pytest

import xpuc
from tests.pipelines.language.families import FAMILIES, assert_same_logits, build


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_eager(family):
    model = build(family)
    assert_same_logits(model, xpuc.compile(model, targets=["cpu"]), "cpu")


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 2e-2), ("bf16", 1.6e-1)])
def test_the_cache_takes_the_precision(precision, tolerance):
    model = build("llama", num_hidden_layers=1)
    artifact = xpuc.compile(model, targets=["cpu"], precision=precision)
    cache = {weight.dtype for weight in artifact.manifest.weights if weight.mutable}
    assert cache == {{"fp16": "float16", "bf16": "bfloat16"}[precision]}
    assert_same_logits(model, artifact, "cpu", tolerance)
