import io
import os
import tempfile
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr

import xpuc
from xpuc.pipelines.speech.audio import Samples, read_blocks

RATE = 16000


def tone(rate, seconds=1):
    return (np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate) / 2).astype(np.float32)


def read(audio, **options):
    return np.concatenate([np.empty(0, np.float32), *read_blocks(audio, RATE, **options)])


def encoded(samples, rate, kind):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=kind)
    return file.getvalue()


@pytest.mark.parametrize(("kind", "rate"), [("WAV", 44100), ("FLAC", 8000), ("MP3", 22050), ("OGG", 16000)])
def test_a_file_of_several_blocks_gives_what_reading_it_whole_does(tmp_path, kind, rate):
    content = encoded(np.stack([tone(rate, 11), tone(rate, 11) / 2], 1), rate, kind)
    expected = soxr.resample(soundfile.read(io.BytesIO(content), dtype="float32")[0].mean(1), rate, RATE)
    path = tmp_path / "ünd 'so'.raw"
    path.write_bytes(content)
    with path.open("rb") as file, tempfile.SpooledTemporaryFile() as upload:
        upload.write(content)
        for audio in path, file, upload:
            np.testing.assert_allclose(read(audio), expected, atol=1e-5)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.tolist(),
        lambda x: (x * 2**15).astype(">i2"),
        lambda x: (x * 2**31).astype(np.int32),
        lambda x: (x * 128 + 128.5).astype(np.uint8),
        lambda x: np.stack([x, 2 * x, 0 * x]),
        lambda x: np.stack([x, x], 1),
    ],
)
def test_arrays_of_any_layout(convert):
    np.testing.assert_allclose(read((convert(tone(48000)), 48000))[99:-99], tone(RATE)[99:-99], atol=5e-3)


def test_empty_audio():
    for audio in ([], 8000), (np.zeros((0, 2)), RATE), io.BytesIO(encoded(np.zeros(0), 8000, "WAV")):
        assert read(audio).size == 0


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (tone(RATE), "the audio is a ndarray"),
        (b"RIFF", "the audio is a bytes"),
        ((tone(RATE), 0), "sampling rate of the audio cannot be 0"),
        ((RATE, tone(RATE)), "int64"),
        (([0.0, np.nan], RATE), "NaN"),
        ((np.zeros((2, 2, 9)), RATE), "shape"),
        (io.BytesIO(b"not audio at all"), "cannot decode the audio"),
        (io.BytesIO(), "cannot decode the audio"),
        (io.StringIO("RIFF"), "open as text"),
        ("missing.wav", "missing.wav does not exist"),
        (__file__, "cannot decode .*test_audio.py"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_no_audio_is_refused(audio, message):
    with pytest.raises(xpuc.XpucError, match=message):
        read(audio)


def test_a_pipe_and_a_torn_file_are_refused():
    source, sink = os.pipe()
    with open(source, "rb") as pipe, open(sink, "wb"), pytest.raises(xpuc.XpucError, match="go back"):
        read(pipe)
    content = encoded(tone(RATE, 3), RATE, "FLAC")
    with pytest.raises(xpuc.XpucError, match="cannot decode"):
        read(io.BytesIO(content[: len(content) // 2]))


def test_long_audio_is_refused_before_it_is_decoded():
    file = io.BytesIO(encoded(tone(RATE, 100), RATE, "WAV"))
    with pytest.raises(xpuc.XpucError, match="longer than the limit of 99 seconds"):
        read(file, max_seconds=99)
    assert file.tell() < len(file.getvalue()) // 5
    assert len(read(file, max_seconds=100)) == 100 * RATE


def test_memory_does_not_grow_with_the_length():
    samples = Samples(read_blocks((np.broadcast_to(np.int16(9), 1200 * RATE), RATE), RATE))
    tracemalloc.start()
    total = sum(len(samples.read(start * RATE, (start + 30) * RATE)) for start in range(0, 1230, 30))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 1200 * RATE
    assert peak < 16 * 2**20
