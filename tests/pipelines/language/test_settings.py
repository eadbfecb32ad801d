"""generation_config.json, against `generate(do_sample=False)`. One compiled model serves all settings."""

import copy
from dataclasses import replace

import pytest

import xpuc
from tests.pipelines.language.families import byte_tokenizer
from xpuc.compiler.language import build as building
from xpuc.pipelines.decoding.settings import SETTINGS

PROMPT = "The quick brown fox, 0123456789"
TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def model(llama):
    return llama


@pytest.fixture(scope="module")
def compiled(llama_artifact):
    return llama_artifact


@pytest.fixture
def with_settings(model, compiled, monkeypatch):
    monkeypatch.setattr(building, "compile_model", lambda *_: compiled)

    def make(tokenizer=TOKENIZER, **settings):
        twin = copy.deepcopy(model)
        vars(twin.generation_config).update(settings)
        return twin, xpuc.compile(twin, tokenizer=tokenizer)

    return make


def greedy(model, prompt, tokenizer=TOKENIZER, **limit):
    inputs = tokenizer(prompt, return_tensors="pt")
    text = model.generate(**inputs, **limit, do_sample=False, tokenizer=tokenizer)
    return text[0, inputs["input_ids"].shape[1] :].tolist()


def generate(artifact, prompt, **options):
    with xpuc.load_language_model(artifact, device="cpu") as writer:
        generation = writer.generate(prompt, **options)
        list(generation)
    return generation


def spelled(text):
    """Biases under which the model goes on from a `9` with `text`."""
    tokens = TOKENIZER.encode("9" + text)
    return [[tokens[:end], 50.0] for end in range(2, len(tokens) + 1)]


LOOP = {(7,): 6.0, (8,): 6.0, (TOKENIZER.encode("q")[0],): 6.0}

