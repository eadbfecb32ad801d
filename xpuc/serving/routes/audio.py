"""Transcriptions, and translations into English."""

import math
from collections.abc import Iterator
from typing import IO, Annotated, Any, ClassVar, Literal

from msgspec import Meta
from starlette.datastructures import FormData, UploadFile
from starlette.responses import PlainTextResponse, Response

from xpuc.pipelines.speech import SpeechRecognizer, Transcript, Transcription
from xpuc.serving import limits
from xpuc.serving.jobs import Job, ServedModel, Work
from xpuc.serving.protocol import ApiError, Body, json_response


class AudioRequest(Body, kw_only=True):
    neutral: ClassVar = {
        "timestamp_granularities": (["segment"],),
        "chunking_strategy": ("auto",),
    }

    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, Meta(ge=0, le=0)] = 0.0
    stream: bool = False


def read_form(form: FormData) -> tuple[AudioRequest, IO[bytes]]:
    """The upload's own name is never used."""
    if not isinstance(upload := form.get("file"), UploadFile):
        raise ApiError(
            "the request has no uploaded file",
            "send the audio itself, as the field `file` of multipart/form-data",
            param="file",
        )
    fields: dict[str, Any] = {
        name.removesuffix("[]"): form.getlist(name) if name.endswith("[]") else form[name] or None
        for name in form
        if name != "file"
    }
    return AudioRequest.from_fields(fields, are_text=True), upload.file


def transcribe(
    request: AudioRequest, file: IO[bytes], task: str, model: ServedModel[SpeechRecognizer]
) -> Work:
    kind = request.response_format
    if request.stream and kind not in ("json", "text"):
        raise ApiError(f"a stream has text alone, and no {kind}", "leave one out", param="response_format")

    def work(job: Job) -> Response | Iterator[object]:
        transcription = model.pipeline.stream(
            file, request.language, task, prompt=request.prompt, max_seconds=limits.AUDIO_SECONDS
        )
        if request.stream:
            return _events(job, transcription)
        while transcription.advance():
            job.check()
        transcript = transcription.result()
        if kind in ("json", "verbose_json"):
            usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
            details = _details(transcript, task) if kind == "verbose_json" else {}
            return json_response({"text": transcript.text, "usage": usage} | details)
        return PlainTextResponse(transcript.format("txt" if kind == "text" else kind))

    return work


def _details(transcript: Transcript, task: str) -> dict[str, Any]:
    segments = [
        {"id": number, "start": each.start, "end": each.end, "text": each.text}
        for number, each in enumerate(transcript.segments)
    ]
    return {
        "task": task,
        "language": transcript.language,
        "duration": transcript.duration,
        "segments": segments,
    }


def _events(job: Job, transcription: Transcription) -> Iterator[object]:
    for number, segment in enumerate(transcription):
        job.check()
        yield {"type": "transcript.text.delta", "delta": segment.text if number else segment.text.lstrip()}
    yield {"type": "transcript.text.done", "text": transcription.result().text}
