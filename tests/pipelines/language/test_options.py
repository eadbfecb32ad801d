"""What a call of `generate` may ask for, and the commands that pass it on."""

import json

import jsonschema
import numpy as np
import pytest
import torch
import transformers

import xpuc
from tests.pipelines.language.families import byte_tokenizer
from xpuc.pipelines.decoding.logits import Sampler

PROMPT = "The quick brown fox"
IDS = torch.tensor([byte_tokenizer().encode(PROMPT)])
LETTERS = dict.fromkeys(byte_tokenizer().encode("abcde"), 30.0)


def finished(speaker, prompt=PROMPT, **options):
    generation = speaker.generate(prompt, **{"max_new_tokens": 30} | options)
    return "".join(generation), generation


def test_a_repetition_penalty_is_that_of_transformers(llama, speaker):
    wanted = llama.generate(IDS, max_new_tokens=30, repetition_penalty=1.5)[0, IDS.shape[1] :].tolist()
    assert finished(speaker, repetition_penalty=1.5)[1].tokens == wanted != finished(speaker)[1].tokens


@torch.no_grad()
def test_penalties_count_the_new_tokens_and_logprobs_are_the_models_own(llama, speaker):
    options = {"presence_penalty": 0.5, "frequency_penalty": 0.7, "logit_bias": LETTERS, "logprobs": 3}
    _, generation = finished(speaker, **options)
    logits = llama(torch.tensor([generation.prompt_tokens + generation.tokens])).logits[0, IDS.shape[1] - 1 :]
    counts = torch.zeros(258)
    for row, token, found in zip(logits, generation.tokens, generation.logprobs, strict=False):
        scores = row - 0.5 * counts.sign() - 0.7 * counts
        scores[list(LETTERS)] += 30
        assert token == found.token == scores.argmax() and found.text in "abcde"
        values, likeliest = row.log_softmax(0).topk(3)
        assert [each.token for each in found.top] == likeliest.tolist()
        wanted = [row.log_softmax(0)[token], *values]
        np.testing.assert_allclose([each.logprob for each in (found, *found.top)], wanted, atol=1e-4)
        counts[token] += 1
    assert counts.sum() == 30


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(5, 1, 0), (0, 0.7, 0), (0, 1, 0.3), (12, 0.9, 0.2)])
def test_the_filters_keep_what_those_of_transformers_keep(top_k, top_p, min_p):
    logits = scores = torch.randn(1, 40, generator=torch.Generator().manual_seed(0))
    for warper in (
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(top_k or 40),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    sampler, wanted = Sampler(0.8, top_p, 0, top_k, min_p), scores[0].softmax(0).numpy()
    counts = np.bincount([sampler.choose(logits[0].numpy()) for _ in range(3000)], minlength=40)
    assert np.array_equal(counts > 0, wanted > 0)
    np.testing.assert_allclose(counts / 3000, wanted, atol=0.025)


def test_the_text_ends_before_the_first_stop_string(speaker):
    options = {"logit_bias": LETTERS, "temperature": 5, "seed": 0}
    whole, _ = finished(speaker, **options)
    stop = [whole[20:24], whole[9:13], whole[2:6] + "!", "fox"]
    text, generation = finished(speaker, stop=stop, **options)
    assert (text, generation.stop_reason) == (whole[: whole.index(stop[1])], "stop_string")
    assert len(generation.tokens) == len(text) + 4
    assert finished(speaker, stop=whole[-2:] + "!", **options)[0] == whole


SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/digit"}, "b": {"enum": ["é", None]}},
    "required": ["a", "b"],
    "additionalProperties": False,
    "$defs": {"digit": {"type": "integer", "minimum": 3, "maximum": 9}},
}


