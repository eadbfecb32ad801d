"""The parts of a chat request: its messages, tools and response format."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from xpuc.format.schema import check_limits
from xpuc.serving import limits
from xpuc.serving.protocol import ApiError, Strict
from xpuc.support.wording import format_bytes


class Part(msgspec.Struct):
    """Its other fields are those of the types that are refused, and marks for a cache."""

    type: str
    text: str | None = None
    refusal: str | None = None


class Function(msgspec.Struct):
    name: str
    arguments: str


class ToolCall(msgspec.Struct):
    """Clients send back what they got, with fields that their libraries added."""

    id: str
    function: Function
    type: Literal["function"] = "function"


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    # An answer that OpenAI's client sends back has these.
    audio: None = None
    function_call: None = None
    annotations: list[Any] | None = None
    parsed: Any = None

    def for_template(self, number: int) -> dict[str, Any]:
        """Templates know no `developer`, and take a call's arguments as an object."""
        place = f"messages[{number}]"
        if self.content is None and self.role != "assistant":
            raise ApiError(f"{place} has no content", param=f"{place}.content")
        calls = [
            msgspec.to_builtins(call) | {"function": _parsed(call.function, f"{place}.tool_calls")}
            for call in self.tool_calls or ()
        ]
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": _text_of(self.content or self.refusal or "", f"{place}.content"),
            "name": self.name,
            "tool_calls": calls or None,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content,
        }


def _text_of(content: str | list[Part], place: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        if part.type not in ("text", "refusal"):
            problem = f"{place} has a part of the type {part.type!r}, and the model reads only text"
            raise ApiError(problem, "leave it out", param=place, code="unsupported_value")
        if (text := getattr(part, part.type)) is None:
            raise ApiError(f"{place} has a part without its {part.type}", param=place)
        texts.append(text)
    return "\n".join(texts)


def _parsed(function: Function, place: str) -> dict[str, Any]:
    try:
        check_limits(content := function.arguments.strip().encode() or b"{}", "it")
        return {"name": function.name, "arguments": msgspec.json.decode(content, type=dict[str, Any])}
    except (ValueError, msgspec.DecodeError) as error:
        raise ApiError(f"the arguments in {place} are no JSON object: {error}", param=place) from None


class ToolName(Strict):
    name: str


class NamedTool(Strict):
    type: Literal["function"]
    function: ToolName


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None
    """A schema is always followed strictly."""


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def __post_init__(self) -> None:
        if (self.json_schema is not None) != (self.type == "json_schema"):
            raise ValueError("the field json_schema goes with the type json_schema, and with no other")

    def schema(self) -> dict[str, Any] | None:
        if self.json_schema is not None:
            return self.json_schema.schema or {}
        return {"type": "object"} if self.type == "json_object" else None


def check_tools(tools: Sequence[dict[str, Any]]) -> None:
    """A template gets them as they were written, so they stay dicts."""
    for number, tool in enumerate(tools):
        if tool.get("type") != "function" or not isinstance(tool.get("function"), dict):
            raise ApiError(
                f"tools[{number}] is not a function, and the server has no other kind of tool",
                'give {"type": "function", "function": {"name": ..., "parameters": ...}}',
                param=f"tools[{number}]",
            )
    check_schema(tools, "tools")


def check_schema(schema: object, param: str) -> None:
    if len(msgspec.json.encode(schema)) > limits.SCHEMA_BYTES:
        problem = f"{param} has more than {format_bytes(limits.SCHEMA_BYTES)}"
        raise ApiError(problem, "simplify it", param=param)
    level: list[Any] = [schema] if schema else []
    depth = nodes = 0
    while level:
        depth, nodes = depth + 1, nodes + len(level)
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if depth > limits.SCHEMA_DEPTH:
        raise ApiError(f"{param} is nested more than {limits.SCHEMA_DEPTH} deep", "simplify it", param=param)
    if nodes > limits.SCHEMA_NODES:
        problem = f"{param} has more than {limits.SCHEMA_NODES} objects and arrays"
        raise ApiError(problem, "simplify it", param=param)
