"""Embeddings, and ranking by a cross-encoder in the form that Cohere's and Jina's clients use."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta
from starlette.responses import Response

from xpuc.pipelines.embedding import Embedder
from xpuc.serving import limits
from xpuc.serving.jobs import Job, ServedModel, Work
from xpuc.serving.protocol import ApiError, Body, json_response

_Text: TypeAlias = Annotated[str, Meta(max_length=limits.TEXT_LENGTH)]


class EmbeddingRequest(Body, kw_only=True):
    input: _Text | Annotated[list[_Text | int | list[Any]], Meta(min_length=1, max_length=limits.TEXTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    prompt_name: str | None = None


class RerankRequest(Body, kw_only=True):
    query: _Text
    documents: Annotated[list[_Text], Meta(min_length=1, max_length=limits.TEXTS)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False


def embed(request: EmbeddingRequest, model: ServedModel[Embedder]) -> Work:
    texts: Sequence[Any] = [request.input] if isinstance(request.input, str) else request.input
    if not all(isinstance(each, str) for each in texts):
        raise ApiError(
            "the input is tokens, which clients make with OpenAI's tokenizer and not with this model's",
            "send strings; in LangChain, set check_embedding_ctx_length=False",
            param="input",
        )

    def work(job: Job) -> Response:
        usage = _Usage(job, model)
        rows = model.pipeline.encode(
            texts,
            prompt_name=request.prompt_name,
            dimensions=request.dimensions,
            normalize=request.dimensions is not None,
            on_batch=usage.add,
        )
        is_packed = request.encoding_format == "base64"
        vectors = (
            base64.b64encode(row.astype("<f4")).decode() if is_packed else row.tolist() for row in rows
        )
        data = [{"object": "embedding", "index": i, "embedding": each} for i, each in enumerate(vectors)]
        return json_response({"object": "list", "data": data, "model": model.name, "usage": usage.fields()})

    return work


def rerank(request: RerankRequest, model: ServedModel[Embedder]) -> Work:
    if len(request.query) * len(request.documents) > limits.JSON_BYTES:
        raise ApiError("the query is too long for so many documents", "shorten it", param="query")

    def work(job: Job) -> Response:
        usage = _Usage(job, model)
        ranked = model.pipeline.rank(request.query, request.documents, request.top_n, on_batch=usage.add)
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": request.documents[index]}} if request.return_documents else {})
            for index, score in ranked
        ]
        return json_response({"model": model.name, "results": results, "usage": usage.fields()})

    return work


class _Usage:
    def __init__(self, job: Job, model: ServedModel[Embedder]) -> None:
        self._job, self._model, self._tokens = job, model, 0

    def add(self, texts: int, tokens: int) -> None:
        self._tokens += tokens
        self._model.count_tokens("prompt", tokens)
        self._job.check()

    def fields(self) -> dict[str, int]:
        return {"prompt_tokens": self._tokens, "total_tokens": self._tokens}
