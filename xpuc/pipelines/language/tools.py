"""Tool calls. Each family of models writes them in its own way, which is read off its chat template."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from xpuc.pipelines.language.grammar import json_rule, text_rule
from xpuc.pipelines.language.text import Tokenizer
from xpuc.support.errors import XpucError

_NAME, _ID, _WORDS = "probe_function", "probe1234", "Probe words"
_ARGUMENTS = {"probe_key": "probe value"}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "Probes.",
        "parameters": {
            "type": "object",
            "properties": {"probe_key": {"type": "string", "description": "A key."}},
        },
    },
}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    is_strict: bool

    @staticmethod
    def of(described: object) -> "Tool":
        """From OpenAI's form, with or without its outer layer."""
        function = described.get("function", described) if isinstance(described, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
            raise XpucError(
                "a tool must be a dict that names a function",
                'for example {"type": "function", "function": {"name": "add", "parameters": {...}}}',
            )
        parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        if not isinstance(parameters, Mapping):
            raise XpucError(
                f"the parameters of the tool {function['name']!r} are no dict", "give a JSON Schema"
            )
        return Tool(function["name"], {"type": "object", **parameters}, bool(function.get("strict")))


@dataclass(frozen=True)
class CallSyntax:
    """A call is `opening`, the tool's name, `middle`, its arguments in JSON, and `closing`."""

    opening: str = '<tool_call>\n{"name": "'
    middle: str = '", "arguments": '
    closing: str = "}\n</tool_call>"
    reopening: str = '}\n</tool_call>\n<tool_call>\n{"name": "'
    """What stands between one call's arguments and the next one's name."""

    def write(self, name: str, arguments: object) -> str:
        return f"{self.opening}{name}{self.middle}{json.dumps(arguments, ensure_ascii=False)}{self.closing}"

    def rule(self, tool: Tool, tokenizer: Tokenizer) -> str:
        before, after = (
            text_rule(each, tokenizer) for each in (self.opening + tool.name + self.middle, self.closing)
        )
        return f"{before} {json_rule(tool.parameters)} {after}"

    @staticmethod
    def of(render: Callable[[list[dict[str, Any]], list[Any]], str]) -> "CallSyntax":
        """Compare how a template writes an answer of words, of a call, and of two calls."""
        call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}

        def answer(**fields: Any) -> str:
            messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", **fields}]
            try:
                return render(messages, [_PROBE_TOOL])
            except XpucError:  # Some take only one call.
                return ""

        before, _, after = answer(content=_WORDS).rpartition(_WORDS)
        one, two = (
            text[_shared_words(before, text) :] for text in (answer(tool_calls=[call] * n) for n in (1, 2))
        )
        if _ARGUMENTS["probe_key"] not in one:
            return CallSyntax()
        arguments = _loosely(json.dumps(_ARGUMENTS))
        found = re.fullmatch(rf"(.*){_NAME}(.*?){arguments}(.*)", one, re.DOTALL)
        if not found:
            raise XpucError(
                "the model writes tool calls with arguments that are not in JSON, which xpuc cannot read",
                "leave out the tools, or pass them in template_args and read the calls from the text",
            )
        opening, middle, closing = found.groups()
        between = re.search(rf"{arguments}(.*){_NAME}", two, re.DOTALL)
        closing = closing.removesuffix(after)
        return CallSyntax(
            opening.lstrip(), middle, closing.rstrip(), between[1] if between else closing + opening
        )


def _shared_words(first: str, second: str) -> int:
    """The length of their common beginning, less a tag that it would cut in two."""
    shared = "".join(
        a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    )
    return len(re.sub(r"[<\[][^\s<>\[\]]*$", "", shared))


def _loosely(text: str) -> str:
    """A pattern for it, with any white space inside, and any id of a call."""
    parts = re.findall(rf"{_ID}|\w+?(?={_ID})|\w+|\S", text)
    return r"\s*".join(r"[\w-]*" if each == _ID else re.escape(each) for each in parts)


class CallReader:
    """Takes the calls out of a stream of text. What only looks like one stays text."""

    def __init__(self, syntax: CallSyntax, tools: Sequence[Tool], tokenizer: Tokenizer) -> None:
        self.found: list[ToolCall] = []
        # The text lacks special tokens, such as [TOOL_CALLS].
        shown = [tokenizer.without_special_tokens(each) for each in vars(syntax).values()]
        opening, middle, closing, reopening = map(_loosely, shown)
        names = "|".join(
            re.escape(name) for name in sorted((tool.name for tool in tools), key=len, reverse=True)
        )
        rest = rf"\s*({names})\s*{middle}\s*(?=\{{)"
        self._first, self._next = re.compile(rf"\s*{opening}{rest}"), re.compile(rf"\s*{reopening}{rest}")
        self._closing = re.compile(rf"\s*{closing}\s*")
        self._starts = ["".join((shown[0] + tool.name).split()) for tool in tools]

    def without_calls(self, pieces: Iterable[str]) -> Iterator[str]:
        held, is_calling = "", False
        for piece in pieces:
            held += piece
            if not is_calling:
                start, is_calling = self._start_of_call(held)
                if start:
                    yield held[:start]
                    held = held[start:]
        if words := self._read(held):
            yield words

    def _start_of_call(self, text: str) -> tuple[int, bool]:
        """Where one may start, with the white space before it, and whether its tool has been named."""
        for place in range(len(text)):
            rest = "".join(text[place:].split())
            if any(rest.startswith(each) or each.startswith(rest) for each in self._starts):
                return place, rest.startswith(tuple(self._starts))
        return len(text), False

    def _read(self, text: str) -> str:
        """Gives the text around the calls."""
        words, place = "", 0
        head = self._first.search(text)
        while head:
            try:
                arguments, end = json.JSONDecoder().raw_decode(text, head.end())
            except (ValueError, RecursionError):
                head = self._first.search(text, head.end())
                continue
            self.found.append(ToolCall(head[1], arguments))
            words, place = words + text[place : head.start()], end
            if not (head := self._next.match(text, end)):
                place = closing.end() if (closing := self._closing.match(text, end)) else end
                head = self._first.search(text, place)
        return words + text[place:]


def with_tools_in_words(messages: list[dict[str, Any]], tools: Sequence[Any]) -> list[dict[str, Any]]:
    """For a template that knows nothing of tools: they, the calls and their results become messages' text."""
    syntax, listed = CallSyntax(), "\n".join(json.dumps(each, ensure_ascii=False) for each in tools)
    example = syntax.write("NAME", {"PARAMETER": "VALUE"})
    offer = f"You can use these tools:\n{listed}\nTo call one, write:\n{example}\n\n"
    written: list[dict[str, Any]] = []
    for message in messages:
        role, content = message["role"], str(message.get("content", ""))
        calls = [each.get("function", each) for each in message.get("tool_calls", ())]
        content += "\n".join(syntax.write(each["name"], each["arguments"]) for each in calls)
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        if written and written[-1]["role"] == role:
            content = f"{written.pop()['content']}\n{content}"
        written.append({"role": role, "content": offer + content})
        offer = ""
    return written
