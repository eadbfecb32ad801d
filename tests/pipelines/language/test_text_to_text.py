"""Encoder-decoders against transformers' `generate`. One compiled model serves all settings."""

import copy
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import transformers

import xpuc
from tests.helpers.eager import assert_same
from tests.pipelines.language.encoder_decoders import (
    CONTEXT,
    FAMILIES,
    build,
    marian_tokenizer,
    reference,
    train_pieces,
)
from xpuc.compiler.seq2seq import build as building
from xpuc.compiler.seq2seq import text as compiling
from xpuc.compiler.seq2seq.pieces import save_pieces
from xpuc.compiler.seq2seq.steps import entry_points
from xpuc.format.pipelines import EncoderDecoder, Pieces
from xpuc.pipelines.language.pieces import PieceEncoder
from xpuc.pipelines.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")

PROMPTS = (">>fr<< hello, world!", "the quick brown fox", " ", "a lazy dog. it's fine")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return marian_tokenizer(tmp_path_factory.mktemp("marian"))


@pytest.fixture(scope="module")
def model():
    return build("marian")


@pytest.fixture(scope="module")
def compiled(model, tokenizer):
    return xpuc.compile(model, tokenizer=tokenizer, targets=["cpu"])


@pytest.fixture(scope="module")
def writer(compiled):
    with xpuc.load_language_model(compiled, "cpu") as loaded:
        yield loaded


def tokens_of(generation):
    list(generation)
    return generation.tokens


@pytest.mark.parametrize("beams", [1, 2, 5])
def test_tokens_and_text_are_those_of_transformers(model, tokenizer, writer, beams):
    for prompt in PROMPTS:
        generation = writer.generate(prompt, max_new_tokens=CONTEXT - 1, num_beams=beams)
        text = "".join(generation)
        assert generation.tokens == reference(
            model, tokenizer, prompt, max_new_tokens=CONTEXT - 1, num_beams=beams
        )
        assert text.strip() == tokenizer.decode(generation.tokens, skip_special_tokens=True)


_ENDING = {"num_beams": 3, "max_length": 30, "sequence_bias": [[[7], 2.0]], "eos_token_id": [0, 7]}


@pytest.mark.parametrize(
    "settings",
    [
        {**_ENDING, "length_penalty": 2, "early_stopping": True, "min_length": 6, "no_repeat_ngram_size": 2},
        {**_ENDING, "length_penalty": 2.0, "early_stopping": "never"},
        {**_ENDING, "length_penalty": 0.3, "repetition_penalty": 1.5},
        {**_ENDING, "forced_bos_token_id": 9, "renormalize_logits": True, "bad_words_ids": [[59], [4, 4]]},
        {"max_new_tokens": 12, "encoder_no_repeat_ngram_size": 1, "encoder_repetition_penalty": 1.4},
    ],
)
def test_the_checkpoints_settings_are_followed(model, tokenizer, compiled, monkeypatch, settings):
    monkeypatch.setattr(building, "compile_model", lambda *_: compiled)
    twin = copy.deepcopy(model)
    vars(twin.generation_config).update(settings)
    with xpuc.load_language_model(xpuc.compile(twin, tokenizer=tokenizer), "cpu") as loaded:
        for prompt in PROMPTS:
            assert tokens_of(loaded.generate(prompt)) == reference(twin, tokenizer, prompt)


def test_generations_that_overlap_give_what_they_would_alone(writer):
    def start(number):
        return writer.generate(PROMPTS[number % 4], max_new_tokens=20, num_beams=1 + number % 3)

    alone = [tokens_of(start(number)) for number in range(8)]
    generations = [start(number) for number in range(8)]
    abandoned = start(0)
    next(abandoned)
    while [piece for each in generations if (piece := next(each, None))]:
        pass
    assert [each.tokens for each in generations] == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda number: tokens_of(start(number)), range(8))) == alone


def test_a_beam_search_records_logprobs(model, tokenizer, writer):
    generation = writer.generate(PROMPTS[1], max_new_tokens=6, num_beams=3, logprobs=0)
    labels = torch.tensor([tokens_of(generation)])
    logits = model(**tokenizer(PROMPTS[1], return_tensors="pt"), labels=labels).logits[0].detach()
    expected = logits.log_softmax(-1).gather(1, labels.T)[:, 0]
    assert [each.logprob for each in generation.logprobs] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_source_may_fill_the_context_but_not_pass_it(model, tokenizer, writer):
    prompt = "<unk>" * (CONTEXT - 1)
    assert tokens_of(writer.generate(prompt, max_new_tokens=5)) == reference(
        model, tokenizer, prompt, max_new_tokens=5
    )
    with pytest.raises(xpuc.XpucError, match=f"has {CONTEXT + 1} tokens, and the encoder takes {CONTEXT}"):
        writer.generate(prompt + "<unk>")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 0}, "num_beams cannot be 0"),
        ({"num_beams": 2.0}, "num_beams cannot be 2.0"),
        ({"num_beams": 1000}, "num_beams cannot be 1000"),
        ({"num_beams": 2, "temperature": 0.5}, "takes no temperature"),
    ],
)
def test_bad_options_are_refused(writer, options, message):
    with pytest.raises(xpuc.XpucError, match=message):
        writer.generate("a", **options)


