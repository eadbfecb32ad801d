"""A conversation as the text that the model was tuned on, rendered as `apply_chat_template` does."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from xpuc.format.pipelines import Language
from xpuc.pipelines.language.tools import adapted_to
from xpuc.support.errors import XpucError
from xpuc.support.extras import importing_generation

Conversation: TypeAlias = Sequence[Mapping[str, Any]]

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Clients' names for one thing, the preferred first. Templates read the first two."""


def render_conversation(
    language: Language,
    messages: Conversation,
    tools: Sequence[Any] = (),
    arguments: Mapping[str, Any] | None = None,
) -> str:
    """`arguments` are further variables of the template."""
    copies = [_as_json(message) for message in messages]
    if not all(isinstance(each, dict) and each.get("role") is not None for each in copies):
        raise XpucError(
            "a conversation is a list of messages, each with a role",
            'for example [{"role": "user", "content": "Hello"}]',
        )
    if not language.chat_template:
        raise XpucError(
            "the model has no chat template", "give it plain text to continue, as `xpuc generate` does"
        )
    if not isinstance(arguments, Mapping | None) or "messages" in (arguments or ()):
        raise XpucError(
            "template_args must be a dict of variables other than messages",
            'for example {"enable_thinking": False}',
        )
    with importing_generation():
        from xpuc.pipelines.language.sandbox import compile_template

    source = (tools and language.tool_template) or language.chat_template
    listed, copies = _as_json(list(tools)), [_normalized(each) for each in copies]

    def render(turns: list[dict[str, Any]], offered: list[Any]) -> str:
        usual = {"add_generation_prompt": True, "tools": offered or None, "documents": None}
        variables = language.special_tokens | usual | _as_json(arguments or {})
        return compile_template(source).render(variables, messages=turns)

    try:
        return render(adapted_to(render, copies, listed) if listed else copies, listed)
    except Exception as error:  # A template is a program, and may fail in any way.
        raise XpucError(
            f"the model's chat template failed: {error}", "change the messages, or give plain text"
        ) from error


def _normalized(message: dict[str, Any]) -> dict[str, Any]:
    """Clients send `None` for a field that a message lacks, and templates test whether it is defined."""
    fields = {key: value for key, value in message.items() if value is not None}
    if reasonings := [fields[key] for key in _REASONING_KEYS if key in fields]:
        return {"thinking": reasonings[0]} | fields | {"reasoning_content": reasonings[0]}
    return fields


def _as_json(value: Any) -> Any:
    """A copy in built-in types, so that a template can neither change the caller's objects nor call them."""
    match value:
        case None | bool():
            return value
        case str():
            return str.__str__(value)  # For a member of an enum, `str` would give its name.
        case np.generic():
            return _as_json(value.item())
        case int():
            return int(value)
        case float():
            return float(value)
        case Mapping():
            return {_as_json(key): _as_json(item) for key, item in value.items()}
        case list():
            return list(map(_as_json, value))
        case tuple():
            return tuple(map(_as_json, value))
    if dataclasses.is_dataclass(value):
        return {field.name: _as_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    # OpenAI's client gives its messages as models of pydantic.
    return _as_json(value.model_dump()) if hasattr(value, "model_dump") else f"<{type(value).__name__}>"
