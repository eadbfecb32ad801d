"""A recording as the windows of its log-mel spectrogram that the encoder takes."""

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.pipelines import SPECTROGRAM, Speech
from xpuc.pipelines.base import inferring
from xpuc.pipelines.decoding.encoder_decoder import EncoderInput
from xpuc.pipelines.speech.audio import Audio, Samples, read_blocks
from xpuc.runtime.model import CompiledModel
from xpuc.support.errors import XpucError

_SILENCE = 1e-4
"""80 dB below full scale, and above the dither of 16 bits. The model makes up words for such a window."""


class Windows:
    """A spectrogram is scaled by its peak, so the audio is read twice: once for that, and once as needed."""

    duration: float
    frames: int
    """In the spectrogram. Audio that is shorter than a window is filled up with silence."""

    def __init__(self, model: CompiledModel, speech: Speech, audio: Audio, max_seconds: float | None) -> None:
        self._spectrogram, self._speech = model.entry(SPECTROGRAM), speech
        self._peak = np.array(-np.inf, np.float32)
        self._samples = Samples(read_blocks(audio, speech.sampling_rate, max_seconds))
        self._length: int | None = None
        frame = 0
        while self._length is None or frame < self.frames:
            samples = self._read(frame)
            # Audio of one window gets its peak when that is asked for.
            if (self._length is None or self.frames > speech.window_frames) and self.count(frame) > 0:
                self._transform(samples, frame)
            frame += speech.window_frames
        self.duration = self._length / speech.sampling_rate
        self._samples = Samples(read_blocks(audio, speech.sampling_rate))

    def count(self, frame: int) -> int:
        """The frames of the window that starts at `frame`."""
        whole = self._speech.window_frames
        return whole if self._length is None else min(self.frames - frame, whole)

    def at(self, frame: int) -> EncoderInput | None:
        """None for silence. No window starts before the one that was asked for last."""
        samples = self._read(frame)
        return EncoderInput(self._transform(samples, frame)) if np.abs(samples).max() >= _SILENCE else None

    def _transform(self, samples: Array, frame: int) -> Array:
        count = np.array(self.count(frame), np.int64)
        with inferring():
            features, self._peak = self._spectrogram(samples, count, self._peak)
        if not np.isfinite(self._peak):
            raise XpucError("the audio's samples are far too large", "scale them to lie between -1 and 1")
        return np.asarray(features)

    def _read(self, frame: int) -> Array:
        """A frame is centred on its place, so the audio is mirrored at both ends."""
        speech, margin = self._speech, self._speech.frame_samples // 2
        start = frame * speech.hop_samples - margin
        first, stop = max(start, 0), start + speech.padded_samples
        samples = self._samples.read(first, stop)
        is_last = first + len(samples) < stop
        if is_last and self._length is None:
            self._length = first + len(samples)
            self.frames = max(self._length // speech.hop_samples, speech.window_frames)
        samples = np.pad(samples, (0, max(speech.window_samples - first - len(samples), 0)))
        samples = np.pad(samples, (first - start, margin * is_last), "reflect")[: speech.padded_samples]
        return np.pad(samples, (0, speech.padded_samples - len(samples)))
