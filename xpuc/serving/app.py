"""The routes, and which kind of model answers each."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from xpuc.pipelines.diffusion import ImageGenerator
from xpuc.pipelines.embedding import Embedder
from xpuc.pipelines.language import LanguageModel
from xpuc.pipelines.speech import SpeechRecognizer
from xpuc.serving import limits
from xpuc.serving.access import HEALTH, Gate, limited
from xpuc.serving.jobs import Job, ServedModel, Work
from xpuc.serving.metrics import LEFT, Metrics, Observer
from xpuc.serving.protocol import ApiError, Body, json_response
from xpuc.serving.routes import audio, embeddings, images, text
from xpuc.support.wording import list_some

_MOST_FORM_FIELDS = 32


def create_app(
    models: Mapping[str, ServedModel[Any]], metrics: Metrics, key: str | None, own_names: Collection[str]
) -> ASGIApp:
    api = _Api(models, metrics)
    posts = {
        "/v1/chat/completions": partial(api.from_json, text.ChatRequest, text.chat, _generates),
        "/v1/completions": partial(api.from_json, text.CompletionRequest, text.complete, _generates),
        "/v1/embeddings": partial(api.from_json, embeddings.EmbeddingRequest, embeddings.embed, _embeds),
        "/v1/rerank": partial(api.from_json, embeddings.RerankRequest, embeddings.rerank, _ranks),
        "/v1/images/generations": partial(api.from_json, images.ImageRequest, images.draw, _draws),
        "/v1/audio/transcriptions": partial(api.from_audio, "transcribe"),
        "/v1/audio/translations": partial(api.from_audio, "translate"),
    }
    routes = [
        *(Route(path, _Endpoint(answer), methods=["POST"]) for path, answer in posts.items()),
        Route("/v1/models", api.list_models),
        Route("/v1/models/{name:path}", api.show_model),
        Route(HEALTH, api.health),
        Route("/metrics", api.show_metrics),
    ]
    handlers = dict.fromkeys([ApiError, HTTPException, ClientDisconnect, Exception], _refuse)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.router.redirect_slashes = False
    return Observer(Gate(app, key, own_names), metrics, {route.path for route in routes})


def _generates(pipeline: object) -> bool:
    return isinstance(pipeline, LanguageModel)


def _embeds(pipeline: object) -> bool:
    return isinstance(pipeline, Embedder) and not pipeline.is_cross_encoder


def _ranks(pipeline: object) -> bool:
    return isinstance(pipeline, Embedder) and pipeline.is_cross_encoder


def _draws(pipeline: object) -> bool:
    return isinstance(pipeline, ImageGenerator)


def _transcribes(pipeline: object) -> bool:
    return isinstance(pipeline, SpeechRecognizer)


class _Endpoint:
    """Starlette would expect a function to return its response, and so to close an upload before the work."""

    def __init__(self, answer: Callable[[Request, Send], Awaitable[None]]) -> None:
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(asyncio.CancelledError):  # By a second Ctrl-C, for which uvicorn would log a traceback.
            await self._answer(Request(scope, receive), send)


class _Api:
    def __init__(self, models: Mapping[str, ServedModel[Any]], metrics: Metrics) -> None:
        self._models, self._metrics, self._created = models, metrics, int(time.time())
        self._arriving = Counter[object]()
        """For each kind of model, the requests whose bodies are being read."""

    async def from_json(
        self,
        kind: type[Body],
        prepare: Callable[[Any, Any], Work],
        suits: Callable[[object], bool],
        request: Request,
        send: Send,
    ) -> None:
        within_limit = limited(request, limits.JSON_BYTES)
        with self._place_in_queue(suits):
            body = kind.from_json(await within_limit.body())
        model = self._choose(body.model, suits)
        await Job(model, prepare(body, model))(request.scope, request.receive, send)

    async def from_audio(self, task: str, request: Request, send: Send) -> None:
        within_limit = limited(request, limits.UPLOAD_BYTES)
        with self._place_in_queue(_transcribes):
            form = await within_limit.form(max_files=1, max_fields=_MOST_FORM_FIELDS)
        try:
            body, file = audio.read_form(form)
            model = self._choose(body.model, _transcribes)
            await Job(model, audio.transcribe(body, file, task, model))(request.scope, request.receive, send)
        finally:
            await form.close()

    async def list_models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._describe, self._models))})

    async def show_model(self, request: Request) -> Response:
        return json_response(self._describe(self._choose(request.path_params["name"], lambda _: True).name))

    async def health(self, request: Request) -> Response:
        if any(model.has_lost_device for model in self._models.values()):
            raise ApiError("a model's device is lost", "the server must be restarted", status=503)
        return json_response({"status": "ok"})

    async def show_metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _describe(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "xpuc"}

    @contextmanager
    def _place_in_queue(self, suits: Callable[[object], bool]) -> Iterator[None]:
        """Held while a body is read. Only that names the model, so the place is with any that suits."""
        suitable = [model for model in self._models.values() if suits(model.pipeline)]
        if not suitable:
            raise ApiError("the server has no model for this route", "start it with one", param="model")
        if self._arriving[suits] >= sum(model.room for model in suitable):
            raise suitable[0].busy_error()
        self._arriving[suits] += 1
        try:
            yield
        finally:
            self._arriving[suits] -= 1

    def _choose(self, name: str | None, suits: Callable[[object], bool]) -> ServedModel[Any]:
        """A request may leave the name out where only one model suits its route."""
        suitable = [each for each, model in self._models.items() if suits(model.pipeline)]
        if name in suitable or (name is None and len(suitable) == 1):
            return self._models[name or suitable[0]]
        hint = f"choose from {list_some(suitable)}"
        if name is None:
            raise ApiError("the request names no model", hint, param="model")
        if name in self._models:
            raise ApiError(f"the model {name!r} is of another kind", hint, param="model")
        raise ApiError(f"there is no model {name!r}", hint, status=404, param="model", code="model_not_found")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=LEFT)
    if isinstance(error, HTTPException):
        hint = (
            "the base URL ends in /v1, and chat is at /v1/chat/completions"
            if error.status_code == 404
            else None
        )
        return ApiError(error.detail, hint, status=error.status_code, headers=error.headers).response()
    if isinstance(error, ApiError):
        return error.response()
    return ApiError(f"xpuc failed with {type(error).__name__}", "its log shows where", status=500).response()
