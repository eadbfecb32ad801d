"""Tool calls, in the forms that chat templates give them."""

from collections import deque
from dataclasses import replace

import pytest

import xpuc
from tests.pipelines.language.families import byte_tokenizer
from xpuc.format.pipelines import Language
from xpuc.pipelines.decoding.engine import ActiveSearch, Engine
from xpuc.pipelines.decoding.search import Choice
from xpuc.pipelines.language.chat import render_conversation
from xpuc.pipelines.language.generation import Generation, Stops
from xpuc.pipelines.language.grammar import LazyGrammar
from xpuc.pipelines.language.tools import CallSyntax, Tool, ToolCall
from xpuc.pipelines.tokenizer import Tokenizer

PARAMETERS = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("add", "add_all")
]
ASKED = [{"role": "user", "content": "Hi"}]

# How each writes the calls `c`, as the templates of Qwen, Llama 3, and Mistral's two generations do.
FORMS = {
    "tagged": "{% for c in calls %}{{ '\n' if not loop.first }}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}",
    "bare": '{% for c in calls %}{"name": "{{ c.function.name }}", "parameters": '
    "{{ c.function.arguments | tojson }}}{% endfor %}",
    "listed": "[CALLS][{% for c in calls %}{{ (c.function | tojson)[:-1] }}, "
    """"id": "{{ c.id }}"}{{ ', ' if not loop.last }}{% endfor %}]""",
    "special": "{% for c in calls %}[CALLS]{{ c.function.name }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% endfor %}",
}


def template(form):
    return (
        "{{ tools[0].function.name if tools }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
        f"{{% if m.tool_calls %}}{{% set calls = m.tool_calls %}}{form}{{% endif %}}</s>{{% endfor %}}"
        "{{ 'a:' if add_generation_prompt }}{{ mood }}"
    )


def rendering(form):
    language = Language(80, (257,), {}, template(form))
    return lambda *given: render_conversation(language, *given, {"add_generation_prompt": False})


@pytest.fixture(scope="module")
def tokenizer():
    backend = byte_tokenizer().backend_tokenizer
    backend.add_special_tokens(["[CALLS]", "[ARGS]"])
    backend.add_tokens(["<tool_call>", "</tool_call>"])
    return Tokenizer(backend.to_str().encode(), end_tokens=[257])


def generated(tokenizer, written, stop=(), syntax=None):
    """As if a model had written it."""
    search = ActiveSearch(None, deque(map(Choice, tokenizer.encode(written, False))))
    search.is_over = True
    stops = Stops(stop, (), [257], "max_new_tokens")
    return Generation(Engine(None), search, tokenizer, [], [], stops, list(map(Tool.of, TOOLS)), syntax)


def read(form, tokenizer, written):
    """The pieces of text, and the calls."""
    generation = generated(tokenizer, written, syntax=CallSyntax.of(rendering(FORMS[form])))
    return list(generation), generation.tool_calls


@pytest.mark.parametrize("form", FORMS)
def test_calls_are_read_as_the_template_writes_them(form, tokenizer):
    wanted = [ToolCall("add_all", {"n": 1}), ToolCall("add", {"text": '} "</tool_call> é'})]
    calls = [{"id": f"call0000{n}", "function": vars(each)} for n, each in enumerate(wanted)]
    words = "" if form == "bare" else "Yes."
    written = rendering(FORMS[form])(
        [{"role": "assistant", "content": f"{words} ", "tool_calls": calls}], TOOLS
    )
    assert read(form, tokenizer, written.partition("a:")[2]) == (list(words), wanted)


ADD = '{"name": "add", "arguments": {"n": 1}}'


@pytest.mark.parametrize(
    ("form", "written", "count"),
    [
        ("listed", f"[CALLS][{ADD}, {ADD}]", 2),
        ("tagged", '<tool_call>{"arguments": {"n": 1}, "name": "add"}</tool_call>', 1),
        ("tagged", f"[ARGS][{ADD}]", 1),
        ("bare", '{"type": "function", "name": "add", "parameters": {"n": 1}}; ' + ADD, 2),
    ],
)
def test_a_model_may_spell_a_call_otherwise(tokenizer, form, written, count):
    assert read(form, tokenizer, written) == ([], [ToolCall("add", {"n": 1})] * count)


