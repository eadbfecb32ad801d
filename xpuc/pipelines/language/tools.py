"""Tool calls. Each family of models writes them in its own way, which is read off its chat template."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import takewhile
from typing import Any, TypeAlias

from xpuc.pipelines.language.grammar import json_rule, text_rule
from xpuc.pipelines.tokenizer import Marks, Tokenizer
from xpuc.support.errors import XpucError

Render: TypeAlias = Callable[[list[dict[str, Any]], list[Any]], str]
"""A chat template, from messages and tools to text."""

_THOUGHTS = "<think>", "</think>"
_ANSWER_START = rf"\A|(?<={_THOUGHTS[1]})"

_NAME, _ID, _WORDS, _VALUE = "probe_function", "probe1234", "Probe words", "probe value"
_ARGUMENTS = {"probe_key": _VALUE}
_PROBE_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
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
        """OpenAI's clients hold the arguments as JSON already."""
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return f"{self.opening}{name}{self.middle}{text}{self.closing}"

    def rule(self, tool: Tool, tokenizer: Tokenizer) -> str:
        before, after = (
            text_rule(each, tokenizer) for each in (self.opening + tool.name + self.middle, self.closing)
        )
        return f"{before} {json_rule(tool.parameters)} {after}"

    @staticmethod
    def of(render: Render) -> "CallSyntax":
        """Compare how a template writes an answer of words, of a call, and of two calls."""
        before, _, after = _try(render, [_answer(content=_WORDS)]).rpartition(_WORDS)
        texts = (_try(render, [_answer(tool_calls=[_PROBE_CALL] * count)]) for count in (1, 2))
        one, two = (text[_shared_words(before, text) :] for text in texts)
        if _VALUE not in one:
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


