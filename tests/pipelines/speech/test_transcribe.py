"""A tiny seeded Whisper, whose window is two seconds, against transformers' `generate`."""

import copy
import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import tokenizers
import torch
import transformers

import xpuc
from xpuc.compiler.seq2seq import build as building
from xpuc.format.pipelines import Speech
from xpuc.pipelines.speech.windows import Windows

RATE, WINDOW = 16000, 32000
EXTRACTOR = transformers.WhisperFeatureExtractor(chunk_length=2)
_SPECIAL = "endoftext startoftranscript en de fr translate transcribe startofprev nospeech notimestamps"
TOKENS = {name: 256 + number for number, name in enumerate(_SPECIAL.split())}


def build_tokenizer():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([f"<|{name}|>" for name in TOKENS])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


TOKENIZER = build_tokenizer()


def sound(samples, seed=0):
    """Noise whose level sweeps over 90 dB, so that the spectrogram's floor depends on other windows."""
    level = 10 ** (-1.5 + 2.25 * np.sin(np.arange(samples) / 9000 + seed))
    return (np.random.default_rng(seed).normal(size=samples) * level / 3).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    ends = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], TOKENS["endoftext"])
    ends["decoder_start_token_id"] = TOKENS["startoftranscript"]
    config = transformers.WhisperConfig(
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
        vocab_size=367,
        d_model=16,
        max_source_positions=100,
        max_target_positions=40,
        **{"init_std": 0.5, "begin_suppress_tokens": None, **ends},
    )
    whisper = transformers.WhisperForConditionalGeneration(config).eval()
    whisper.generation_config = transformers.GenerationConfig(
        **ends,
        max_length=40,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": TOKENS[code] for code in ("en", "de", "fr")},
        task_to_id={task: TOKENS[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=TOKENS["notimestamps"],
        prev_sot_token_id=TOKENS["startofprev"],
        max_initial_timestamp_index=10,
        # All but printable ASCII.
        suppress_tokens=[*range(94, 256), *range(257, 265)],
        begin_suppress_tokens=[256],
    )
    return whisper


@pytest.fixture(scope="module")
def compiled(model):
    return xpuc.compile(model, tokenizer=TOKENIZER, targets=["cpu"])


@pytest.fixture(scope="module")
def recognizer(compiled):
    with xpuc.load_speech_recognizer(compiled, "cpu") as loaded:
        yield loaded


@pytest.fixture
def with_settings(model, compiled, monkeypatch):
    monkeypatch.setattr(building, "compile_model", lambda *_: compiled)

    def make(tokenizer=TOKENIZER, **settings):
        twin = copy.deepcopy(model)
        vars(twin.generation_config).update(settings)
        for name in [name for name, value in settings.items() if value is None]:
            delattr(twin.generation_config, name)
        return twin, xpuc.load_speech_recognizer(xpuc.compile(twin, tokenizer=tokenizer), "cpu")

    return make


def features(samples):
    whole = {"truncation": False, "padding": "longest"} if len(samples) > WINDOW else {}
    return EXTRACTOR(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features


def assert_same_segments(transcript, model, samples, return_timestamps=True, **options):
    result = model.generate(
        features(samples), return_timestamps=return_timestamps, return_segments=True, **options
    )
    texts, times = [], []
    for segment in result["segments"][0]:
        if text := TOKENIZER.decode([token for token in segment["tokens"].tolist() if token < 256]):
            texts.append(text)
            times += [min(float(segment[name]), len(samples) / RATE) for name in ("start", "end")]
    assert texts
    assert [segment.text for segment in transcript.segments] == texts
    assert [time for each in transcript.segments for time in (each.start, each.end)] == pytest.approx(
        times, abs=0.011
    )


@pytest.mark.parametrize(
    ("length", "options"),
    [
        (WINDOW, {}),
        (5 * WINDOW + 777, {}),
        (3 * WINDOW, {"language": "German", "task": "translate"}),
        (2 * WINDOW + 50, {"language": "fr", "num_beams": 3}),
    ],
)
def test_segments_are_those_of_transformers(model, recognizer, length, options):
    samples = sound(length)
    transcript = recognizer.transcribe((samples, RATE), **options)
    assert_same_segments(transcript, model, samples, **{"task": "transcribe"} | options)
    assert transcript.duration == length / RATE
    assert transcript.text == "".join(segment.text for segment in transcript.segments)


def test_a_prompt_and_no_timestamps(model, recognizer):
    samples, prompt = sound(WINDOW, 1), torch.tensor([TOKENS["startofprev"], *TOKENIZER(" Hi you").input_ids])
    transcript = recognizer.transcribe((samples, RATE), "de", prompt="Hi you ")
    assert_same_segments(transcript, model, samples, language="de", prompt_ids=prompt)
    transcript = recognizer.transcribe((samples, RATE), "de", timestamps=False)
    assert_same_segments(transcript, model, samples, return_timestamps=False, language="de")


def test_the_language_is_detected(model, recognizer):
    for seed in range(4):
        samples = sound(9000, seed)
        assert TOKENS[recognizer.stream((samples, RATE)).language] == model.detect_language(features(samples))


@pytest.mark.parametrize(
    "length", [100, WINDOW - 1, WINDOW + 39, WINDOW + 170, 2 * WINDOW + 10, 3 * WINDOW + 999]
)
def test_the_spectrogram_is_that_of_transformers(compiled, recognizer, length):
    samples = sound(length, 2)
    expected = features(samples)
    windows = Windows(recognizer._model, Speech.of(compiled.modules), (samples, RATE), None)
    assert windows.frames == expected.shape[2]
    for frame in range(0, max(length // 160, 1), 146):
        wanted = torch.nn.functional.pad(expected, (0, 200))[..., frame : frame + 200]
        np.testing.assert_allclose(windows.at(frame).values, wanted, atol=1e-3)


@pytest.mark.parametrize("length", [0, 1, WINDOW, 3 * WINDOW + 5])
def test_silence_has_no_words(recognizer, length):
    transcript = recognizer.transcribe((np.ones(length, np.int16), RATE))
    assert (transcript.text, transcript.segments, transcript.duration) == ("", [], length / RATE)


def test_a_stream_gives_the_same_and_may_overlap_others(recognizer):
    sounds = [(sound(3 * WINDOW, seed), RATE) for seed in range(3)]
    alone = [recognizer.transcribe(each) for each in sounds]
    streams = [recognizer.stream(each) for each in sounds]
    assert [next(each) for each in streams] == [each.segments[0] for each in alone]
    assert list(streams[1]) == alone[1].segments[1:]
    assert [each.result() for each in streams] == alone
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(recognizer.transcribe, sounds)) == alone


def test_a_stream_that_failed_gives_no_partial_result(recognizer):
    samples = sound(30 * RATE)
    stream = recognizer.stream((samples, RATE))
    samples[-1] = np.nan
    for message in "NaN", "has failed":
        with pytest.raises(xpuc.XpucError, match=message):
            stream.result()


def test_a_model_for_english_alone(with_settings):
    twin, recognizer = with_settings(is_multilingual=False, lang_to_id=None, task_to_id=None)
    audio = sound(WINDOW), RATE
    transcript = recognizer.transcribe(audio, "English")
    assert_same_segments(transcript, twin, audio[0])
    assert (transcript.language, recognizer.languages) == ("en", ["en"])
    for options, message in (
        ({"language": "de"}, "know the language"),
        ({"task": "translate"}, "only English"),
    ):
        with pytest.raises(xpuc.XpucError, match=message):
            recognizer.transcribe(audio, **options)


@pytest.mark.parametrize("settings", [{"language": "french"}, {"forced_decoder_ids": [[1, TOKENS["fr"]]]}])
def test_a_checkpoints_language_is_the_default(with_settings, settings):
    assert with_settings(**settings)[1].stream((np.zeros(9), RATE)).language == "fr"


def test_settings_that_xpuc_lacks_are_refused(with_settings):
    with pytest.raises(xpuc.XpucError, match="cannot be compiled to transcribe: it sets no_speech_threshold"):
        with_settings(no_speech_threshold=0.6)
    extractor = transformers.WhisperFeatureExtractor(dither=0.1)
    with pytest.raises(xpuc.XpucError, match="it sets dither"):
        with_settings(SimpleNamespace(tokenizer=TOKENIZER, feature_extractor=extractor))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "klingon"}, "does not know the language 'klingon'"),
        ({"task": "sing"}, "the task 'sing' is unknown"),
        ({"prompt": "a" * 20}, "more than 19 tokens"),
        ({"num_beams": -1}, "num_beams cannot be -1"),
        ({"max_seconds": 1}, "longer than the limit of 1 seconds"),
        ({"max_seconds": "1"}, "max_seconds cannot be '1'"),
    ],
)
def test_bad_options_are_refused(recognizer, options, message):
    with pytest.raises(xpuc.XpucError, match=message):
        recognizer.stream((sound(WINDOW), RATE), **options)


