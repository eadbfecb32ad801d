"""A language model's layers over several devices, and what a model that does not fit is told."""

import itertools
import json
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

import xpuc
from tests.helpers import level_zero
from tests.helpers.eager import assert_same
from tests.helpers.emulator import require_emulator
from tests.helpers.vulkan import require_vulkan
from tests.pipelines.language import encoder_decoders
from tests.pipelines.language.families import CONTEXT, FAMILIES, assert_batch_matches, build, byte_tokenizer
from xpuc.format.pipelines import EncoderDecoder
from xpuc.pipelines.decoding.decoder import Decoder
from xpuc.pipelines.decoding.encoder_decoder import EncoderInput, SourceDecoder
from xpuc.pipelines.decoding.stepper import Query
from xpuc.runtime import devices
from xpuc.runtime.splitting.model import Room, share_layers
from xpuc.tools.measure.generation import Workload, time_generation
from xpuc.tools.measure.subject import Request, Subject

LAYERS = 4


def test_cards_fill_alike_and_a_processor_takes_what_is_left():
    def shares(*rooms):
        layers = [30, *[10] * 10, 30]
        return [len(span) for span in share_layers([Room(n, is_cpu, layers) for n, is_cpu in rooms])]

    assert shares((200, False), (200, False)) == [6, 6]
    assert shares((300, False), (100, False)) == [10, 2]
    assert shares((60, False), (40, False), (60, False)) == [4, 4, 4]
    assert shares((1000, True), (1000, False)) == [1, 11]
    assert shares((1000, True), (100, False)) == [5, 7]


