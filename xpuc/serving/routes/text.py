"""Chat completions and completions."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeAlias

import msgspec
from msgspec import Meta
from starlette.responses import Response

from xpuc.pipelines.language import LanguageModel, PromptTooLongError
from xpuc.pipelines.language.generation import Generation, Logprob
from xpuc.serving import limits
from xpuc.serving.jobs import Job, ServedModel, Work
from xpuc.serving.protocol import ApiError, Body, Strict, json_response
from xpuc.serving.routes.messages import Message, NamedTool, ResponseFormat, check_schema, check_tools

_Count: TypeAlias = Annotated[int, Meta(ge=1)]
_Share: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
_Penalty: TypeAlias = Annotated[float, Meta(ge=-2, le=2)]
_TopLogprobs: TypeAlias = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
_Stop: TypeAlias = Annotated[str, Meta(max_length=limits.STOP_LENGTH)]
_Bias: TypeAlias = dict[
    Annotated[str, Meta(pattern="^[0-9]{1,10}$")], Annotated[float, Meta(ge=-100, le=100)]
]

_IMPOSSIBLE = -9999.0
"""The protocol's logarithm of 0, which JSON lacks."""


class StreamOptions(Strict):
    include_usage: bool | None = False
    include_obfuscation: bool | None = False

    def __post_init__(self) -> None:
        if self.include_obfuscation:
            raise ValueError("the server does not implement include_obfuscation")


class TextRequest(Body, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] = 1
    max_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: _Share = 1.0
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=limits.STOP_STRINGS)] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Annotated[_Bias, Meta(max_length=limits.BIASED_TOKENS)] | None = None
    # Other servers have these, and OpenAI's has not.
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: _Share = 0.0
    repetition_penalty: float | None = None

    def options(self, choice: int) -> dict[str, Any]:
        """For `generate`. The filters keep the likeliest token, and so leave greedy decoding as it is."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "min_p": self.min_p}
        return {
            **(sampling | {"top_k": max(self.top_k, 0)} if self.temperature and self.top_p else {}),
            "seed": None if self.seed is None else (self.seed + choice) % 2**64,
            "stop": [each for each in stops if each],
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "logit_bias": {int(token): bias for token, bias in (self.logit_bias or {}).items()},
        }


class ChatRequest(TextRequest, kw_only=True):
    neutral: ClassVar = {
        "store": (False,),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "verbosity": ("medium",),
    }

    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    response_format: ResponseFormat | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: str | NamedTool | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    """It asks that like prompts share a cache, as all do."""


class CompletionRequest(TextRequest, kw_only=True):
    neutral: ClassVar = {"best_of": (1,), "suffix": ("",)}

    prompt: str | Annotated[list[str], Meta(min_length=1)]
    logprobs: _TopLogprobs | None = None
    echo: bool = False


def chat(request: ChatRequest, model: ServedModel[LanguageModel]) -> Work:
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs is given without logprobs", "set logprobs to true", param="top_logprobs")
    schema = request.response_format and request.response_format.schema()
    check_schema(schema, "response_format")
    check_tools(request.tools or [])
    messages = [message.for_template(number) for number, message in enumerate(request.messages)]
    _check_length([messages, request.tools, request.chat_template_kwargs], model.pipeline, "messages")
    given = filter(None, [request.max_completion_tokens, request.max_tokens])
    options = {
        "max_new_tokens": min(given, default=model.pipeline.context_length),
        "logprobs": request.top_logprobs if request.logprobs else None,
        "json_schema": schema,
        "tools": request.tools,
        "tool_choice": msgspec.to_builtins(request.tool_choice),
        "template_args": request.chat_template_kwargs,
    }
    return _Chat(request, model, [messages], options, request.parallel_tool_calls).answer


def complete(request: CompletionRequest, model: ServedModel[LanguageModel]) -> Work:
    prompts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
    if len(prompts) * request.n > limits.CHOICES:
        raise ApiError(f"the request asks for more than {limits.CHOICES} choices", "split it", param="prompt")
    if request.echo and request.logprobs is not None:
        raise ApiError("the server has no logprobs for a prompt", "leave out echo or logprobs", param="echo")
    for prompt in prompts:
        _check_length(prompt, model.pipeline, "prompt")
    options = {"max_new_tokens": request.max_tokens or 16, "logprobs": request.logprobs}
    return _Completion(request, model, prompts, options, request.echo).answer


def _check_length(prompt: object, pipeline: LanguageModel, param: str) -> None:
    size, context = len(msgspec.json.encode(prompt)), pipeline.context_length
    if size > context * limits.PROMPT_BYTES_PER_TOKEN + limits.PROMPT_SPARE_BYTES:
        problem = f"the prompt has {size:,} bytes, which do not fit a context of {context} tokens"
        raise ApiError(problem, "shorten it", param=param, code="context_length_exceeded")


@dataclass
class _Piece:
    """Some of a choice: the first of it, more of it, the last with its `finish`, or the whole."""

    index: int
    text: str
    logprobs: Sequence[Logprob]
    offset: int = 0
    """The characters of the choice's tokens before it."""
    is_first: bool = False
    finish: str | None = None


