"""Embedding and scoring, against sentence-transformers on the same folder."""

import itertools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import xpuc
from tests.pipelines.embedding.folders import (
    WIDTH,
    compiled_embedder,
    compiled_ranker,
    edit,
    prompted,
    save_embedder,
    save_plain,
    save_ranker,
)
from xpuc.compiler import embedding as compiler
from xpuc.compiler.loading.load import load_model
from xpuc.format.pipelines import TOKENIZER, Embedding
from xpuc.pipelines import embedding
from xpuc.pipelines.embedding import Batching, cut_batches

TEXTS = [
    "A cat sleeps.",
    "",
    "Far too long for the model, so its end is cut off, and no more than that.",
    " CAFÉ café ",
    "a [SEP] b\t猫",
    "A dog sleeps.",
    "x",
]
PAIRS = list(itertools.product(TEXTS[:3], TEXTS[1:5]))


def assert_close(found, wanted, tolerance=2e-5):
    assert (found.dtype, found.shape) == (np.float32, wanted.shape)
    np.testing.assert_allclose(found, wanted, atol=tolerance, rtol=tolerance)


def compile_folder(folder, **options):
    return xpuc.compile(folder, targets=["cpu"], **options)


def with_settings_of(folder, artifact):
    """The folder's artifact, where it differs from `artifact` only in what needs no compiling."""
    kept = {name: each for name, each in artifact.modules.items() if name != TOKENIZER}
    with mock.patch.object(compiler, "compile_model", return_value=replace(artifact, modules=kept)):
        return compile_folder(folder)


@pytest.fixture(scope="module")
def saved(run_folder):
    path = compiled_embedder(run_folder)
    return path, SentenceTransformer(str(path.with_suffix("")), device="cpu")


@pytest.fixture(scope="module")
def model(saved):
    with xpuc.load_embedder(saved[0], "cpu") as model:
        yield model


@pytest.fixture(scope="module")
def cross_encoder(run_folder):
    return xpuc.Artifact.load(compiled_ranker(run_folder))


@pytest.mark.parametrize(
    "options", [{}, {"prompt_name": "query"}, {"prompt_name": "document"}, {"prompt": "Own"}, {"prompt": ""}]
)
def test_embeddings_follow_the_folder(model, saved, options):
    assert_close(model.encode(TEXTS, **options), saved[1].encode(TEXTS, **options))


def test_the_forms_of_input_and_result(model, saved):
    wanted = saved[1].encode(TEXTS)
    assert (model.width, model.max_length, model.is_cross_encoder) == (WIDTH, 30, False)
    assert_close(model.encode(TEXTS[0]), wanted[0])
    assert_close(model.encode(iter(TEXTS)), wanted)
    assert_close(model.encode(np.array(TEXTS)), wanted)
    assert model.encode([]).shape == (0, WIDTH)
    assert_close(model.encode(TEXTS, dimensions=4), wanted[:, :4])
    cut = saved[1].encode(TEXTS, truncate_dim=4, normalize_embeddings=True)
    assert_close(model.encode(TEXTS, dimensions=4, normalize=True), cut)


def test_rows_keep_their_order_over_many_batches(model, saved, monkeypatch):
    monkeypatch.setattr(embedding, "_SORTED_TOGETHER", 300)
    random, batches = np.random.default_rng(0), []
    texts = ["".join(random.choice(list("abc de"), random.integers(40))) for _ in range(700)]
    assert_close(model.encode(texts, on_batch=lambda *each: batches.append(each)), saved[1].encode(texts))
    tokens = saved[1].preprocess(texts, prompt="p ")["attention_mask"].sum()
    assert len(batches) > 3 and np.sum(batches, 0).tolist() == [700, tokens]


@pytest.mark.parametrize("limits", [Batching(2048, 24, 4), Batching(16384, 2048, 16), Batching(64, 0, 4)])
def test_batches_hold_every_text_and_little_padding(limits):
    lengths = -np.sort(-np.random.default_rng(0).geometric(0.03, 3000).clip(max=101))
    batches = list(cut_batches(lengths, limits, longest=101))
    assert np.concatenate([lengths[rows] for rows, _ in batches]).tolist() == lengths.tolist()
    for rows, length in batches:
        assert lengths[rows].max() <= length <= 101 and (length - lengths[rows]).sum() <= limits.padding


