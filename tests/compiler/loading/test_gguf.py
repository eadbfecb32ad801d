"""GGUF files of small seeded models, against the `gguf` package's values and transformers' logits."""

import re
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

import xpuc
from tests.helpers.eager import assert_same
from tests.helpers.gguf_files import FAMILIES, TEMPLATE, contents, random_blocks, write
from xpuc import XpucError
from xpuc.compiler.loading.gguf.blocks import CODED, coded_weight
from xpuc.compiler.loading.gguf.reader import open_gguf
from xpuc.compiler.loading.gguf.tokenizer import Vocabulary
from xpuc.compiler.loading.load import load_model
from xpuc.format.dtypes import count_bytes
from xpuc.support.wording import format_bytes

TOKENS = torch.randint(260, (1, 24), generator=torch.Generator().manual_seed(0))
K_QUANTS = (Kind.Q6_K, Kind.Q4_K, Kind.Q4_K)


def assert_same_logits(path, model):
    with torch.no_grad():
        assert_same(load_model(path).model(TOKENS).logits, model(TOKENS).logits, tolerance=1e-4)


@pytest.mark.parametrize("kind", CODED, ids=lambda kind: kind.name)
def test_each_type_keeps_its_values_and_about_its_size(kind):
    blocks = random_blocks(kind, (3, 2, 512))
    coded = coded_weight(blocks, kind)
    assert np.array_equal(coded(), gguf.dequantize(blocks, kind))
    growth = {Kind.Q2_K: 1.2, Kind.IQ4_NL: 1.9, Kind.IQ4_XS: 2}.get(kind, 1.04)
    assert sum(each.nbytes for each in coded.state_dict().values()) <= growth * blocks.nbytes


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_logits_of_its_model(family):
    metadata, tensors, model = contents(family, (Kind.Q4_0, Kind.Q8_0, Kind.F16, Kind.Q5_1, Kind.BF16))
    assert_same_logits(write("model.gguf", metadata, tensors), model)


@pytest.mark.parametrize(
    ("family", "kinds", "options"),
    [
        ("llama", K_QUANTS, ""),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                *((family, K_QUANTS, "") for family in ("qwen3moe", "mixtral", "gemma3", "phi2", "phi3")),
                ("qwen2", (Kind.F16,), ""),
                ("qwen3", (*CODED,), "--precision fp32"),
            ]
        ),
    ],
)
def test_a_file_compiles_to_a_language_model(cli, family, kinds, options):
    metadata, tensors, model = contents(family, kinds)
    write("my model.gguf", metadata, tensors)
    cli(f"compile 'my model.gguf' --target cpu {options}")
    artifact, stored = xpuc.Artifact.load("my model.xpu"), sum(each.nbytes for each, _ in tensors.values())
    kept = [artifact.weights[each.name] for each in artifact.manifest.weights if each.persistent]
    assert sum(each.nbytes for each in kept) <= stored * (1.04 if len(kinds) < 4 else 1.3)
    (variant,) = artifact.manifest.variants
    for launch in (each for program in variant.programs.values() for each in program.launches):
        if "xpuc.expand_codes" in launch.operators and "aten.embedding" not in launch.operators:
            assert variant.kernels[launch.kernel].schedule.startswith("GEM")
    with xpuc.load_language_model("my model.xpu", "cpu") as language:
        generation = language.generate("the cat, 123", max_new_tokens=12, temperature=0, logprobs=0)
        list(generation)
    tokens, first = (
        torch.tensor([generation.prompt_tokens + generation.tokens]),
        len(generation.prompt_tokens),
    )
    expected, likeliest = model(tokens).logits[0, first - 1 : -1].log_softmax(-1).max(-1)
    assert generation.tokens == likeliest.tolist()
    assert_same(torch.tensor([each.logprob for each in generation.logprobs]), expected, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "bits"), [({"precision": "fp16"}, 16), ({"quantize": "int8"}, 8.25)])
