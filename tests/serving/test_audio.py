import io

import openai
import pytest
import soundfile
from openai.types.audio import Transcription

from tests.pipelines.speech.test_transcribe import RATE, compiled, model, sound
from tests.serving.servers import in_thread
from tests.serving.test_server import error_of, post_and_hold
from xpuc.serving import limits

__all__ = ["compiled", "model"]

pytestmark = pytest.mark.slow

ROUTE = "/v1/audio/transcriptions"


def encoded(seconds, kind="WAV"):
    soundfile.write(file := io.BytesIO(), sound(seconds * RATE), RATE, format=kind)
    return file.getvalue()


AUDIO = encoded(5)


@pytest.fixture(scope="module")
def server(compiled, tmp_path_factory):
    compiled.save(path := tmp_path_factory.mktemp("speech") / "whisper.xpu")
    with in_thread(path) as server:
        yield server


def transcribe(server, content=AUDIO, **options):
    return server.client.audio.transcriptions.create(model="whisper", file=("../a b.raw", content), **options)


def direct(server, content=AUDIO, **options):
    return server.models["whisper"].transcribe(io.BytesIO(content), **options)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3"])
def test_a_transcription_is_that_of_transcribe(server, kind):
    content = encoded(5, kind)
    answer = Transcription.model_validate(transcribe(server, content, temperature=0).to_dict())
    assert answer.text == direct(server, content).text != ""


@pytest.mark.parametrize(("asked", "kind"), [("text", "txt"), ("srt", "srt"), ("vtt", "vtt")])
def test_text_and_subtitles(server, asked, kind):
    assert transcribe(server, response_format=asked) == direct(server).format(kind)


def test_segments_with_a_language_and_a_prompt(server):
    options = {"language": "de", "prompt": "Guten Tag"}
    wanted = direct(server, **options)
    answer = transcribe(
        server, response_format="verbose_json", timestamp_granularities=["segment"], **options
    )
    assert (answer.text, answer.language, answer.duration) == (wanted.text, "de", 5)
    found = [(each.start, each.end, each.text) for each in answer.segments]
    assert found == [(each.start, each.end, each.text) for each in wanted.segments]


def test_a_translation(server):
    answer = server.client.audio.translations.create(model="whisper", file=AUDIO)
    assert answer.text == direct(server, task="translate").text != direct(server).text


def test_a_stream_of_segments(server):
    *deltas, done = transcribe(server, stream=True)
    assert (
        len(deltas) > 1 and "".join(each.delta for each in deltas).strip() == done.text == direct(server).text
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"content": b"no audio"}, "cannot decode the audio"),
        ({"content": b""}, "cannot decode the audio"),
        ({"language": "xx"}, "does not know the language"),
        ({"temperature": 0.5}, "temperature"),
        ({"timestamp_granularities": ["word"]}, "that value of the option 'timestamp_granularities'"),
        ({"include": ["logprobs"]}, "the option 'include'"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "no srt"),
    ],
)
def test_bad_requests(server, options, words):
    with pytest.raises(openai.BadRequestError) as raised:
        transcribe(server, **options)
    assert words in raised.value.body["message"]


def test_a_path_is_no_upload(server, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(AUDIO)
    for sent in {"files": {"file": (None, str(path))}}, {"json": {"file": str(path)}}:
        assert error_of(server.http.post(ROUTE, **sent), 400)["param"] == "file"


def test_long_audio_is_refused(server, monkeypatch):
    monkeypatch.setattr(limits, "AUDIO_SECONDS", 4)
    with pytest.raises(openai.BadRequestError, match="limit of 4 seconds"):
        transcribe(server)


def test_transcribing_stops_when_the_client_leaves(server, caplog):
    request = server.http.build_request("POST", ROUTE, files={"file": encoded(600)})
    with post_and_hold(server, ROUTE, content=request.read(), kind=request.headers["Content-Type"]):
        server.wait_for("xpuc_requests_running", 1)
    server.wait_for("xpuc_requests_total", 1, status="499")
    assert server.metric("xpuc_requests_running") == 0 and "failed" not in caplog.text


def test_an_upload_is_read_only_if_the_queue_has_room(compiled, tmp_path):
    compiled.save(path := tmp_path / "whisper.xpu")
    begun = {"length": 2**20, "kind": "multipart/form-data; boundary=x"}
    with in_thread(path, slots=1, queue=0) as server, post_and_hold(server, ROUTE, **begun):
        server.metric("xpuc_requests_waiting")  # By its answer, the server has seen the other request.
        with post_and_hold(server, ROUTE, **begun) as connection:
            assert connection.recv(12) == b"HTTP/1.1 429"
        with pytest.raises(openai.RateLimitError):
            transcribe(server, encoded(200))