@pytest.fixture(scope="module")
def model():
    return build("llama", num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def artifact(model):
    return xpuc.compile(model, tokenizer=byte_tokenizer(), targets=["cpu", "intel-gpu", "vulkan"])


def answers(artifact, device):
    """One text, and then two at once, of which one begins as the first did."""
    with xpuc.load_language_model(artifact, device) as loaded:
        alone = loaded.generate("Hello there", max_new_tokens=12)
        "".join(alone)
        together = [loaded.generate(text, max_new_tokens=8) for text in ("Hello you", "Good morning")]
        list(zip(*together, strict=False))
        list(map(list, together))
        return [each.tokens for each in (alone, *together)]


@torch.no_grad()
def assert_right_logits(model, artifact, device, tolerance=1e-4):
    tokens = torch.randint(256, (1, CONTEXT), generator=torch.Generator().manual_seed(1))
    wanted = model(tokens).logits[0]
    with xpuc.load_compiled(artifact, device) as run:
        decoder = Decoder(run, CONTEXT)
        for length in (1, 7, 8, 65, CONTEXT, 3):
            found = decoder.logits_after(tokens[0, :length].tolist())
            assert_same(found, wanted[length - 1], f"after {length} tokens", tolerance)
        assert_batch_matches(model, decoder, tolerance)
        return run.target


def test_one_variant_gives_the_same_bits_when_split(artifact):
    ids, mask = np.array([[5, 3, 7]]), np.array([[1, 1, 1, 0]])
    with xpuc.load_compiled(artifact, "cpu") as whole, xpuc.load_compiled(artifact, "cpu, cpu,CPU") as split:
        assert (split.device, split.target, split.entries) == ("cpu,cpu,cpu", "cpu", whole.entries)
        np.testing.assert_array_equal(split.entry("prefill")(ids, mask), whole.entry("prefill")(ids, mask))
        np.testing.assert_equal(split.state_dict(), whole.state_dict())
        split.reset()
        whole.reset()
        with pytest.raises(xpuc.XpucError, match="embedding"):
            split.entry("prefill")(ids + 1000, mask)
        found = split.entry("decode", on_device=True)(ids[:, :1], mask)
        np.testing.assert_array_equal(found.numpy(), whole.entry("decode")(ids[:, :1], mask))
    with pytest.raises(xpuc.XpucError, match="the model is closed"):
        split.entry("decode")(ids[:, :1], mask)


def test_across_drivers_each_device_runs_its_own_variant(model, artifact):
    level_zero.require_test_driver()
    require_vulkan()
    assert assert_right_logits(model, artifact, "xpu:0,vulkan,cpu") == "intel-gpu,vulkan,cpu"
    assert answers(artifact, "cpu,xpu:0") == answers(artifact, "cpu")


def test_variants_that_name_no_tensors_need_a_common_target(model, artifact):
    level_zero.require_test_driver()
    bare = replace(artifact, modules={k: v for k, v in artifact.modules.items() if "debug" not in k})
    with pytest.raises(xpuc.XpucError, match=r"(?s)share too few tensors.*give a target"):
        xpuc.load_compiled(bare, "xpu:0,cpu")
    xpuc.load_compiled(bare, "xpu:0,cpu", "intel-gpu").close()


@pytest.mark.parametrize(
    ("device", "message"), [(",".join(["cpu"] * 5), "4 layers, too few for 5"), ("cpu,", "unknown device ''")]
)
def test_a_list_that_cannot_serve_is_refused(artifact, device, message):
    with pytest.raises(xpuc.XpucError, match=message):
        xpuc.load_language_model(artifact, device)


def test_bench_measures_a_list_and_profile_says_why_not(cli, artifact):
    artifact.save("model.xpu")
    command = "bench model.xpu --json --seconds 0 --calls 1 --prompt-tokens 4 --new-tokens 2 --device "
    whole, split = (json.loads(cli(command + device).stdout) for device in ("cpu", "cpu,cpu"))
    assert (split["device"], split["target"]) == ("cpu,cpu", "cpu")
    assert split["generation"]["new_tokens"] == 2
    assert split["peak_device_bytes"] == pytest.approx(whole["peak_device_bytes"], rel=0.3)
    assert "timed on one device" in cli("profile model.xpu --device cpu,cpu", status=1).stderr


def test_only_a_language_model_is_split():
    other = xpuc.compile(torch.nn.ReLU(), (torch.ones(2),), targets=["cpu"])
    with pytest.raises(xpuc.XpucError, match="serves only to load and run a language model"):
        xpuc.load_compiled(other, "cpu,cpu")


def test_a_model_too_large_for_one_card_goes_over_three_by_their_free_memory(artifact, tmp_path):
    artifact.save(tmp_path / "model.xpu")
    script = f"""if True:
        import logging, sys, pytest, xpuc
        from xpuc.runtime.devices import named_devices
        logging.basicConfig(stream=sys.stdout, format="%(message)s", level="INFO")
        def free():
            return [each.free_memory() for each in named_devices("xpu")]
        before = free()
        with pytest.raises(xpuc.XpucError, match="(?s)does not fit level_zero:0.* free.*--device xpu"):
            xpuc.load_language_model("model.xpu", "xpu:0")
        with xpuc.load_language_model("model.xpu", "xpu:0,xpu:1,xpu:2") as model:
            assert all(now < then for now, then in zip(free(), before))
            "".join(answer := model.generate("Hello there", max_new_tokens=12))
        assert answer.tokens == {answers(artifact, "cpu")[0]} and free() == before
    """
    taken = ",".join(str(2**24 - free) for free in (1_600_000, 2_400_000, 1_600_000))
    memory = {"XPUC_TEST_GPU_MEMORY": str(2**24), "XPUC_TEST_TAKEN_MEMORY": taken}
    environment = level_zero.environment("56a0,e20b,5690") | memory
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert re.findall(r"takes (\d) layers? of 4", done.stdout) == ["1", "2", "1"]


@pytest.mark.slow
def test_chat_over_a_list_of_cards_says_what_it_does_on_one(artifact, tmp_path):
    artifact.save(tmp_path / "model.xpu")

    def chat(device):
        command = [sys.executable, "-m", "xpuc", "chat", "model.xpu", "-n", "6", "--device", device]
        turns, environment = "Hello\nAnd then?\n/new\nHello\n", level_zero.environment("56a0,e20b")
        done = subprocess.run(
            command, input=turns.encode(), env=environment, cwd=tmp_path, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    said = chat("xpu:0,xpu:1")
    assert said == chat("xpu:0")
    assert said.count(b"\n") >= 3 and said.strip()


def refusal_on(memory, artifact, device="cpu"):
    """Each `cpu` is then a processor of its own, which has only so many bytes."""
    [cpu] = devices.named_devices("cpu")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(xpuc.XpucError) as refusal:
        small = (replace(cpu.info, name=f"processor {n}", memory=memory) for n in itertools.count())
        patch.setattr(devices, "find_cpu", lambda _: devices.Candidate("cpu", next(small)))
        xpuc.load_compiled(artifact, device)
    return refusal.value


def needed_bytes(artifact):
    return int(
        re.search(r"\(([\d,]+) bytes\) of memory", refusal_on(1, artifact).message)[1].replace(",", "")
    )


def test_the_need_covers_loading_and_a_full_context(cli, artifact):
    artifact.save("model.xpu")
    command = f"bench model.xpu --device cpu --json --seconds 0 --calls 1 --prompt-tokens {CONTEXT - 1}"
    peak = json.loads(cli(command + " --new-tokens 1").stdout)["peak_device_bytes"]
    assert 0.95 * peak < needed_bytes(artifact)


def test_the_need_covers_a_weight_and_its_repacked_copy():
    layer = xpuc.compile(torch.nn.Linear(512, 512, bias=False), (torch.ones(1, 512),), targets=["cpu"])
    assert needed_bytes(layer) >= 2 * 512 * 512 * 4


def test_a_hint_names_no_context_beyond_the_models(artifact):
    need = needed_bytes(artifact)
    hints = " ".join(refusal_on(need * tenths // 10, artifact).hint for tenths in range(5, 10))
    found = re.findall(r"context-length (\d+) --cache-length (\d+)", hints)
    lengths = [(int(context), int(cache)) for context, cache in found]
    assert max(lengths)[1] > CONTEXT
    assert all(context == min(cache, CONTEXT) for context, cache in lengths)


def test_a_list_that_is_too_small_is_not_told_to_be_a_list(artifact):
    assert refusal_on(1, artifact, "cpu,cpu").hint == "list more devices"


@pytest.mark.slow
@pytest.mark.parametrize(("device", "room"), [("cpu", 20 * 2**20), ("cpu,cpu", 12 * 2**20)])
def test_every_way_that_the_message_names_does_fit(device, room, tmp_path):
    model = build(
        "llama", hidden_size=512, intermediate_size=2048, head_dim=128, max_position_embeddings=4096
    )
    compiled = xpuc.compile(model, targets=["cpu"], cache_length=4096)
    ways = re.findall(r"(--.*?) \(about ([\d.]+) MiB\)", refusal_on(room, compiled, device).hint)
    assert "--quantize" in ways[-1][0] and any("--context-length" in way for way, _ in ways)
    for way, estimate in ways:
        pairs = re.findall(r"--(\S+) (\S+)", way)
        options = {name.replace("-", "_"): int(each) if each.isdigit() else each for name, each in pairs}
        options = {"tokenizer": byte_tokenizer(), "targets": ["cpu"], "cache_length": 4096} | options
        xpuc.compile(model, **options).save(tmp_path / "model.xpu")
        with closing(Subject(Request(tmp_path / "model.xpu", device), timed=False)) as subject:
            time_generation(subject, Workload(options.get("context_length", 4096) - 1, 1), 0)
        peaks = [each.peak_bytes for each in subject.devices]
        assert max(peaks) < room and sum(peaks) < 1.05 * float(estimate) * 2**20, way


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_splits_between_variants(family):
    require_vulkan()
    model = build(family)
    assert_right_logits(model, xpuc.compile(model, targets=["cpu", "vulkan"]), "vulkan,cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"precision": "fp16"}, {"precision": "fp16", "quantize": "w4a8"}], ids=str
)
def test_arc_a_and_arc_b_share_a_model_in_half_precision(options):
    """They differ from the CPU by rounding, about as much as one of them does alone."""
    require_emulator()
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 64, "initializer_range": 0.02}
    model = build("llama", **sizes)
    compiled = xpuc.compile(model, targets=["cpu", "dg2", "bmg"], **options)
    ids, mask = np.arange(20)[None], (np.arange(64) < 20).astype(np.int64)[None]
    found = []
    for device in ("cpu", "emulator:bmg", "emulator:dg2,emulator:bmg", "emulator:bmg,cpu"):
        with xpuc.load_compiled(compiled, device) as run:
            found.append([run.entry("prefill")(ids, mask), run.entry("decode")(ids[:, :1], mask)])
    whole, *split = (np.linalg.norm(np.subtract(each, found[0])) for each in found[1:])
    assert max(split) <= 2 * whole < 0.05 * np.linalg.norm(found[0])


@pytest.mark.slow
def test_an_encoder_decoder_splits_by_the_layers_of_its_decoder():
    require_vulkan()
    model = encoder_decoders.build("t5", vocab_size=258)
    compiled = xpuc.compile(model, tokenizer=byte_tokenizer(), targets=["cpu", "vulkan"])
    source, found = EncoderInput.of_tokens([5, 3, 7, 0], 44), []
    for device in ("cpu", "cpu,cpu", "vulkan,cpu"):
        with xpuc.load_compiled(compiled, device) as run:
            queries = [Query([59, 4, last], source=source) for last in (8, 9)]
            SourceDecoder(run, EncoderDecoder.of(compiled.modules)).advance(queries)
            found.append(np.array([query.answer for query in queries]))
    np.testing.assert_array_equal(found[1], found[0])
    np.testing.assert_allclose(found[2], found[0], rtol=1e-4, atol=1e-4)