def test_single_texts_have_few_shapes():
    lengths = {next(cut_batches(np.array([n]), Batching(2048, 24, 8), 512))[1] for n in range(257)}
    assert lengths == set(range(8, 257, 8))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("sentence_bert_config.json", {}),
        ("sentence_bert_config.json", {"tokenizer_args": {"model_max_length": 9, "truncation_side": "left"}}),
        ("tokenizer_config.json", {"model_max_length": 12, "split_special_tokens": True}),
        ("tokenizer_config.json", {"padding_side": "left"}),
    ],
)
def test_the_tokenizer_has_the_folders_settings(saved, tmp_path, name, changes):
    edit(folder := prompted(tmp_path / "model"), name, **changes)
    # On the left, padding moves BERT's positions, and a text's embedding there depends on its batch.
    wanted = SentenceTransformer(folder, device="cpu").encode(TEXTS, batch_size=1)
    with xpuc.load_embedder(with_settings_of(folder, xpuc.Artifact.load(saved[0])), "cpu") as model:
        assert_close(model.encode(TEXTS), wanted)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"text": {"max_length": 3}}},
            "processing_kwargs",
        ),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_eos_token": True}}, "add_eos_token"),
        ("config_sentence_transformers.json", {"default_prompt_name": "lost"}, "default prompt 'lost'"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "CrossEncoder that pools"),
    ],
)
def test_a_setting_that_is_not_followed_refuses_texts_but_not_tokens(saved, tmp_path, name, changes, message):
    edit(folder := prompted(tmp_path / "model"), name, **changes)
    artifact = with_settings_of(folder, xpuc.Artifact.load(saved[0]))
    with pytest.raises(xpuc.XpucError, match=f"cannot take texts: .*{message}"):
        xpuc.load_embedder(artifact, "cpu")


def test_an_artifact_from_before_the_pipeline_must_be_compiled_again(saved):
    artifact = xpuc.Artifact.load(saved[0])
    kept = {
        name: each for name, each in artifact.modules.items() if name not in (TOKENIZER, Embedding.member)
    }
    with pytest.raises(xpuc.XpucError, match=r"by an older xpuc\nhint: compile again"):
        xpuc.load_embedder(replace(artifact, modules=kept))


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", None], {}, "text 1 is a NoneType"),
        ([("a", "b")], {}, "text 0 is a tuple"),
        (b"a", {}, "the texts are a bytes"),
        (["a\ud800"], {}, "text 0 is not valid Unicode at character 1"),
        (["a"], {"prompt_name": "qeury"}, "choose from document, passage, query"),
        (["a"], {"prompt_name": "query", "prompt": "q"}, "leave one out"),
        (["a"], {"dimensions": WIDTH + 1}, f"from 1 to {WIDTH}"),
        (["a"], {"dimensions": True}, "dimensions cannot be True"),
    ],
)
def test_bad_input_is_named(model, texts, options, message):
    with pytest.raises(xpuc.XpucError, match=message):
        model.encode(texts, **options)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("config.json", {}),
        ("config.json", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        ("config.json", {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}),
        ("tokenizer_config.json", {"padding_side": "left"}),
    ],
)
def test_a_cross_encoder_scores_and_ranks(cross_encoder, tmp_path, name, changes):
    edit(folder := save_ranker(tmp_path), name, **changes)
    peer = CrossEncoder(folder, device="cpu")
    with xpuc.load_embedder(with_settings_of(folder, cross_encoder), "cpu") as model:
        assert_close(model.score(PAIRS, prompt="Q "), peer.predict(PAIRS, batch_size=1, prompt="Q "))
        ranked = peer.rank("cats?", TEXTS, top_k=3, batch_size=1)
        wanted = [(each["corpus_id"], pytest.approx(float(each["score"]), abs=2e-5)) for each in ranked]
        assert model.rank("cats?", TEXTS, top_k=3) == wanted


def test_each_kind_of_model_names_its_own_methods(model, cross_encoder):
    with pytest.raises(xpuc.XpucError, match="no cross-encoder"):
        model.rank("a", ["b"])
    with xpuc.load_embedder(cross_encoder, "cpu") as scorer:
        with pytest.raises(xpuc.XpucError, match="use its `score` or `rank`"):
            scorer.encode(["a"])
        with pytest.raises(xpuc.XpucError, match="pair 0 is not two texts"):
            scorer.score(("ab", "cd"))


@pytest.mark.parametrize("name", embedding.ACTIVATIONS)
def test_activations_are_pytorchs(name):
    logits = np.array([[-200, 0.5, 200], [-1, 0, 2]], np.float32)
    layer = torch.nn.Softmax(1) if name == "Softmax" else getattr(torch.nn, name)()
    assert_close(embedding.ACTIVATIONS[name](logits), layer(torch.from_numpy(logits)).numpy(), 1e-6)


@pytest.mark.slow
def test_a_plain_encoder_is_averaged_and_keeps_its_results(tmp_path):
    artifact = compile_folder(folder := save_plain(tmp_path))
    assert artifact.manifest.signatures["main"].result.keys == ("last_hidden_state", "pooler_output")
    with xpuc.load_embedder(artifact, "cpu") as model:
        assert_close(model.encode(TEXTS), SentenceTransformer(folder, device="cpu").encode(TEXTS))