def _answer(**fields: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": "", **fields}


def _try(render: Render, answers: list[dict[str, Any]]) -> str:
    """After a question, with the probe as the only tool. Nothing if it fails, as some do on two calls."""
    try:
        return render([{"role": "user", "content": "Go"}, *answers], [_PROBE_TOOL])
    except Exception:
        return ""


def _shared_words(first: str, second: str) -> int:
    """The length of their common beginning, less a tag that it would cut in two."""
    shared = "".join(
        a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    )
    return len(re.sub(r"[<\[][^\s<>\[\]]*$", "", shared))


def _loosely(text: str) -> str:
    """A pattern for it, with any white space inside. A call's id may be any, or be left out with its mark."""
    parts = re.findall(rf"{Marks.PATTERN}?{_ID}|\w+?(?={_ID})|\w+|\S", text)
    return r"\s*".join(
        rf"(?:{each.removesuffix(_ID)}[\w-]*)?" if each.endswith(_ID) else re.escape(each) for each in parts
    )


class CallReader:
    """Takes the calls out of a stream of text. What only looks like one stays text, as does one in thoughts.

    A call that is one JSON object may have its keys in any order, and needs no tag at an answer's start.
    """

    def __init__(self, syntax: CallSyntax, tools: Sequence[Tool], marks: Marks) -> None:
        opening, middle, closing, reopening = map(marks.put_into, astuple(syntax))
        self._names = {tool.name for tool in tools}
        self._keys = [*re.findall(r'"(\w+)"\s*:\s*$', middle), "arguments", "parameters"]
        self._object = re.search(r'\[?\s*\{\s*"(\w+)"\s*:\s*"$', opening)
        if self._object:
            opening, closing = opening[: self._object.start()], re.split(r"[}\]]", closing)[-1]
            heads, rest = ["{", "[{"], r"\s*(?=[\[{])"
            between = rf"(?:{_loosely(closing)})?[\s;]*(?:{_loosely(opening)})?"
        else:
            heads, between = [*self._names], _loosely(reopening)
            rest = rf"\s*({'|'.join(map(re.escape, heads))})\s*{_loosely(middle)}\s*(?=\{{)"
        tags = [rf"\s*{_loosely(opening)}"] * bool(opening.strip())
        self._untagged = heads if self._object or not tags else []
        self._tagged = ["".join((opening + head).split()) for head in heads if tags]
        self._first = re.compile(f"(?:{'|'.join([*tags, *[_ANSWER_START] * bool(self._untagged)])}){rest}")
        self._next, self._closing = (
            re.compile(rf"\s*{between}{rest}"),
            re.compile(rf"\s*{_loosely(closing)}\s*"),
        )

    def without_calls(self, pieces: Iterable[str], found: list[ToolCall]) -> Iterator[str]:
        """From where a call may have begun, the text is held back until its end."""
        text, given, is_calling = "", 0, False
        for piece in pieces:
            text += piece
            if not is_calling:
                start, is_calling = self._start_of_call(text, given)
                yield text[given:start]
                given = start
        yield self._read(text, given, found)

    def _start_of_call(self, text: str, given: int) -> tuple[int, bool]:
        """Where one may start, with the white space before it, and whether that start is whole."""
        for place in range(given, len(text)):
            starts = self._tagged + self._untagged * (not place or text.endswith(_THOUGHTS[1], 0, place))
            rest = "".join(text[place:].split())
            if any(rest.startswith(each) or each.startswith(rest) for each in starts):
                return place, rest.startswith(tuple(starts))
        return len(text), False

    def _read(self, text: str, place: int, found: list[ToolCall]) -> str:
        """Gives the text around the calls."""
        words, head = "", self._first.search(text, place)
        while head:
            calls, end = self._calls_after(head)
            opened, closed = (text.rfind(tag, 0, head.end()) for tag in _THOUGHTS)
            if not calls or opened > closed or (closed < 0 and _THOUGHTS[1] in text[end:]):
                head = self._first.search(text, head.end() + 1)
                continue
            found += calls
            words, place = words + text[place : head.start()], end
            if not ((head := self._next.match(text, end)) and self._calls_after(head)[0]):
                place = closing.end() if (closing := self._closing.match(text, end)) else end
                head = self._first.search(text, place)
        return words + text[place:]

    def _calls_after(self, head: re.Match[str]) -> tuple[list[ToolCall], int]:
        """None if the JSON there is not whole, or is something else. With the place where it ends."""
        try:
            value, end = json.JSONDecoder().raw_decode(head.string, head.end())
        except (ValueError, RecursionError):
            return [], head.end()
        if not self._object:
            return [ToolCall(head[1], value)], end
        calls = []
        for each in value if isinstance(value, list) else [value]:
            fields = each if isinstance(each, dict) else {}
            name = fields.get(self._object[1])
            arguments: object = next((fields[key] for key in self._keys if key in fields), {})
            if not (isinstance(name, str) and name in self._names and isinstance(arguments, dict)):
                return [], end
            calls.append(ToolCall(name, arguments))
        return calls, end


def adapted_to(render: Render, messages: list[dict[str, Any]], tools: Sequence[Any]) -> list[dict[str, Any]]:
    """What a template does not show of tools, calls and their results becomes messages' text."""
    syntax, offer = CallSyntax(), ""
    if _NAME not in _try(render, []):
        listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in tools)
        example = syntax.write("NAME", {"PARAMETER": "VALUE"})
        offer = f"You can use these tools:\n{listed}\nTo call one, write:\n{example}\n\n"
    elif _VALUE in _try(render, [_answer(tool_calls=[_PROBE_CALL])]):
        return messages
    written: list[dict[str, Any]] = []
    for message in messages:
        role, content = message["role"], str(message.get("content", ""))
        calls = [each.get("function", each) for each in message.get("tool_calls", ())]
        content += "\n".join(syntax.write(each["name"], each["arguments"]) for each in calls)
        if role == "tool" and offer:
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        if written and written[-1]["role"] == role:
            content = f"{written.pop()['content']}\n{content}"
        written.append({"role": role, "content": content})
    written[0]["content"] = offer + written[0]["content"]
    return written
