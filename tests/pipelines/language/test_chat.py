"""Chat templates, against `apply_chat_template`."""

import copy
import dataclasses
import enum

import numpy as np
import pytest

import xpuc
from tests.pipelines.language.families import byte_tokenizer
from xpuc.format.pipelines import Language
from xpuc.pipelines.language.chat import render_conversation

TOKENIZER = byte_tokenizer()
CALL = {"type": "function", "function": {"name": "f", "arguments": {"z": "<é>", "a": None}}}


class Role(str, enum.Enum):
    USER = "user"


@dataclasses.dataclass
class Message:
    role: str
    content: str | None


MESSAGES = [
    {"role": Role.USER, "content": "{{ 6 * 7 }}", "tool_calls": None},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "Hm."},
    {"role": "assistant", "tool_calls": [CALL], "thinking": "So.", "reasoning_content": "Well."},
    {"role": "tool", "content": [{"image": np.zeros(2), "flag": np.False_, "pair": (1, 2.5)}]},
    Message("user", None),
]


def render(template, messages=MESSAGES):
    return render_conversation(Language(8, (), TOKENIZER.special_tokens_map, template), messages)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.role }}: {{ m.content }} {{ m.tool_calls is defined }} {{ 'content' in m }}",
        "{{ m }} {{ m.thinking }} {{ m.reasoning_content }}",
        "{{ m | tojson }} {{ m | tojson(true, 1) }} {{ m | tojson(sort_keys=true, separators=(',', ':')) }}",
        "{{ bos_token }}{{ eos_token }}{{ pad_token }} {{ tools }}{{ documents }}{{ add_generation_prompt }}",
        "\n {% generation %}\n {% set x = 1 %}\n a\n  {%- endgeneration %}\n{{ x }}{{ '{% generation %}' }}",
        "{% if loop.first %}{% continue %}{% endif %}{{ strftime_now('%%') }}{% break %}",
        "{% set n = namespace(a=1) %}{% set n.a = dict(m, b=2) %}{{ n.a }} {{ dict.fromkeys('ab') }}",
    ],
)
def test_a_template_gives_what_it_does_in_transformers(body):
    template = "{% for m in messages %}" + body + "{% endfor %}\n"
    wanted = TOKENIZER.apply_chat_template(
        MESSAGES, chat_template=template, add_generation_prompt=True, tokenize=False
    )
    assert render(template) == wanted


@pytest.mark.parametrize(
    "expression",
    [
        "messages.__class__.__name__",
        "messages.clear()",
        "messages[0].tool_calls.pop()",
        "dict.update(messages[0], content='')",
        "messages[0].scores.fill(1)",
        "namespace(__html__=1)",
        "raise_exception('no')",
    ],
)
def test_a_template_stays_in_its_sandbox_and_changes_nothing(expression):
    messages = [{"role": "user", "content": "Hi", "tool_calls": [CALL], "scores": np.zeros(1)}]
    before = copy.deepcopy(messages)
    with pytest.raises(xpuc.XpucError, match="chat template failed"):
        render("{{ " + expression + " }}", messages)
    assert messages == before
