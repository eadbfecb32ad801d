import json

import pytest

import xpuc
from xpuc.pipelines.speech import Segment, Transcript

PLAIN = Transcript([Segment(0, 1.5, " Hello,"), Segment(3599.9996, 3661.02, " Jürgen.")], "de", 3700.0)
AWKWARD = Transcript(
    [Segment(1, 1, " a --> b\r\n\n<i>&\0{\\an8}"), Segment(1, 2, " \n"), Segment(1, 2, "c")], "en", 2
)


def test_each_format():
    assert PLAIN.format("txt") == "Hello, Jürgen.\n"
    assert PLAIN.format("srt") == (
        "1\n00:00:00,000 --> 00:00:01,500\nHello,\n\n2\n01:00:00,000 --> 01:01:01,020\nJürgen.\n\n"
    )
    assert PLAIN.format("vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nHello,\n\n01:00:00.000 --> 01:01:01.020\nJürgen.\n\n"
    )
    document = json.loads(PLAIN.format("json"))
    assert document.pop("segments")[0] == {"start": 0, "end": 1.5, "text": " Hello,"}
    assert document == {"text": "Hello, Jürgen.", "language": "de", "duration": 3700}


def test_text_cannot_break_a_cue():
    assert AWKWARD.format("vtt") == (
        "WEBVTT\n\n00:00:01.000 --> 00:00:01.001\na --&gt; b &lt;i&gt;&amp; {\\an8}\n\n"
        "00:00:01.001 --> 00:00:02.000\nc\n\n"
    )
    subrip = AWKWARD.format("srt")
    assert subrip.replace("\N{WORD JOINER}", "").split("\n")[2:5] == ["a --> b <i>& {\\an8}", "", "2"]
    assert subrip.count("-->") == 2
    assert "<i>" not in subrip


def test_an_unknown_format_is_refused():
    with pytest.raises(xpuc.XpucError, match="the format 'doc' is unknown"):
        PLAIN.format("doc")