@pytest.mark.parametrize("options", [{}, {"temperature": 3, "seed": 1}, {"draft": "prompt"}])
def test_the_text_meets_a_schema(speaker, options):
    text, generation = finished(speaker, json_schema=SCHEMA, max_new_tokens=60, **options)
    jsonschema.validate(json.loads(text), SCHEMA)
    assert generation.stop_reason == "end_token"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 5}, "top-k has no effect on greedy"),
        ({"top_k": -1, "temperature": 1}, "top-k cannot be -1"),
        ({"min_p": 2, "temperature": 1}, "min-p cannot be 2"),
        ({"repetition_penalty": 0}, "the repetition penalty cannot be 0"),
        ({"presence_penalty": float("nan")}, "the presence penalty cannot be nan"),
        ({"logit_bias": {258: 1}}, "names the token 258"),
        ({"logit_bias": {"a": 1}}, "a token in logit_bias cannot be 'a'"),
        ({"stop": [""]}, "stop cannot be"),
        ({"logprobs": -1}, "logprobs cannot be -1"),
        ({"json_schema": "{}"}, "cannot be a str"),
        ({"json_schema": {"type": "thing"}}, "the JSON Schema cannot be followed"),
        ({"json_schema": {"$ref": "other.json"}}, "the JSON Schema cannot be followed"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"tools": [{"name": "f"}]}, "which plain text does not"),
        ({"tools": ["f"]}, "a tool must be a dict"),
        ({"tool_choice": "required"}, "there is no such tool"),
        ({"draft": "model.xpu"}, "the draft cannot be"),
    ],
)
def test_bad_options(speaker, options, message):
    with pytest.raises(xpuc.XpucError, match=message):
        speaker.generate(PROMPT, **options)


def test_chat_keeps_the_conversation(cli, llama_artifact, speaker):
    llama_artifact.save("model.xpu")
    printed = cli(
        "chat model.xpu --system S -n 4", stdin="\ufeffone\r\n\r\ntwo\r\n/new\r\none\n/exit\nmore"
    ).stdout_bytes.decode()
    messages, answers = [{"role": "system", "content": "S"}], []
    for turn in ("one", "two"):
        messages.append({"role": "user", "content": turn})
        answers.append(finished(speaker, messages, max_new_tokens=4)[0])
        messages.append({"role": "assistant", "content": answers[-1]})
    assert printed == "".join(f"{each}\n" for each in (*answers, answers[0]))
    assert "leaves no room" in cli("chat model.xpu", status=1, stdin="x" * 100).stderr


def test_the_wrong_kind_of_artifact_is_named(cli, llama_artifact):
    llama_artifact.save("model.xpu")
    assert (
        "but a language model\nhint: use `xpuc generate`" in cli("draw model.xpu x -o x.png", status=1).stderr
    )
    assert "compile it first" in cli("chat hf:owner/name", status=1).stderr


def test_the_command_takes_a_schema_and_a_draft(cli, llama_artifact, speaker, tmp_path):
    llama_artifact.save("model.xpu")
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), "utf-16")
    printed = cli(f"generate model.xpu '{PROMPT}' --json-schema schema.json --draft model.xpu").stdout
    assert printed == finished(speaker, json_schema=SCHEMA)[0] + "\n"
    assert "cut short" in cli("generate model.xpu x --json-schema schema.json -n 3", status=1).stderr


def test_bench_gives_the_rates(cli, llama_artifact):
    llama_artifact.save("model.xpu")
    report = json.loads(cli("bench model.xpu --calls 1 --json --users 3 --new-tokens 5").stdout)["generation"]
    assert (report["prompt_tokens"], report["new_tokens"], report["users"]) == (75, 5, 3)
    assert min(report.values()) > 0
    assert all(
        row in cli("bench model.xpu --calls 1").stdout for row in ("prefill ", "first token", "decoding")
    )
    assert "do not fit" in cli("bench model.xpu --prompt-tokens 80", status=1).stderr
    assert "--cache-length" in cli("bench model.xpu --users 9", status=1).stderr