@dataclass
class _Answer(ABC):
    """A request's choices are made one after the other, so that a slot is one sequence of the batch."""

    prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]
    """The field `object` of a whole answer, and of a chunk."""

    request: TextRequest
    model: ServedModel[LanguageModel]
    prompts: Sequence[Any]
    options: dict[str, Any]

    @abstractmethod
    def choice(self, piece: _Piece, generation: Generation) -> dict[str, Any]:
        """The fields that differ between the routes."""

    def answer(self, job: Job) -> Response | Iterator[object]:
        # Each prompt is checked now, while an error can still have a status.
        firsts = [self._generate(prompt, 0) for prompt in self.prompts]
        usage = {"prompt_tokens": sum(len(each.prompt_tokens) for each in firsts), "completion_tokens": 0}
        self.model.count_tokens("prompt", usage["prompt_tokens"])
        head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.kinds[self.request.stream],
            "created": int(time.time()),
            "model": self.model.name,
        }
        choices = self._choices(job, firsts, usage)
        if self.request.stream:
            return self._chunks(head, choices, usage)
        return json_response(head | {"choices": list(choices), "usage": usage})

    def _generate(self, prompt: Any, choice: int) -> Generation:
        try:
            return self.model.pipeline.generate(prompt, **self.request.options(choice), **self.options)
        except PromptTooLongError as error:
            raise ApiError(error.message, error.hint, code="context_length_exceeded") from None

    def _chunks(self, head: dict[str, Any], choices: Iterator[object], usage: object) -> Iterator[object]:
        has_usage = self.request.stream_options and self.request.stream_options.include_usage
        for choice in choices:
            yield head | {"choices": [choice]} | ({"usage": None} if has_usage else {})
        if has_usage:
            yield head | {"choices": [], "usage": usage}

    def _choices(self, job: Job, firsts: list[Generation], usage: dict[str, int]) -> Iterator[object]:
        for index in range(len(firsts) * self.request.n):
            number, choice = divmod(index, self.request.n)
            generation = self._generate(self.prompts[number], choice) if choice else firsts[number]
            try:
                job.on_leaving(generation.close)
                for piece in self._pieces(job, index, generation):
                    yield {"index": index, "finish_reason": piece.finish} | self.choice(piece, generation)
            finally:
                generation.close()
                self.model.count_tokens("completion", len(generation.tokens))
            usage["completion_tokens"] += len(generation.tokens)
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]

    def _pieces(self, job: Job, index: int, generation: Generation) -> Iterator[_Piece]:
        streams, texts, sent, offset = self.request.stream, [], 0, 0
        if streams:
            yield _Piece(index, "", (), is_first=True)
        for number, text in enumerate(generation):
            if index == number == 0:
                self.model.metrics.first_token.labels(self.model.name).observe(job.age)
            if streams:
                yield _Piece(index, text, logprobs := generation.logprobs[sent:], offset)
                sent, offset = sent + len(logprobs), offset + sum(len(each.text) for each in logprobs)
            else:
                texts.append(text)
        job.check()
        finish = "length" if generation.stop_reason in ("max_new_tokens", "context_length") else "stop"
        yield _Piece(index, "".join(texts), generation.logprobs[sent:], offset, not streams, finish)


@dataclass
class _Chat(_Answer):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    has_parallel_calls: bool

    def choice(self, piece: _Piece, generation: Generation) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if piece.is_first else {}
        fields: dict[str, Any] = {"delta" if self.request.stream else "message": message, "logprobs": None}
        if piece.is_first or piece.text:
            message["content"] = piece.text
        if piece.logprobs:
            content = [
                _chat_logprob(each) | {"top_logprobs": list(map(_chat_logprob, each.top))}
                for each in piece.logprobs
            ]
            fields["logprobs"] = {"content": content, "refusal": None}
        if piece.finish and generation.tool_calls:
            message["content"], message["tool_calls"] = piece.text or None, self._calls(generation)
            fields["finish_reason"] = "tool_calls" if piece.finish == "stop" else piece.finish
        return fields

    def _calls(self, generation: Generation) -> list[dict[str, Any]]:
        """An id comes back in the next request, and some templates insist on nine letters or digits."""
        return [
            {
                **({"index": index} if self.request.stream else {}),
                "id": secrets.token_hex(5)[:9],
                "type": "function",
                "function": {"name": call.name, "arguments": msgspec.json.encode(call.arguments).decode()},
            }
            for index, call in enumerate(generation.tool_calls[: None if self.has_parallel_calls else 1])
        ]


def _chat_logprob(each: Logprob) -> dict[str, Any]:
    return {"token": each.text, "logprob": max(each.logprob, _IMPOSSIBLE), "bytes": list(each.bytes)}


@dataclass
class _Completion(_Answer):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    echoes: bool

    def choice(self, piece: _Piece, generation: Generation) -> dict[str, Any]:
        prompt = self.prompts[piece.index // self.request.n]
        offsets = [len(prompt) + piece.offset]
        for each in piece.logprobs:
            offsets.append(offsets[-1] + len(each.text))
        logprobs = {
            "tokens": [each.text for each in piece.logprobs],
            "token_logprobs": [max(each.logprob, _IMPOSSIBLE) for each in piece.logprobs],
            "top_logprobs": [_by_text([*each.top, each]) for each in piece.logprobs],
            "text_offset": offsets[:-1],
        }
        text = prompt + piece.text if self.echoes and piece.is_first else piece.text
        return {"text": text, "logprobs": logprobs if piece.logprobs else None}


def _by_text(logprobs: Sequence[Logprob]) -> dict[str, float]:
    """Tokens that hold part of a character all have one text, so the protocol spells out their bytes."""

    def name(each: Logprob) -> str:
        is_whole = each.text.encode() == each.bytes
        return each.text if is_whole else "bytes:" + "".join(f"\\x{byte:02x}" for byte in each.bytes)

    return {name(each): max(each.logprob, _IMPOSSIBLE) for each in logprobs}