def test_a_stop_string_may_be_a_special_token(tokenizer):
    generation = generated(tokenizer, "Hi[ARGS] there[CALLS]more", stop=["[CALLS]"])
    assert ("".join(generation), generation.stop_reason) == ("Hi there", "stop_string")


def test_a_tools_name_holds_no_stream_back(tokenizer):
    assert read("special", tokenizer, "add{it}up") == (list("add{it}up"), [])
    assert read("special", tokenizer, "[CALLS]add_none[ARGS]{}")[1] == []


@pytest.mark.parametrize(
    "text",
    [
        'So {"name" is a key ',
        f'You could write add {{"n": 1}}, or {ADD}',
        f"<think>Maybe <tool_call>{ADD}</tool_call>, but no.</think>No",
        f"Maybe <tool_call>{ADD}</tool_call></think>No",
        '<tool_call>\n{"name": "add", "arguments": {"n": ',
        '<tool_call>{"name": "sub", "arguments": {}}',
    ],
)
def test_what_is_no_call_stays_text(tokenizer, text):
    for form in FORMS:
        pieces, calls = read(form, tokenizer, text)
        assert ("".join(pieces), calls) == (text, [])


def test_arguments_that_are_not_json_are_refused():
    form = "{{ calls[0].function.name }}({{ calls[0].function.arguments | items | first | join('=') }})"
    with pytest.raises(xpuc.XpucError, match="not in JSON"):
        CallSyntax.of(rendering(form))


@pytest.mark.parametrize("form", FORMS)
def test_a_strict_call_is_held_to_its_schema_once_it_has_begun(form, tokenizer):
    syntax = CallSyntax.of(rendering(FORMS[form]))
    grammar = LazyGrammar([syntax.rule(Tool.of(TOOLS[0]), tokenizer)], tokenizer, syntax.opening)
    before, after = syntax.write("add", {"n": 2}).split("2", 1)
    for _ in range(2):
        for token in tokenizer.encode("So { ", False):
            assert grammar.allowed(262) is None and not grammar.consume(token)
        for token in tokenizer.encode(before, False):
            grammar.consume(token)
        assert grammar.allowed(262).nonzero()[0].tolist() == tokenizer.encode("12", False)
        for token in tokenizer.encode("2" + after, False):
            grammar.consume(token)


@pytest.mark.parametrize(("choice", "names"), [("required", {"add", "add_all"}), (TOOLS[1], {"add_all"})])
def test_a_call_can_be_required(llama_artifact, choice, names):
    language = replace(Language.of(llama_artifact.modules), tool_template=template(FORMS["bare"]))
    artifact = replace(llama_artifact, modules=llama_artifact.modules | language.as_members())
    with xpuc.load_language_model(artifact, "cpu") as speaker:
        generation = speaker.generate(ASKED, tools=TOOLS, tool_choice=choice, template_args={"mood": "!"})
        assert list(generation) == []
    (call,) = generation.tool_calls
    assert call.name in names and call.arguments in ({"n": 1}, {"n": 2})
    options = {"chat_template": language.tool_template, "add_generation_prompt": True, "mood": "!"}
    assert (
        generation.prompt_tokens == byte_tokenizer().apply_chat_template(ASKED, TOOLS, **options)["input_ids"]
    )


def test_a_template_without_tools_gets_them_in_words():
    language = Language(80, (), {}, "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}")
    call = {"function": {"name": "add", "arguments": {"n": 1}}}
    messages = [*ASKED, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "7"}]
    text = render_conversation(language, messages, TOOLS)
    assert text.startswith("[user]You can use these tools:") and '"name": "add_all"' in text
    written = CallSyntax().write("add", {"n": 1})
    assert text.endswith(f"Hi[assistant]{written}[user]<tool_response>\n7\n</tool_response>")