def test_it_is_no_language_model(compiled):
    with pytest.raises(xpuc.XpucError, match="not a language model"):
        xpuc.load_language_model(compiled)


def test_the_command(compiled, recognizer, cli):
    compiled.save("whisper.xpu")
    Path("out").mkdir()
    for seed, name in enumerate(["a.wav", "ü.b.flac", "a.flac"]):
        soundfile.write(name, sound(3 * RATE, seed), 22050)
    first, second = (
        recognizer.transcribe("a.wav"),
        recognizer.transcribe(io.BytesIO(Path("ü.b.flac").read_bytes())),
    )
    command = "transcribe whisper.xpu --device cpu a.wav"
    assert cli(f"{command} ü.b.flac").stdout == f"{first.text}\n{second.text}\n"
    assert json.loads(cli(f"{command} --format json").stdout)["language"] == first.language
    cli(f"{command} ü.b.flac --format srt -o out")
    assert Path("out/ü.b.srt").read_text() == second.format("srt")
    assert "a file of their own" in cli(f"{command} a.flac --format vtt", status=1).stderr
    assert "would both be written" in cli(f"{command} a.flac -o out", status=1).stderr
    assert "does not exist" in cli(f"{command} none.wav", status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"precision": "bf16", "quantize": "int8"}])
def test_the_spectrogram_is_never_narrowed(model, options):
    artifact, samples = xpuc.compile(model, tokenizer=TOKENIZER, targets=["cpu"], **options), sound(WINDOW, 2)
    with xpuc.load_speech_recognizer(artifact, "cpu") as loaded:
        windows = Windows(loaded._model, Speech.of(artifact.modules), (samples, RATE), None)
        np.testing.assert_allclose(windows.at(0).values, features(samples), atol=1e-3)
        assert loaded.transcribe((samples, RATE)).segments


@pytest.mark.parametrize("name", ["context", "cache"])
def test_a_length_is_refused_with_its_reason(model, name):
    with pytest.raises(xpuc.XpucError, match=f"speech model has no {name} length.*\n.*out --{name}-length"):
        xpuc.compile(model, tokenizer=TOKENIZER, **{f"{name}_length": 64})