def test_the_options_apply_to_tensors_that_are_floats(options, bits):
    metadata, tensors, model = contents("qwen2", (Kind.F16,))
    artifact = xpuc.compile(write("model.gguf", metadata, tensors), (TOKENS,), targets=["cpu"], **options)
    (variant,) = artifact.manifest.variants
    kept = [
        each for each in map(variant.buffers.__getitem__, variant.entry_buffers()) if each.kind != "arena"
    ]
    assert sum(each.nbytes for each in kept) <= 1.05 * model.num_parameters() * bits / 8
    with xpuc.load_compiled(artifact, "cpu") as run:
        assert_same(run(TOKENS)["logits"], model(TOKENS).logits, tolerance=0.2 if bits < 16 else 0.02)


def test_a_fused_qkv_is_taken_apart():
    metadata, tensors, model = contents("phi2")
    for suffix in "weight", "bias":
        parts, kinds = zip(*(tensors.pop(f"blk.0.attn_{each}.{suffix}") for each in "qkv"), strict=True)
        tensors[f"blk.0.attn_qkv.{suffix}"] = np.concatenate(parts), kinds[0]
    assert_same_logits(write("model.gguf", metadata, tensors), model)


def test_any_part_of_a_split_file_leads_to_the_others():
    metadata, tensors, model = contents()
    write(Path("model.gguf"), metadata, tensors, split_max_tensors=5)
    first, second, third = sorted(Path().glob("model-*"))
    assert_same_logits(second, model)
    third.unlink()
    with pytest.raises(XpucError, match=r"model-00003-of-00003\.gguf is missing"):
        load_model(first)
    third.write_bytes(second.read_bytes())
    with pytest.raises(XpucError, match="it is not part 3 of 3"):
        load_model(first)
    third.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(XpucError, match=r"model-00003-of-00003\.gguf is a Git LFS pointer"):
        load_model(first)
    with pytest.raises(XpucError, match="is one of 3 parts"):
        load_model(first.rename("renamed.gguf"))


@pytest.mark.slow
def test_the_commands_take_a_split_file(cli):
    write(Path("small.v1.gguf"), *contents()[:2], split_max_tensors=5)
    part = "small.v1-00002-of-00003.gguf"
    assert f"compile it first with `xpuc compile {part}`" in cli(f"chat {part}", 1).output
    printed = cli(f"compile {part} --target cpu").stdout
    weights = xpuc.Artifact.load("small.v1.xpu").manifest.weights
    cache, rest = (
        format_bytes(sum(count_bytes(w.dtype, w.shape) for w in weights if w.mutable == is_cache))
        for is_cache in (True, False)
    )
    assert re.search(f"^weights .* tensors, {rest}, .*; and {cache} of state$", printed, re.MULTILINE)
    assert "agrees with eager PyTorch" in cli(f"verify small.v1.xpu {part} --device cpu").stdout


def vocabulary_of(**keys):
    metadata = {"general.architecture": "llama"} | {
        f"tokenizer.ggml.{key}": each for key, each in keys.items()
    }
    return Vocabulary(open_gguf(write(Path("vocabulary.gguf"), metadata, {})))


def pieces(tokenizer, text):
    return tokenizer.convert_ids_to_tokens(tokenizer(text).input_ids)


def test_the_end_tokens_and_the_chat_template():
    loaded = load_model(write("model.gguf", *contents()[:2]))
    ends = loaded.tokenizer.convert_ids_to_tokens(loaded.model.generation_config.eos_token_id)
    assert ends == ["<|end_of_text|>", "<|im_end|>"]
    assert loaded.tokenizer.chat_template == {"default": TEMPLATE}
    assert loaded.tokenizer.decode(loaded.tokenizer("é<think><|im_end|>").input_ids, True) == "é<think>"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "<|begin_of_text|> Ġthe Ġcat 12 1 2 <think>"),
        ({"add_bos_token": False}, "Ġthe Ġcat 12 1 2 <think>"),
        ({"pre": "gpt-2"}, "Ġthe Ġ c a t 12 12 <think>"),
        ({"pre": "smollm", "add_bos_token": True}, "<|begin_of_text|> Ġthe Ġ c a t 1 2 1 2 <think>"),
    ],
)
def test_a_byte_level_vocabulary(changes, expected):
    keys = {key.rpartition(".")[2]: each for key, each in contents()[0].items() if ".ggml." in key}
    assert pieces(vocabulary_of(**keys | changes).tokenizer(), " the cat1212<think>") == expected.split()


