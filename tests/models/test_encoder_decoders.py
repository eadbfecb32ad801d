"""Pretrained models for text to text and speech, against transformers' `generate`."""

import subprocess

import pytest
import soundfile
import soxr
import transformers

import xpuc
from benchmarks.seq2seq import ARTICLE
from tests.helpers.tools import require_program

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["google-t5/t5-small", "facebook/bart-large-cnn"])
def test_a_summary(name):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(name), f"summarize: {ARTICLE}"
    with xpuc.load_language_model(xpuc.compile(f"hf:{name}", targets=["cpu"]), "cpu") as loaded:
        for beams in 1, 4:
            options = {"num_beams": beams, "max_new_tokens": 80}
            (tokens,) = model.generate(**tokenizer(prompt, return_tensors="pt"), **options)
            assert "".join(loaded.generate(prompt, **options)) == tokenizer.decode(
                tokens, skip_special_tokens=True
            )


def test_a_minute_of_speech(tmp_path):
    name, path = "openai/whisper-tiny", tmp_path / "speech.wav"
    subprocess.run(
        [require_program("espeak-ng"), "-v", "en-us", "-s", "140", "-w", path, ARTICLE], check=True
    )
    samples = soxr.resample(*soundfile.read(path, dtype="float32"), 16000)
    processor = transformers.AutoProcessor.from_pretrained(name)
    inputs = processor(samples, sampling_rate=16000, truncation=False, padding="longest", return_tensors="pt")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    (tokens,) = model.generate(inputs.input_features, return_timestamps=True)
    with xpuc.load_speech_recognizer(xpuc.compile(f"hf:{name}", targets=["cpu"]), "cpu") as loaded:
        transcript = loaded.transcribe(path)
    assert transcript.text == processor.decode(tokens, skip_special_tokens=True).strip()
    assert transcript.language == "en"
    assert "library" in transcript.text
