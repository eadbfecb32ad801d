"""The options that a model which does not fit is told to compile with."""

import pytest

import xpuc
from tests.pipelines.language.families import CONTEXT, build
from xpuc.runtime.fit import ways_to_fit


@pytest.mark.slow
def test_a_cache_for_many_texts_is_shortened_without_lengthening_the_context():
    model = build("llama", num_hidden_layers=1)
    manifest = xpuc.compile(model, targets=["cpu"], cache_length=2**16).manifest
    hint = ways_to_fit(manifest.variants[0], manifest, 5 * 2**20)
    assert hint.startswith(f"compile it with --context-length {CONTEXT} --cache-length 32768 (about ")
    assert "--quantize" not in hint
