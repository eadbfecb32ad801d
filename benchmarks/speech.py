"""Transcribing beside faster-whisper on the CPU.

Both get the same samples and the same settings, detect the language, and make timestamps. The audio is
spoken by espeak-ng, unless `--audio` names a file.
"""

import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import xpuc
from benchmarks.seq2seq import ARTICLE, compiled, threads
from benchmarks.timing import median_times, print_row

MODELS = ("openai/whisper-tiny", "openai/whisper-base")
_RATE = 16000
_PRECISIONS = {"fp32": (None, "float32"), "int8": ("w8a8", "int8")}
"""What `quantize` and faster-whisper's `compute_type` are for each. Both round activations too."""


def _samples(audio: Path | None) -> Any:
    import soundfile
    import soxr

    with tempfile.TemporaryDirectory() as folder:
        if audio is None:
            audio = Path(folder, "speech.wav")
            subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", audio, ARTICLE], check=True)
        samples, rate = soundfile.read(audio, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(1), rate, _RATE)


def _peer(name: str, compute_type: str, folder: Path) -> Any:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    converted = folder / f"{Path(name).name}-ct2"
    if not converted.exists():
        TransformersConverter(name, copy_files=["tokenizer.json"]).convert(str(converted))
    return WhisperModel(str(converted), device="cpu", compute_type=compute_type, cpu_threads=threads())


def _our_text(model: xpuc.SpeechRecognizer, samples: Any, beams: int) -> str:
    return model.transcribe((samples, _RATE), num_beams=beams).text


def _peer_text(peer: Any, samples: Any, beams: int) -> str:
    segments, _ = peer.transcribe(samples, beam_size=beams, temperature=0, condition_on_previous_text=False)
    return "".join(segment.text for segment in segments)


def run(models: Sequence[str], widths: Sequence[int], folder: Path, audio: Path | None = None) -> None:
    samples = _samples(audio)
    print(f"{len(samples) / _RATE:.0f} s of audio, {threads()} threads\n")
    print_row("Model", "Precision", "Beams", "Words", "faster-whisper, s", "xpuc, s", "Speed-up", header=True)
    for name, (precision, (quantize, compute_type)) in product(models, _PRECISIONS.items()):
        with xpuc.load_speech_recognizer(compiled(name, folder, quantize), "cpu") as model:
            peer = _peer(name, compute_type, folder)
            for beams in widths:
                calls = [partial(_peer_text, peer, samples, beams), partial(_our_text, model, samples, beams)]
                words = " and ".join(str(len(call().split())) for call in calls)
                theirs, ours = (ms / 1e3 for ms in median_times(calls, 1, 1))
                print_row(
                    name, precision, beams, words, *(f"{each:.2f}" for each in (theirs, ours, theirs / ours))
                )