def test_beams_reuse_places_until_they_do_not_fit(writer, compiled):
    def generate(places):
        modules = {**compiled.modules, **EncoderDecoder(32, places, 59).as_members()}
        with xpuc.load_language_model(replace(compiled, modules=modules), "cpu") as loaded:
            return tokens_of(loaded.generate(PROMPTS[0], max_new_tokens=30, num_beams=8))

    assert generate(8 * 25) == tokens_of(writer.generate(PROMPTS[0], max_new_tokens=30, num_beams=8))
    with pytest.raises(xpuc.XpucError, match="do not fit in a KV cache of 32"):
        generate(32)


def test_it_runs_without_transformers(compiled, writer, tmp_path):
    compiled.save(tmp_path / "marian.xpu")
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None); import xpuc; "
        "print(ascii(''.join(xpuc.load_language_model(sys.argv[1], 'cpu').generate(sys.argv[2]))))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code, tmp_path / "marian.xpu", PROMPTS[0]], text=True
    )
    assert printed.strip() == ascii("".join(writer.generate(PROMPTS[0])))


def test_sentencepiece_tokenizers_give_transformers_tokens(tokenizer, tmp_path):
    names = ["<s>", "<pad>", "</s>", "<unk>", *train_pieces(tmp_path / "m2m.spm", PROMPTS)]
    (tmp_path / "vocab.json").write_text(json.dumps({name: token for token, name in enumerate(names)}))
    many = transformers.M2M100Tokenizer(str(tmp_path / "vocab.json"), str(tmp_path / "m2m.spm"), "de", "fr")
    for each in tokenizer, many:
        members = save_pieces(each)
        encode = PieceEncoder(Pieces.of(members), members)
        for text in *PROMPTS, ">>xx<<a", "a >>fr<< b", "ô 猫猫\tqz </s>>>fr<< <pad>", "__fr__ dog":
            assert encode(text, True) == each(text).input_ids, text


def test_spaces_are_cleaned_up_across_pieces():
    names = ["▁", "▁a", ".", "▁.", "'", "▁'", "s", "n", "▁n", "t", "ve", ","]
    pieces = [(name, -1.0) for name in ["<pad>", "</s>", "<unk>", *names]]
    tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0, clean_up_tokenization_spaces=True)
    assert compiling._cleans_up(tokenizer)
    ours = Tokenizer(tokenizer.backend_tokenizer.to_str().encode(), cleans_up=True)
    for tokens in torch.randint(
        3, len(pieces), (300, 9), generator=torch.Generator().manual_seed(0)
    ).tolist():
        assert "".join(ours.stream([0], [4, *tokens])) == tokenizer.decode([4, *tokens])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_on_the_caches_in_pytorch(family):
    sources = entry_points(
        build(family), torch.arange(2, 12)[None], EncoderDecoder(CONTEXT, 64, 59), CONTEXT, None
    )
    assert list(sources) == ["encode", "decode", "decode_beams"]


def test_a_cache_length_is_refused_with_its_reason(model, tokenizer):
    with pytest.raises(
        xpuc.XpucError, match=r"text-to-text model has no cache length.*\n.*out --cache-length"
    ):
        xpuc.compile(model, tokenizer=tokenizer, context_length=16, cache_length=64)


def test_a_model_that_reads_padding_is_refused(tokenizer):
    model = build("bart")
    model.model.encoder.layers[0].register_forward_hook(lambda _, __, states: states + states.mean(1, True))
    with pytest.raises(xpuc.XpucError, match="cannot be compiled to generate text: its results change"):
        xpuc.compile(model, tokenizer=tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_transformers_tokens(family, tokenizer):
    model = build(family)
    artifact = xpuc.compile(model, tokenizer=tokenizer, targets=["cpu"], context_length=CONTEXT)
    with xpuc.load_language_model(artifact, "cpu") as loaded:
        for beams in 1, 4:
            options = {"max_new_tokens": 36, "num_beams": beams}
            assert tokens_of(loaded.generate(PROMPTS[1], **options)) == reference(
                model, tokenizer, PROMPTS[1], **options
            )


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"penalty_alpha": 0.5}])
def test_a_folder_keeps_its_main_entry_point(model, tokenizer, tmp_path, caplog, settings):
    twin = copy.deepcopy(model)
    vars(twin.generation_config).update(settings)
    twin.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    artifact = xpuc.compile(tmp_path, targets=["cpu"])
    inputs = {**tokenizer(PROMPTS[1], return_tensors="pt"), "decoder_input_ids": torch.tensor([[59, 4, 5]])}
    with xpuc.load_compiled(artifact, "cpu") as run:
        assert_same(run(**inputs)["logits"], model(**inputs).logits.detach(), "logits", 1e-4)
        assert ("encode" in run.entries) == (not settings)
    assert ("penalty_alpha=0.5" in caplog.text) == bool(settings)


@pytest.mark.slow
def test_the_schedules_for_a_gpu_give_the_same(tokenizer):
    model, options = build("t5"), {"max_new_tokens": 36}
    artifact = xpuc.compile(model, tokenizer=tokenizer, targets=["vulkan"])
    with xpuc.load_language_model(artifact, "vulkan") as loaded:
        for beams in 1, 5:
            found = tokens_of(loaded.generate(PROMPTS[1], num_beams=beams, **options))
            assert found == reference(model, tokenizer, PROMPTS[1], num_beams=beams, **options)