@pytest.mark.parametrize(
    ("has_prefix", "expected"),
    [(True, "<s> ▁ a bc ▁ <0x0A> </s> ▁ ab"), (False, "<s> a bc ▁ <0x0A> </s> ab")],
)
def test_a_sentencepiece_vocabulary(has_prefix, expected):
    tokens = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "a", "b", "c", "ab", "bc"]
    keys = {"tokens": tokens, "token_type": [2, 3, 3, 6] + [1] * 6, "scores": [0.0] * 8 + [-2.0, -1.0]}
    tokenizer = vocabulary_of(model="llama", add_space_prefix=has_prefix, **keys).tokenizer()
    assert pieces(tokenizer, "abc \n</s>ab") == expected.split()
    assert tokenizer.decode(tokenizer("abc \n").input_ids, True) == "abc \n"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "rwkv7"}, "the architecture 'rwkv7'"),
        ({"general.type": "adapter"}, "holds no model, but the type 'adapter'"),
        ({"llama.logit_scale": 0.5}, "cannot follow: llama.logit_scale=0.5"),
        ({"llama.attention.causal": False}, "cannot follow: llama.attention.causal=False"),
        ({"llama.rope.dimension_count": 8}, "cannot follow: llama.rope.dimension_count=8"),
        ({"llama.block_count": 2**31 - 1}, "lacks the model's tensors"),
        ({"llama.block_count": 2}, "lacks 9 tensors: blk.1.attn_q.weight"),
        ({"llama.feed_forward_length": 2**30}, r"ffn_gate.weight is \[256, 256\] instead of \[1073741824"),
        ({"llama.attention.head_count": "four"}, "its llama.attention.head_count is not valid"),
        ({"tokenizer.ggml.pre": "novel"}, "tokenizer.ggml.pre='novel', which xpuc lacks"),
        ({"tokenizer.ggml.eos_token_id": 999}, "its tokenizer.ggml.eos_token_id is not valid"),
    ],
)
def test_keys_that_cannot_be_followed_are_refused(keys, message):
    metadata, tensors, _ = contents()
    with pytest.raises(XpucError, match=message):
        load_model(write("model.gguf", metadata | keys, tensors))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blk.0.ffn_up.weight", (np.zeros((256, 136), "u1"), Kind.MXFP4), "1 tensor in MXFP4"),
        ("blk.0.ffn_up.weight", (np.zeros((256, 66), "u1"), Kind.IQ2_XXS), "1 tensor in IQ2_XXS"),
        ("blk.0.ffn_up.weight", (np.full((256, 144), 255, "u1"), Kind.Q4_0), "ffn_up.weight, it has a scale"),
        ("rope_factors_short.weight", (np.ones(32, "f4"), Kind.F32), "only half of LongRoPE's factors"),
        ("blk.0.ffn_up.scale", (np.ones(1, "f4"), Kind.F32), "no place .* 1 tensor: blk.0.ffn_up.scale"),
    ],
)
def test_tensors_that_cannot_be_kept_are_refused(name, tensor, message):
    metadata, tensors, _ = contents()
    with pytest.raises(XpucError, match=message):
        load_model(write("model.gguf", metadata, tensors | {name: tensor}))


def header(tensors, keys, rest=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + rest


NAME = struct.pack("<Q", 1) + b"a"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"GGUF", "it ends within its header"),
        (header(0, 0, version=1), "a GGUF file of version 1"),
        (header(0, 0, version=3 << 24), "for a big-endian machine"),
        (header(2**62, 0), "it declares 4,611,686,018,427,387,904 tensors"),
        (header(0, 1, struct.pack("<Q", 2**40)), "declares more than 128 MiB"),
        (header(0, 1, NAME + struct.pack("<IIQ", 9, 0, 2**40)), "declares more than 4,194,304 values"),
        (header(1, 0, NAME + struct.pack("<IQQIQ", 2, 2**60, 2**60, 0, 0)), "it ends before 'a' does"),
        (header(1, 0, NAME + struct.pack("<IQIQ", 1, 32, 999, 0)), "has the type 999"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_absurd_header_is_refused(content, message):
    Path("model.gguf").write_bytes(content)
    with pytest.raises(XpucError, match=message):
        load_model("model.gguf")


def test_a_truncated_file_is_refused():
    path = write(Path("model.gguf"), *contents()[:2])
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(XpucError, match="is cut short or damaged: it ends before"):
        load_model(path)
