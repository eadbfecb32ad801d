import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import xpuc
from tests.helpers.eager import TARGETS, assert_valid
from tests.pipelines.language.families import CONTEXT, assert_same_logits, build, byte_tokenizer
from xpuc.format.pipelines import TOKENIZER, Language
from xpuc.pipelines.decoding.logits import Sampler
from xpuc.pipelines.tokenizer import Tokenizer

PROMPT = "Grüße, 世界"


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="module")
def model():
    return build("mistral", num_hidden_layers=1, sliding_window=20)


@pytest.fixture(scope="module")
def artifact(model, tokenizer):
    return xpuc.compile(model, tokenizer=tokenizer, targets=TARGETS)


@pytest.fixture(scope="module")
def writer(artifact):
    with xpuc.load_language_model(artifact, device="cpu") as loaded:
        yield loaded


def greedy(model, tokens, count):
    text = model.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)
    return text[0, len(tokens) :].tolist()


@pytest.mark.parametrize("target", TARGETS)
def test_logits_match_eager(model, artifact, target):
    assert_valid(artifact)
    assert_same_logits(model, artifact, target)


def test_the_weights_keep_their_names(model, artifact):
    assert {each.name for each in artifact.manifest.weights if each.persistent} == model.state_dict().keys()


def test_greedy_text_is_that_of_transformers(model, tokenizer, writer, monkeypatch):
    monkeypatch.setattr("xpuc.pipelines.decoding.decoder.PREFILL_CHUNK", 7)
    wanted = greedy(model, tokenizer.encode(PROMPT), 64)
    generation = writer.generate(PROMPT, max_new_tokens=64)
    assert "".join(generation) == tokenizer.decode(wanted, skip_special_tokens=True)
    assert (generation.tokens, generation.stop_reason) == (wanted, "max_new_tokens")


def test_a_conversation_goes_through_the_template(model, tokenizer, writer):
    messages = [{"role": "user", "content": "{{ 6 * 7 }}"}]
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    generation = writer.generate(messages, max_new_tokens=8)
    list(generation)
    assert generation.tokens == greedy(model, tokens, 8)


def test_generations_may_take_turns(writer):
    prompts = ["one", "only"]
    alone = [list(writer.generate(prompt, max_new_tokens=12)) for prompt in prompts]
    turns = list(zip(*(writer.generate(prompt, max_new_tokens=12) for prompt in prompts), strict=False))
    assert turns and turns == list(zip(*alone, strict=False))


def test_it_stops_at_an_end_token(model, tokenizer, artifact):
    wanted = greedy(model, tokenizer.encode(PROMPT), 5)
    language = replace(Language.of(artifact.modules), end_tokens=(wanted[-1],))
    ending = replace(artifact, modules=artifact.modules | language.as_members())
    with xpuc.load_language_model(ending, device="cpu") as writer:
        generation = writer.generate(PROMPT)
        list(generation)
    assert (generation.tokens, generation.stop_reason) == (
        wanted[: wanted.index(wanted[-1]) + 1],
        "end_token",
    )


def test_it_stops_when_the_context_is_full(writer):
    generation = writer.generate("x" * (CONTEXT - 2))
    list(generation)
    assert (len(generation.tokens), generation.stop_reason) == (2, "context_length")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("x" * CONTEXT, {}, "the prompt has 80 tokens, which leaves no room in a context of 80"),
        ("", {}, "the prompt is empty"),
        ("a", {"max_new_tokens": True}, "the token limit cannot be True"),
        ("a\udcff", {}, "not valid Unicode at character 1"),
        (["hello"], {}, "a conversation is a list of messages"),
        (7, {}, "give text"),
        ("x", {"max_new_tokens": 0}, "the token limit cannot be 0"),
        ("x", {"temperature": -1}, "the temperature cannot be -1"),
        ("x", {"top_p": 0.5}, "no effect on greedy"),
    ],
)
def test_bad_requests(writer, prompt, options, message):
    with pytest.raises(xpuc.XpucError, match=message):
        writer.generate(prompt, **options)


def test_an_artifact_without_a_tokenizer_is_refused(artifact):
    with pytest.raises(xpuc.XpucError, match="has no tokenizer"):
        xpuc.load_language_model(
            replace(artifact, modules={k: v for k, v in artifact.modules.items() if k != Language.member})
        )


def test_the_command_needs_no_torch(artifact, writer, tmp_path):
    artifact.save(tmp_path / "model.xpu")
    code = "import sys; sys.modules.update(torch=None, transformers=None); import xpuc.__main__"
    arguments = ["generate", tmp_path / "model.xpu", PROMPT, "-n", "20", "--device", "cpu"]
    command = [sys.executable, "-X", "utf8", "-c", code, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True)
    wanted = "".join(writer.generate(PROMPT, max_new_tokens=20))
    assert (done.stdout.decode(), done.stderr) == (wanted + "\n", b"")


def test_pieces_are_whole_characters(artifact, tokenizer):
    pieces = Tokenizer(artifact.modules[TOKENIZER]).stream(tokenizer.encode("x"), tokenizer.encode(PROMPT))
    assert list(pieces) == list(PROMPT)


@pytest.mark.parametrize(
    ("temperature", "top_p", "wanted"),
    [(1, 1, [0.1, 0.6, 0.3]), (1, 0.8, [0, 2 / 3, 1 / 3]), (0.5, 1, [1 / 46, 36 / 46, 9 / 46])],
)
def test_sampling_follows_the_distribution(temperature, top_p, wanted):
    sampler, logits = Sampler(temperature, top_p, seed=0), np.log([0.1, 0.6, 0.3])
    counts = np.bincount([sampler.choose(logits) for _ in range(3000)])
    np.testing.assert_allclose(counts / 3000, wanted, atol=0.025)
