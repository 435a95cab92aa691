"""A strict template takes what clients really send, and loses none of it."""

import random

import pytest

from hocket.chat.template import ChatTemplate
from hocket.chat.tools import read_options
from tests.support.tools import TOOLS

LISTED = "{% for t in tools or [] %}[tool {{ t.function.name }}]{% endfor %}"
CALLS = (
    "{% for c in m.tool_calls %}"
    '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}"
)
END = "[end]{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
# Calls and results aside, the user and the assistant take turns.
ALTERNATING = (
    LISTED + "{% for m in messages | rejectattr('tool_calls') if m.role != 'tool' %}"
    "{{ raise_exception('turns') if (m.role == 'user') != (loop.index0 % 2 == 0) }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.tool_calls %}" + CALLS + "{% else %}{{ m.content }}{% endif %}" + END
)
TEXT_OR_THOUGHT = (
    LISTED + "{% for m in messages %}[{{ m.role }}]"
    "{{ raise_exception('both') if m.tool_calls and m.content and m.thinking }}"
    "{{ m.thinking }}{{ m.content }}{% if m.tool_calls %}" + CALLS + "{% endif %}" + END
)


async def rendered(source, messages, tools=TOOLS):
    template = ChatTemplate({"default": source}, {})
    return (await template.prompt(messages, read_options({"tools": tools}), False, 999, 9999)).text


def agents_history(draw):
    """Each text is a word of its own."""
    words = (f"w{number}." for number in range(99))
    messages = [{"role": "user", "content": next(words)}]
    for _ in range(draw.randint(1, 5)):
        call = {"id": "1", "function": {"name": "time", "arguments": "{}"}}
        text = draw.choice([None, next(words)])
        messages += [
            {"role": "assistant", "content": text, "reasoning": "hm", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": next(words)},
        ]
        for role in draw.choice([[], ["user"], ["assistant", "user"]]):
            messages.append({"role": role, "content": next(words)})
    return messages


@pytest.mark.parametrize("source", [ALTERNATING, TEXT_OR_THOUGHT], ids=["turns", "thought"])
@pytest.mark.parametrize("seed", range(15))
async def test_every_text_and_call_of_an_agents_history_is_shown_once(source, seed):
    messages = agents_history(random.Random(seed))
    text = await rendered(source, messages)
    assert all(text.count(each["content"]) == 1 for each in messages if each["content"])
    assert text.count("<tool_call>") == sum("tool_calls" in each for each in messages)


async def test_a_tool_may_leave_out_what_its_template_reads():
    source = (
        "{% for t in tools or [] %}{{ t.function.name + ':' + t.function.description }}"
        "{% for name, p in t.function.parameters.properties.items() %}"
        "({{ name + ' ' + (p.type or 'any') + p.description }}"
        "{{ p.additionalProperties.type if p.type == 'object' }}){% endfor %};{% endfor %}"
    ) + TEXT_OR_THOUGHT.removeprefix(LISTED)
    optional = {"properties": {"a": {"type": ["string", "null"]}, "b": {"type": "object"}}}
    functions = {"name": "f"}, {"name": "g", "parameters": optional}
    tools = [{"type": "function", "function": function} for function in functions]
    text = await rendered(source, [{"role": "user", "content": "hi"}], tools)
    assert text.startswith("f:;g:(a any)(b object);")