def test_a_model_with_another_head_says_how_to_embed_with_it(cross_encoder, tmp_path):
    folder = save_plain(tmp_path, transformers.BertForMaskedLM)
    assert compiler.is_embedder(load_model(folder))
    with pytest.raises(xpuc.XpucError, match=r"BertForMaskedLM gives its head's .*SentenceTransformer\("):
        xpuc.load_embedder(with_settings_of(folder, cross_encoder))


@pytest.mark.parametrize(
    "content",
    [
        b"one\n\ntwo\x0cthree\xe2\x80\xa8\n \nlast\n",
        b"\xef\xbb\xbfone\r\n\r\ntwo\x0cthree\xe2\x80\xa8\r\n \r\nlast",
        b"one\r\rtwo\x0cthree\xe2\x80\xa8\r \rlast\r",
    ],
)
def test_the_command_writes_a_row_for_each_line(cli, model, saved, content):
    Path("my texts.txt").write_bytes(content)
    result = cli(f"embed {saved[0]} 'my texts.txt' -o out.npy --prompt-name query --device cpu")
    assert result.stdout == f"wrote out.npy: 5 embeddings of width {WIDTH}\n"
    assert "embed, 0 of 5 texts" in result.stderr
    lines = ["one", "", "two\fthree\u2028", " ", "last"]
    assert_close(np.load("out.npy"), model.encode(lines, prompt_name="query"))


@pytest.mark.parametrize(
    ("content", "output", "message"),
    [
        ("café".encode("cp1252"), "out.npy", "texts.txt is not in UTF-8"),
        ("a".encode("utf-16"), "out.npy", "texts.txt is not in UTF-8"),
        ("a".encode("utf-16-le"), "out.npy", "line 1 of texts.txt has a NUL byte"),
        (b"a", "texts.txt", "name it texts.npy"),
        (b"a", "out", "name it out.npy"),
    ],
)
def test_the_command_refuses_what_it_would_get_wrong(cli, saved, content, output, message):
    Path("texts.txt").write_bytes(content)
    assert message in cli(f"embed {saved[0]} texts.txt -o {output}", status=1).stderr
    assert [path.read_bytes() for path in Path().iterdir()] == [content]


def test_only_a_folder_is_compiled_to_embed_and_it_sets_the_length(saved):
    encoder = saved[1][0].auto_model
    with pytest.raises(
        xpuc.XpucError, match="BertModel does not\nhint: to embed texts, save both in one folder"
    ):
        xpuc.compile(encoder, tokenizer=saved[1].tokenizer)
    with pytest.raises(xpuc.XpucError, match="is for a causal model, or a text-to-text model"):
        xpuc.compile(encoder, context_length=16)
    with pytest.raises(xpuc.XpucError, match="an embedding model has no context length to set"):
        xpuc.compile(saved[0].with_suffix(""), context_length=16)


def test_embedding_needs_no_pytorch(saved):
    code = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; import xpuc\n"
        "print(xpuc.load_embedder(sys.argv[1], 'cpu').encode(['a', 'b c']).shape)"
    )
    done = subprocess.run([sys.executable, "-c", code, saved[0]], capture_output=True, text=True)
    assert done.stdout == f"(2, {WIDTH})\n", done.stderr


@pytest.mark.slow
def test_a_decoder_that_pads_on_the_left_pools_its_last_token(tmp_path):
    options = {"padding_side": "left", "model_input_names": ["input_ids", "attention_mask"]}
    plain = {"kind": transformers.Qwen3Model, "num_key_value_heads": 1, "tokenizer_options": options}
    folder = save_embedder(tmp_path / "model", "lasttoken", model=plain)
    with xpuc.load_embedder(compile_folder(folder), "cpu") as model:
        assert_close(model.encode(TEXTS), SentenceTransformer(folder, device="cpu").encode(TEXTS))


@pytest.mark.slow
def test_a_cross_encoder_with_labels_gives_a_row_for_each_pair(tmp_path):
    folder = save_plain(tmp_path, transformers.RobertaForSequenceClassification, num_labels=3)
    edit(folder, "tokenizer_config.json", model_max_length=39)
    with xpuc.load_embedder(compile_folder(folder), "cpu") as model:
        assert_close(model.score(PAIRS), CrossEncoder(folder, device="cpu").predict(PAIRS))
        with pytest.raises(xpuc.XpucError, match="3 labels, and ranking needs one"):
            model.rank("a", ["b"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"])
def test_pretrained_embedders(name):
    texts = [*TEXTS, "All work and no play. " * 120]
    with xpuc.load_embedder(compile_folder(f"hf:{name}"), "cpu") as model:
        assert_close(model.encode(texts), SentenceTransformer(name, device="cpu").encode(texts))


@pytest.mark.slow
def test_a_pretrained_cross_encoder():
    name, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", [*PAIRS, ("Why work?", "All work, no play. " * 120)]
    with xpuc.load_embedder(compile_folder(f"hf:{name}"), "cpu") as model:
        assert_close(model.score(pairs), CrossEncoder(name, device="cpu").predict(pairs))
