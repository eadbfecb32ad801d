"""Generations that overlap: the paged KV cache, the engine, and drafts."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import zip_longest
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import xpuc
from tests.pipelines.language.families import CONTEXT
from xpuc.format.pipelines import COPY_CACHE, DECODE_BATCH
from xpuc.pipelines.decoding import decoder as decoding
from xpuc.pipelines.decoding.decoder import Decoder
from xpuc.pipelines.decoding.search import look_up
from xpuc.pipelines.decoding.stepper import Query
from xpuc.runtime.model import CompiledModel

PROMPTS = [f"{'The same start. ' * (n % 3)}{n} and {n * n}" for n in range(12)]


def tokens_of(model, prompt, **options):
    generation = model.generate(prompt, **{"max_new_tokens": 24} | options)
    list(generation)
    return generation.tokens


@pytest.fixture
def calls(monkeypatch):
    """The entry point and the shape of the first input, for each call."""
    made, call = [], CompiledModel._call

    def recording(self, entry, args, *rest):
        made.append((entry, args[0].shape))
        return call(self, entry, args, *rest)

    monkeypatch.setattr(CompiledModel, "_call", recording)
    return made


def test_threads_get_what_they_would_alone(speaker):
    def answer(number):
        return tokens_of(
            speaker, PROMPTS[number], temperature=number % 2, seed=number, max_new_tokens=10 + 2 * number
        )

    alone = list(map(answer, range(12)))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(12))) == alone


def test_generations_in_one_thread_share_their_steps(speaker, calls):
    generations = [speaker.generate(prompt, max_new_tokens=40) for prompt in PROMPTS[:4]]
    list(zip_longest(*generations))
    assert calls.count((DECODE_BATCH, (4, 1))) > 20 and len(calls) < 70
    assert [each.tokens for each in generations] == [
        tokens_of(speaker, each, max_new_tokens=40) for each in PROMPTS[:4]
    ]


def test_a_shared_beginning_is_prefilled_once(speaker, calls):
    for ending in ("first question", "other question", "first question, again"):
        tokens_of(speaker, "x" * 50 + ending, max_new_tokens=1)
    assert [shape[1] for entry, shape in calls if entry == "prefill"] == [64, 14, 7]


def test_a_conversation_prefills_only_its_last_answer_again(llama_artifact, calls):
    with xpuc.load_compiled(llama_artifact, "cpu") as model:
        decoder, text = Decoder(model, CONTEXT), list(range(50))
        decoder.answer([Query(text, prompt_length=30)])
        calls.clear()
        decoder.logits_after(text + [7] * 5)
    assert [shape[1] for entry, shape in calls if entry != COPY_CACHE] == [25]


def test_a_long_prompt_is_prefilled_between_steps(speaker, calls, monkeypatch):
    monkeypatch.setattr(decoding, "PREFILL_CHUNK", 16)
    running = speaker.generate("a", max_new_tokens=60)
    next(running)
    calls.clear()
    tokens_of(speaker, "b" * 64, max_new_tokens=1)
    assert [entry for entry, _ in calls if entry != COPY_CACHE] == [DECODE_BATCH, "prefill"] * 4


@pytest.mark.parametrize("leave", ["close", "drop"])
def test_a_generation_that_is_left_takes_no_more_steps(speaker, calls, leave):
    left = speaker.generate("a", max_new_tokens=60)
    next(left)
    if leave == "close":
        left.close()
        assert list(left) == [] and left.stop_reason == "closed"
    else:
        gc.disable()
        del left
        gc.enable()
    tokens_of(speaker, "other")
    assert {shape for entry, shape in calls if entry == DECODE_BATCH} == {(1, 1)}


def test_a_text_that_fails_harms_no_other(llama_artifact):
    with xpuc.load_compiled(llama_artifact, "cpu") as model:
        decoder = Decoder(model, CONTEXT)
        wanted, queries = decoder.logits_after([1, 2, 3]), [Query([1, 2, 3]), Query([1, 999])]
        decoder.advance(queries)
    np.testing.assert_allclose(queries[0].answer, wanted, atol=1e-5)
    assert "out of range" in str(queries[1].answer)


def test_ctrl_c_in_a_step_loses_nothing(speaker, monkeypatch):
    wanted, call = tokens_of(speaker, "kept"), CompiledModel._call
    kept = speaker.generate("kept", max_new_tokens=24)
    next(kept)

    def interrupted(*_):
        monkeypatch.setattr(CompiledModel, "_call", call)
        raise KeyboardInterrupt

    monkeypatch.setattr(CompiledModel, "_call", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tokens_of(speaker, "stopped")
    list(kept)
    assert kept.tokens == wanted


class Ledger:
    """Stands for a model. A place holds the text up to its token, and how each of that was run.

    Each read checks that, and the logits are its hash.
    """

    def __init__(self, capacity, batches):
        def bounded(upper):
            return SimpleNamespace(
                symbols=[SimpleNamespace(name="n", upper=upper)], inputs=[SimpleNamespace(shape=["n"])]
            )

        self.entries = {DECODE_BATCH: bounded(3), COPY_CACHE: bounded(capacity)} if batches else {}
        self.places = [None] * capacity

    def entry(self, name):
        return {DECODE_BATCH: self.batch, COPY_CACHE: self.copy}.get(name, self.extend)

    def write(self, token, places, how):
        before = self.places[places[-2]] if len(places) > 1 else ()
        self.places[places[-1]] = text = (*before, (token, how))
        assert [self.places[place] for place in places] == [text[: n + 1] for n in range(len(text))]
        return [hash(text) % 2**20]

    def extend(self, tokens, mask):
        start, how = mask.sum() - tokens.size, mask.size * (tokens.size > 1)
        return np.array(
            [self.write(token, range(start + n + 1), how) for n, token in enumerate(tokens[0].tolist())][-1:]
        )

    def batch(self, tokens, places):
        return np.array(
            [
                self.write(token, row[row >= 0], 0)
                for (token,), row in zip(tokens.tolist(), places, strict=True)
            ]
        )

    def copy(self, sources, targets):
        for target, text in zip(targets, [self.places[each] for each in sources], strict=True):
            self.places[target] = text


def alone(query):
    """With chunks of 9 in a context of 28. A prefilled token has its window, and any other 0."""
    prefilled = query.prompt_length - (query.prompt_length % 9 == 1)
    hows = [min(at // 9 * 9 + 9, 28) * (at < prefilled) for at in range(len(query.tokens))]
    return hash(tuple(zip(query.tokens, hows, strict=True))) % 2**20


TEXTS = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=24), min_size=1, max_size=6)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(TEXTS, max_size=6), st.sampled_from([28, 40, 300]), st.booleans())
def test_any_texts_find_the_keys_that_they_would_alone(rounds, capacity, batches):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("xpuc.pipelines.decoding.stepper.is_torn", lambda _: False)
        patch.setattr(decoding, "PREFILL_CHUNK", 9)
        patch.setattr("xpuc.pipelines.decoding.cache._SLACK", 3)
        decoder = Decoder(Ledger(capacity, batches), 28)
        for texts in rounds:
            queries = [Query(text, prompt_length=len(text)) for text in texts]
            for _ in range(4):
                answers = decoder.answer(queries)
                assert [each[0] for each in answers] == list(map(alone, queries))
                queries = [
                    replace(query, tokens=[*query.tokens, n % 2], answer=None)
                    for n, query in enumerate(queries)
                ]


def test_an_artifact_without_the_batch_entries_takes_turns(llama_artifact, speaker, monkeypatch):
    entries = CompiledModel.entries.fget
    monkeypatch.setattr(CompiledModel, "entries", property(lambda self: {"decode": entries(self)["decode"]}))
    with xpuc.load_language_model(llama_artifact, device="cpu") as old, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda p: tokens_of(old, p), PROMPTS)) == [
            tokens_of(speaker, p) for p in PROMPTS
        ]
        with pytest.raises(xpuc.XpucError, match="a draft cannot help"):
            old.generate("x", draft="prompt")


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 3}])
def test_a_draft_changes_no_token(llama_artifact, speaker, calls, sampling):
    prompt, options = "abcabcabcab", {"max_new_tokens": 60, **sampling}
    wanted = tokens_of(speaker, prompt, **options)
    assert tokens_of(speaker, prompt, draft="prompt", **options) == wanted
    with xpuc.load_language_model(llama_artifact, device="cpu") as twin:
        calls.clear()
        assert tokens_of(speaker, prompt, draft=twin, **options) == wanted
    # A model guesses its own greedy text, five tokens a step.
    assert sampling or calls.count((DECODE_BATCH, (5, 1))) == (len(wanted) - 1) // 5


def test_a_draft_needs_the_same_vocabulary(llama_artifact, speaker):
    other = llama_artifact.modules["tokenizer.json"].replace(b'"!":0', b'"!!":0')
    artifact = replace(llama_artifact, modules=llama_artifact.modules | {"tokenizer.json": other})
    with (
        xpuc.load_language_model(artifact, "cpu") as draft,
        pytest.raises(xpuc.XpucError, match="vocabulary"),
    ):
        speaker.generate("x", draft=draft)


def test_prompt_lookup_takes_the_longest_and_latest_match():
    assert look_up([1, 2, 3, 7, 8, 0, 2, 3, 9, 1, 2, 3], 2) == [7, 8]
    assert look_up([2, 3, 7, 2, 3, 9, 2, 3], 4) == [9, 2, 3]
    assert look_up([1, 2, 3], 4) == []
