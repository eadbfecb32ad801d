"""From a file or an array to mono samples at a model's rate, a block at a time."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from numbers import Real
from typing import IO, Any, TypeAlias

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.support.errors import XpucError
from xpuc.support.extras import importing_speech
from xpuc.support.files import PathLike, as_path, reading

Audio: TypeAlias = PathLike | IO[bytes] | tuple[Any, float]

_BLOCK_SECONDS = 10
_BLOCK_SAMPLES = 2**20
"""Of all channels together."""
_RATES = (1_000, 10_000_000)
_MOST_CHANNELS = 1024
"""As in libsndfile."""


def read_blocks(audio: Audio, rate: int, max_seconds: float | None = None) -> Iterator[Array]:
    """Its `float32` samples at `rate`, as the mean of the channels."""
    with importing_speech():
        import soxr
    with _opened(audio) as (name, own_rate, stated, blocks):
        most = math.inf if max_seconds is None else max_seconds * own_rate
        resampler = None if own_rate == rate else soxr.ResampleStream(own_rate, rate, 1)
        count = 0
        for block in blocks:
            count += len(block)
            # A header may state a length that is too short.
            if max(count, stated) > most:
                raise XpucError(
                    f"{name} is longer than the limit of {max_seconds:g} seconds", "cut it in parts"
                )
            if not np.isfinite(block).all():
                raise XpucError(f"{name} has samples that are NaN or infinite", "replace them with 0")
            mono = block.mean(1)
            yield resampler.resample_chunk(mono) if resampler else mono
        if resampler:
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


class Samples:
    """Reads stretches of the blocks, each of which starts no earlier than the one before."""

    def __init__(self, blocks: Iterator[Array]) -> None:
        self._blocks, self._start = blocks, 0
        self._held: Array = np.empty(0, np.float32)

    def read(self, start: int, stop: int) -> Array:
        """Fewer if the audio ends before `stop`."""
        while self._start + len(self._held) < stop and (block := next(self._blocks, None)) is not None:
            self._held = np.concatenate([self._held, block])
        self._held, self._start = self._held[start - self._start :], start
        return self._held[: stop - start]


@contextmanager
def _opened(audio: Audio) -> Iterator[tuple[str, float, int, Iterator[Array]]]:
    """Its name for messages, its rate, its length or else 0, and blocks of `float32[samples, channels]`."""
    if isinstance(audio, tuple | list) and len(audio) == 2:
        samples, rate = _checked_samples(audio[0]), _checked_rate(audio[1], "the audio")
        step = _block_length(rate, samples.shape[1])
        blocks = (_as_floats(samples[start : start + step]) for start in range(0, len(samples), step))
        yield "the audio", rate, len(samples), blocks
        return
    is_path = isinstance(audio, str | os.PathLike)
    if not (is_path or hasattr(audio, "read")):
        raise XpucError(
            f"the audio is a {type(audio).__name__}", "give a path, a binary file, or a pair (samples, rate)"
        )
    given: Any = audio
    with reading(as_path(given)) if is_path else nullcontext(given) as file:
        name = os.fspath(given) if is_path else "the audio"
        with _sound_file(file, name, is_path) as sound:
            rate = _checked_rate(sound.samplerate, name)
            # An unknown length is given as the largest integer.
            stated = sound.frames if sound.frames < np.iinfo(np.int64).max else 0
            yield name, rate, stated, _file_blocks(sound)


@contextmanager
def _sound_file(file: Any, name: str, has_descriptor: bool) -> Iterator[Any]:
    with importing_speech():
        import soundfile

    class Forward(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Or soundfile seeks after each read, which restarts an MP3 decoder and leaves a gap."""
            return False

    try:
        file.seek(0)
        is_binary = isinstance(file.read(0), bytes)
    except (AttributeError, OSError, ValueError) as error:
        raise XpucError(f"cannot go back to the start of {name}", "give an open file, not a pipe") from error
    if not is_binary:
        raise XpucError(f"{name} is open as text", 'open it with "rb"')
    try:
        # libsndfile closes a descriptor that it fails on, whatever it is told.
        with Forward(os.dup(file.fileno()) if has_descriptor else _Nameless(file)) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise XpucError(
            f"cannot decode {name}: {error.error_string.removeprefix('Error : ').rstrip('.')}",
            "give a whole WAV, FLAC, MP3 or OGG file; `ffmpeg -i FILE out.wav` converts others",
        ) from error


class _Nameless:
    """A file less its name, from which soundfile would guess that it has no header."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell


def _file_blocks(sound: Any) -> Iterator[Array]:
    length = _block_length(sound.samplerate, sound.channels)
    while len(block := sound.read(length, "float32", always_2d=True)):
        yield block


def _block_length(rate: float, channels: int) -> int:
    return min(int(rate * _BLOCK_SECONDS), _BLOCK_SAMPLES // channels)


def _checked_rate(rate: Any, name: str) -> float:
    if not (isinstance(rate, Real) and _RATES[0] <= float(rate) <= _RATES[1]):
        shown = rate if isinstance(rate, Real) else f"a {type(rate).__name__}"
        raise XpucError(
            f"the sampling rate of {name} cannot be {shown}",
            f"give (samples, rate), with {_RATES[0]:,} to {_RATES[1]:,} samples a second",
        )
    return float(rate)


def _checked_samples(given: Any) -> Array:
    """As `[samples, channels]`. Libraries differ in the order, so the channels are the shorter axis."""
    try:
        samples = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise XpucError(
            f"the samples are no array: {error}", "give (samples, rate), with a NumPy array"
        ) from error
    if not (samples.dtype.kind == "f" or (samples.dtype.kind in "iu" and samples.itemsize <= 4)):
        raise XpucError(
            f"the samples have dtype {samples.dtype}, whose full scale is not known",
            "give floats from -1 to 1, or integers of 8, 16 or 32 bits",
        )
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > _MOST_CHANNELS):
        raise XpucError(f"the samples have shape {samples.shape}", "give [samples] or [samples, channels]")
    if samples.ndim == 1 or not samples.size:
        return samples.reshape(-1, 1)
    return samples if samples.shape[0] >= samples.shape[1] else samples.T


def _as_floats(samples: Array) -> Array:
    floats = samples.astype(np.float32)
    if samples.dtype.kind != "f":
        floats /= 2 ** (8 * samples.itemsize - 1)
    return floats - 1 if samples.dtype.kind == "u" else floats
