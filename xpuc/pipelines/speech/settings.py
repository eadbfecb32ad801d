"""What a speech model's artifact says about its sound and its special tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from xpuc.format.pipelines import PipelineSettings
from xpuc.format.schema import Int

SPECTROGRAM = "spectrogram"
"""The entry point from a window of samples to the encoder's input."""


@dataclass(frozen=True)
class Speech(PipelineSettings):
    """What it takes to transcribe, besides the encoder, the decoder and the tokenizer."""

    member: ClassVar[str] = "speech.json"
    sampling_rate: Int
    frame_samples: Int
    """The length of one Fourier transform."""
    hop_samples: Int
    """From one frame of the spectrogram to the next."""
    window_frames: Int
    """How many frames the encoder takes."""
    timestamp_frames: Int
    """From one timestamp to the next."""
    end_token: Int
    """Text tokens are below it."""
    no_timestamps_token: Int
    """Timestamps are above it."""
    prompt_token: Int | None
    """What comes before a prompt."""
    latest_first_timestamp: Int | None
    languages: dict[str, Int]
    """The token of each code. A model that knows only English has none."""
    language_names: dict[str, str]
    """The code of each name."""
    tasks: dict[str, Int]
    language: str | None = None
    """The code that the checkpoint sets, in place of detecting one."""

    @property
    def window_samples(self) -> int:
        return self.window_frames * self.hop_samples

    @property
    def padded_samples(self) -> int:
        """All that a window's frames cover."""
        return self.window_samples - self.hop_samples + self.frame_samples

    def problems(self) -> Iterator[str]:
        for name in ("sampling_rate", "frame_samples", "hop_samples", "window_frames", "timestamp_frames"):
            if getattr(self, name) <= 0:
                yield f"{name} is not above 0"
        if not 0 < self.end_token < self.no_timestamps_token:
            yield "the special tokens are out of order"
        if not {self.language, *self.language_names.values()} <= {None, "en", *self.languages}:
            yield "a language has no token"
