"""Chats and completions through OpenAI's client, against the same model called directly."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.serving.servers import CONTEXT, NO_END

HELLO = [{"role": "user", "content": "Hello"}]
UNIT = {"type": "object", "properties": {"unit": {"enum": ["°C", "°F"]}}, "required": ["unit"]}
UNIT["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": name, "parameters": UNIT}} for name in ("heat", "cool")]


def chat(server, messages=HELLO, **options):
    options = {"model": "chat", "temperature": 0, "max_tokens": 12} | options
    return server.client.chat.completions.create(messages=messages, **options)


def direct(server, prompt=HELLO, **options):
    generation = server.models["chat"].generate(prompt, **{"max_new_tokens": 12} | options)
    return "".join(generation), generation


def valid(kind, answer):
    """The client builds its objects without checking them."""
    return kind.model_validate(answer.to_dict(), strict=True)


def test_a_chat_is_answered_as_generate_does(server):
    text, generation = direct(server)
    answer = valid(ChatCompletion, chat(server))
    assert (answer.model, answer.choices[0].finish_reason) == ("chat", "length")
    assert answer.choices[0].message.to_dict() == {"role": "assistant", "content": text}
    prompt = len(generation.prompt_tokens)
    usage = {"prompt_tokens": prompt, "completion_tokens": 12, "total_tokens": prompt + 12}
    assert answer.usage.to_dict() == usage


def test_a_stream_adds_up_to_the_whole_answer(server):
    options = {"logprobs": True, "top_logprobs": 2, "n": 2, "temperature": 1, "seed": 5}
    whole = valid(ChatCompletion, chat(server, **options))
    stream = chat(server, stream=True, stream_options={"include_usage": True}, **options)
    *chunks, last = [valid(ChatCompletionChunk, chunk) for chunk in stream]
    assert (last.choices, last.usage) == ([], whole.usage) and {each.id for each in chunks} == {last.id}
    assert whole.choices[0].message != whole.choices[1].message
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert len(own) > 3 and own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        tokens = [token.bytes for each in own if each.logprobs for token in each.logprobs.content]
        assert tokens == [token.bytes for token in choice.logprobs.content]


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"temperature": openai.omit, "seed": 3}, {"temperature": 1, "seed": 3}),
        ({"temperature": 2, "top_p": 0.5, "seed": -1}, {"temperature": 2, "top_p": 0.5, "seed": 2**64 - 1}),
        ({"top_p": 0.5, "extra_body": {"top_k": 40}}, {}),
        ({"temperature": 1, "top_p": 0}, {}),
        (
            {"temperature": 2, "seed": 1, "extra_body": {"top_k": 9, "min_p": 0.6, "repetition_penalty": 2}},
            {"temperature": 2, "seed": 1, "top_k": 9, "min_p": 0.6, "repetition_penalty": 2},
        ),
        ({"presence_penalty": -2, "frequency_penalty": 1}, {"presence_penalty": -2, "frequency_penalty": 1}),
        ({"logit_bias": {"70": 100}}, {"logit_bias": {70: 100}}),
        ({"max_tokens": None, "max_completion_tokens": 3}, {"max_new_tokens": 3}),
        ({"user": "me", "store": False, "audio": None, "response_format": {"type": "text"}, "tools": []}, {}),
    ],
)
def test_options_reach_the_model(server, sent, meant):
    assert chat(server, **sent).choices[0].message.content == direct(server, **meant)[0]


def test_an_answer_ends_at_a_stop_string_the_end_token_or_a_full_context(server):
    text = direct(server, max_new_tokens=40)[0]
    stop = next(each for each in text[3:] if each.isascii())
    (choice,) = chat(server, stop=stop, max_tokens=40).choices
    assert (choice.message.content, choice.finish_reason) == (text.partition(stop)[0], "stop")
    (choice,) = chat(server, logit_bias={"257": 100}).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")
    answer = chat(server, [{"role": "user", "content": "x" * 700}], max_tokens=None, logit_bias=NO_END)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (CONTEXT, "length")


def test_content_parts_and_the_developers_role(server):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    sent = [{"role": "developer", "content": parts[:1]}, {"role": "user", "content": parts, "name": "me"}]
    meant = [{"role": "system", "content": "One"}, {"role": "user", "content": "One\ntwo"}]
    assert chat(server, sent).choices[0].message.content == direct(server, meant)[0]


def test_logprobs_are_the_models(server):
    wanted = direct(server, logprobs=3)[1].logprobs
    found = chat(server, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [bytes(each.bytes) for each in found] == [each.bytes for each in wanted]
    for ours, theirs in zip(found, wanted, strict=True):
        numbers = [each.logprob for each in (ours, *ours.top_logprobs)]
        assert numbers == pytest.approx([each.logprob for each in (theirs, *theirs.top)], abs=1e-4)


def test_response_formats_hold_the_text_to_json(server):
    class Lamp(pydantic.BaseModel):
        is_on: bool

    answer = server.client.chat.completions.parse(model="chat", messages=HELLO, response_format=Lamp)
    assert isinstance(answer.choices[0].message.parsed, Lamp)
    assert chat(server, [*HELLO, answer.choices[0].message, *HELLO]).choices
    closing = {str(ord("}") - ord("!")): 100}
    answer = chat(server, response_format={"type": "json_object"}, logit_bias=closing)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("{}", "stop")


def test_a_tool_is_called_and_its_result_goes_back(server):
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "cool"}}}
    (choice,) = valid(ChatCompletion, chat(server, max_tokens=200, **options)).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "cool")
    arguments = json.loads(call.function.arguments)
    assert arguments in ({"unit": "°C"}, {"unit": "°F"})

    stream = server.client.chat.completions.stream(model="chat", messages=HELLO, temperature=0, **options)
    with stream as events:
        streamed = events.get_final_completion().choices[0].message
    assert streamed.tool_calls[0].function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    asked = {"role": "assistant", "tool_calls": [{"function": {"name": "cool", "arguments": arguments}}]}
    wanted = direct(server, [*HELLO, asked, result], tools=TOOLS)[0]
    for message in choice.message, streamed:
        assert chat(server, [*HELLO, message, result], tools=TOOLS).choices[0].message.content == wanted


def test_completions_of_several_prompts(server):
    options = {"model": "chat", "prompt": ["Once", "Twice upon"], "n": 2, "temperature": 0, "echo": True}
    answer = valid(Completion, server.client.completions.create(**options))
    wanted = [each + direct(server, each, max_new_tokens=16)[0] for each in options["prompt"] for _ in "12"]
    assert [(each.index, each.text) for each in answer.choices] == list(enumerate(wanted))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (14, 64)
    streamed = [""] * 4
    for chunk in server.client.completions.create(stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == wanted


def test_a_completions_logprobs_have_their_own_form(server):
    letters = {str(token): 100 for token in range(64, 90)}
    options = {"model": "chat", "prompt": "Once", "temperature": 0, "logprobs": 5, "logit_bias": letters}
    (choice,) = valid(Completion, server.client.completions.create(max_tokens=4, **options)).choices
    found = choice.logprobs
    assert (found.tokens, found.text_offset) == (list(choice.text), [4, 5, 6, 7])
    assert [
        top[each] for top, each in zip(found.top_logprobs, found.tokens, strict=True)
    ] == found.token_logprobs
    assert all(len(top) in (5, 6) for top in found.top_logprobs)


def test_answers_in_one_batch_are_what_they_are_alone(server):
    chats = [[{"role": "user", "content": f"Question {number}" * (number + 1)}] for number in range(20)]
    with ThreadPoolExecutor(20) as pool:
        found = list(pool.map(lambda each: chat(server, each).choices[0].message.content, chats))
    assert found == [direct(server, each)[0] for each in chats]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


BAD_CALL = {"id": "1", "type": "function", "function": {"name": "heat", "arguments": "{"}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"reasoning_effort": "low"}, "reasoning_effort", "does not implement the option"),
        ({"tempreature": 1}, "tempreature", "does not implement the option"),
        ({"store": True}, "store", "give false, or leave it out"),
        ({"temperature": 3}, "temperature", "<= 2"),
        ({"max_tokens": "9"}, "max_tokens", "got `str`"),
        ({"n": 129}, "n", "<= 128"),
        ({"top_logprobs": 2}, "top_logprobs", "set logprobs"),
        ({"stop": ["a"] * 17}, "stop", "<= 16"),
        ({"logit_bias": {"999": 1}}, None, "give ids below 258"),
        ({"messages": None}, "messages", "missing required field"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role", "king"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [BAD_CALL]}]},
            "messages[0].tool_calls",
            "no JSON",
        ),
        (user(None), "messages[0].content", "has no content"),
        (user([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages[0].content", "only text"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0]", "is not a function"),
        ({"tools": TOOLS * 65}, "tools", "<= 128"),
        ({"tool_choice": "required"}, None, "no such tool"),
        (with_schema(nested(70)), "response_format", "nested more than 64 deep"),
        (with_schema({"enum": ["x" * 2**18]}), "response_format", "more than 256.0 KiB"),
        (with_schema({"anyOf": [{}] * 4096}), "response_format", "more than 4096 objects"),
        (with_schema({"type": "colour"}), None, "cannot be followed"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_followed_is_refused(server, fields, param, words, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(server, stream=stream, extra_body=fields)
    assert (raised.value.type, raised.value.param) == ("invalid_request_error", param)
    assert words in raised.value.body["message"]


@pytest.mark.parametrize(("length", "words"), [(CONTEXT, "tokens, which leaves"), (2**22, "bytes, which")])
def test_a_prompt_that_does_not_fit_has_the_code_that_clients_know(server, length, words):
    with pytest.raises(openai.BadRequestError, match=words) as raised:
        chat(server, **user("x" * length))
    assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    "fields", [{"suffix": "end"}, {"best_of": 2}, {"prompt": [1, 2]}, {"echo": True, "logprobs": 1}]
)
def test_a_completion_refuses_what_it_lacks(server, fields):
    with pytest.raises(openai.BadRequestError) as raised:
        server.client.completions.create(**{"model": "chat", "prompt": "a"} | fields)
    assert raised.value.param.startswith(next(iter(fields)))
