"""Beam search over a causal model, against transformers' `generate`."""

import pytest

import xpuc
from tests.pipelines.language.families import build, byte_tokenizer

PROMPT = "The quick brown fox"
TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def model():
    return build("gpt2", num_hidden_layers=1)


@pytest.fixture(scope="module")
def writer(model):
    with xpuc.load_language_model(xpuc.compile(model, tokenizer=TOKENIZER, targets=["cpu"]), "cpu") as loaded:
        yield loaded


def reference(model, **options):
    inputs = TOKENIZER(PROMPT, return_tensors="pt")
    return model.generate(**inputs, **options, tokenizer=TOKENIZER)[
        0, inputs["input_ids"].shape[1] :
    ].tolist()


@pytest.mark.parametrize("beams", [2, 5])
def test_the_tokens_are_those_of_transformers(model, writer, beams):
    generation = writer.generate(PROMPT, num_beams=beams, max_new_tokens=50)
    list(generation)
    assert generation.tokens == reference(model, num_beams=beams, max_new_tokens=50)


def test_a_stop_string_finishes_a_beam(model, writer):
    whole = "".join(writer.generate(PROMPT, num_beams=3, max_new_tokens=20))
    stop = [letter for letter in whole if letter.isascii() and letter.isalnum()][-1]
    generation = writer.generate(PROMPT, num_beams=3, max_new_tokens=20, stop=stop)
    assert stop not in "".join(generation)
    assert generation.tokens == reference(model, num_beams=3, max_new_tokens=20, stop_strings=[stop])
