"""What was said and when, and its forms as text, subtitles and JSON."""

import html
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from xpuc.support.errors import XpucError

FORMATS = ("txt", "srt", "vtt", "json")

_CONTROLS = dict.fromkeys([*range(0x20), *range(0x7F, 0xA0)], " ")
_WORD_JOINER = "\N{WORD JOINER}"


@dataclass(frozen=True)
class Segment:
    """A phrase, with its bounds in seconds. Its text keeps the space that parts it from the one before."""

    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Transcript:
    """`language` is the code of the one that was spoken, and `duration` is the audio's, in seconds."""

    segments: list[Segment]
    language: str
    duration: float

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def format(self, kind: str) -> str:
        """The content of a `txt`, `srt`, `vtt` or `json` file."""
        if kind == "txt":
            return f"{_one_line(self.text)}\n"
        if kind == "srt":
            cues = enumerate(self._cues(","), 1)
            return "".join(
                f"{number}\n{times}\n{_without_markup(text)}\n\n" for number, (times, text) in cues
            )
        if kind == "vtt":
            cues_text = "".join(f"{times}\n{html.escape(text, False)}\n\n" for times, text in self._cues("."))
            return f"WEBVTT\n\n{cues_text}"
        if kind == "json":
            return json.dumps({"text": self.text, **asdict(self)}, ensure_ascii=False) + "\n"
        raise XpucError(f"the format {kind!r} is unknown", f"choose from {', '.join(FORMATS)}")

    def _cues(self, point: str) -> Iterator[tuple[str, str]]:
        """A cue has text, no blank line, and ends after it starts."""
        end = 0
        for segment in self.segments:
            if text := _one_line(segment.text):
                start = max(round(segment.start * 1000), end)
                end = max(round(segment.end * 1000), start + 1)
                yield f"{_clock(start, point)} --> {_clock(end, point)}", text


def _one_line(text: str) -> str:
    return " ".join(text.translate(_CONTROLS).split())


def _without_markup(text: str) -> str:
    """SubRip has no escapes, so an invisible character breaks up what would be a tag or a cue's times."""
    for markup in ("<", "{\\", "-->"):
        text = text.replace(markup, markup[0] + _WORD_JOINER + markup[1:])
    return text


def _clock(milliseconds: int, point: str) -> str:
    minutes, seconds = divmod(milliseconds // 1000, 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{point}{milliseconds % 1000:03}"