# From the plain continuation: the settings that both sides have, and those that must then change the text.
CASES = {
    "repetition": lambda t: ({}, {"repetition_penalty": 1.3}),
    "prompt repetition": lambda t: ({}, {"encoder_repetition_penalty": 2.0}),
    "1-grams": lambda t: ({"sequence_bias": LOOP}, {"no_repeat_ngram_size": 1}),
    "3-grams": lambda t: ({"sequence_bias": LOOP}, {"no_repeat_ngram_size": 3}),
    "prompt n-grams": lambda t: ({"sequence_bias": spelled("quick")}, {"encoder_no_repeat_ngram_size": 3}),
    "bias": lambda t: ({}, {"sequence_bias": [[t[2:4], -float("inf")], [t[:1], -0.01], [[9], 3.0]]}),
    "bias, then penalty": lambda t: ({"sequence_bias": LOOP}, {"repetition_penalty": 1.5}),
    "bad words": lambda t: ({"eos_token_id": t[0]}, {"bad_words_ids": [t[:1], t[3:6]], "min_new_tokens": 1}),
    "bad sequence": lambda t: ({}, {"bad_words_ids": [t[3:6], t[9:10]]}),
    "suppressed": lambda t: ({}, {"suppress_tokens": [t[2], 999]}),
    "suppressed at first": lambda t: ({}, {"begin_suppress_tokens": [t[0], t[1]]}),
    "end tokens": lambda t: ({}, {"eos_token_id": [t[9], t[4]]}),
    "no end token": lambda t: ({"sequence_bias": {(t[1], 257): 50.0}}, {"eos_token_id": None}),
    "least length": lambda t: ({"eos_token_id": [t[3], t[4]]}, {"min_length": len(PROMPT) + 4}),
    "least new": lambda t: ({"eos_token_id": t[3]}, {"min_new_tokens": 4}),
    "least new wins": lambda t: ({"eos_token_id": t[3], "min_length": 50}, {"min_new_tokens": 3}),
    "forced end": lambda t: ({}, {"forced_eos_token_id": [257, 5]}),
    "decay": lambda t: ({}, {"exponential_decay_length_penalty": (3, 1.4)}),
    "decay of a banned end": lambda t: (
        {"exponential_decay_length_penalty": (1, 1.5), "min_new_tokens": 20},
        {"remove_invalid_values": True},
    ),
    "stop string": lambda t: ({"sequence_bias": spelled("a世界b")}, {"stop_strings": ["fox", "世界"]}),
    "stop from the prompt": lambda t: ({"sequence_bias": spelled("ab")}, {"stop_strings": "89a"}),
    "stop at a special token": lambda t: ({"sequence_bias": spelled("a<s>b")}, {"stop_strings": "a<s"}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_setting_does_what_it_does_in_transformers(model, with_settings, case):
    shared, own = CASES[case](greedy(model, PROMPT, max_new_tokens=24))
    twin, artifact = with_settings(**shared | own)
    wanted = greedy(twin, PROMPT, max_new_tokens=24)
    generation = generate(artifact, PROMPT, max_new_tokens=24)
    assert generation.tokens == wanted != greedy(with_settings(**shared)[0], PROMPT, max_new_tokens=24)
    assert (generation.stop_reason == "stop_string") == ("stop_strings" in own)


def test_a_forced_first_token_delays_the_suppressed_ones(with_settings):
    second = greedy(with_settings(forced_bos_token_id=256)[0], "x", max_new_tokens=2)[1]
    twin, artifact = with_settings(forced_bos_token_id=256, begin_suppress_tokens=[256, second])
    assert generate(artifact, "x", max_new_tokens=4).tokens == greedy(twin, "x", max_new_tokens=4)


@pytest.mark.parametrize("limits", [{"max_length": 36}, {"max_length": 36, "max_new_tokens": 7}])
def test_the_checkpoints_limit_is_the_default(with_settings, limits):
    twin, artifact = with_settings(**limits, forced_eos_token_id=257)
    assert generate(artifact, PROMPT).tokens == greedy(twin, PROMPT)
    assert len(generate(artifact, PROMPT, max_new_tokens=9).tokens) == 9


def test_sampling_obeys_the_settings_and_is_not_the_default(model, with_settings):
    _, artifact = with_settings(do_sample=True, temperature=5.0, top_k=9, num_beams=1, an_own_field=3)
    assert generate(artifact, PROMPT, max_new_tokens=9).tokens == greedy(model, PROMPT, max_new_tokens=9)
    _, artifact = with_settings(suppress_tokens=list(range(3, 258)))
    assert set(generate(artifact, PROMPT, temperature=50, seed=0).tokens) == {0, 1, 2}


def test_a_tokenizer_may_take_special_tokens_as_text(model, with_settings):
    splitting = byte_tokenizer()
    splitting.split_special_tokens = True
    wanted = greedy(model, "a<s>", splitting, max_new_tokens=4)
    found = generate(with_settings(splitting)[1], "a<s>", max_new_tokens=4).tokens
    assert found == wanted != greedy(model, "a<s>", max_new_tokens=4)


def test_the_settings_go_from_a_folder_through_a_file(with_settings, tmp_path):
    twin, _ = with_settings(repetition_penalty=1.3, sequence_bias=[[[5], -float("inf")]])
    twin.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    xpuc.compile(tmp_path).save(tmp_path / "model.xpu")
    found = generate(tmp_path / "model.xpu", PROMPT, max_new_tokens=24).tokens
    assert found == greedy(twin, PROMPT, max_new_tokens=24)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 4, "num_beam_groups": 2}, "num_beam_groups=2"),
        ({"penalty_alpha": 0.6}, "penalty_alpha=0.6"),
        ({"guidance_scale": 2.0, "token_healing": True}, "token_healing=True.* guidance_scale=2.0"),
        ({"force_words_ids": [[3]]}, "force_words_ids"),
        ({"watermarking_config": {"bias": 2.0}}, "watermarking_config"),
        ({"cache_implementation": "quantized"}, "cache_implementation"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"suppress_tokens": ["a"]}, r"suppress_tokens\[0\]: expected `int`, got `str`"),
        ({"bad_words_ids": [[]]}, "empty sequence"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(with_settings, settings, message):
    with pytest.raises(xpuc.XpucError, match=message):
        with_settings(**settings)


def test_damaged_settings_are_refused(with_settings):
    _, artifact = with_settings()
    damaged = replace(artifact, modules={**artifact.modules, SETTINGS: b'{"min_length": "a"}'})
    with pytest.raises(xpuc.XpucError, match=r"damaged: generation\.json\.min_length"):
        xpuc.load_language_model(damaged, device="cpu")


@pytest.mark.parametrize("beams", [2, 5])
def test_a_beam_search(with_settings, beams):
    twin, artifact = with_settings(num_beams=beams, length_penalty=0.5)
    expected = greedy(twin, PROMPT, max_new_tokens=40)
    assert generate(artifact, PROMPT, max_new_tokens=40).tokens == expected

    stop = [letter for letter in TOKENIZER.decode(expected) if letter.isascii() and letter.isalnum()][-1]
    stopped = generate(artifact, PROMPT, max_new_tokens=40, stop=stop)
    assert stopped.tokens == greedy(twin, PROMPT, max_new_tokens=40, stop_strings=[stop])
