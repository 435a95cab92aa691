"""Small chat templates, one for each way of writing a call, and helpers that read a reply."""

# ruff: noqa: RUF001 (DeepSeek's tokens have a full-width bar)

import json
from itertools import pairwise
from types import SimpleNamespace

from hocket.chat.phrases import TAG
from hocket.chat.replies import ReplyParser
from hocket.chat.template import ChatTemplate
from hocket.chat.tools import read_options

USER = {"role": "user", "content": "hi"}
NAME = "{{ c.function.name }}"
JSON = "{{ c.function.arguments | tojson }}"
_TEXT = "{{ v if v is string else v | tojson }}"
_COMMA = "{{ ', ' if not loop.last }}"
_QUOTING = (
    "{% macro lit(v) %}{% if v is string %}<q|>{{ v }}<q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, w in v | dictsort %}{{ k }}:{{ lit(w) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for w in v %}{{ lit(w) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _pairs(pair):
    return "{% for k, v in c.function.arguments.items() %}" + pair + "{% endfor %}"


def source(call, before="", after="", end="<|done|>", thought="", prompt=""):
    return (
        "{% for t in tools or [] %}(tool {{ t.function.name }}){% endfor %}"
        "{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.role == 'tool' %}{{ m.name }} {{ m.tool_call_id }}: {% endif %}"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{{{{ m.content }}}}"
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{call}{{% endfor %}}"
        f"{after}{end}"
        "{% else %}<|done|>{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}<|assistant|>{prompt}{{% endif %}}"
    )


_OBJECT = f'{{"name": "{NAME}", "arguments": {JSON}}}'
_NINE = "{{ raise_exception('bad id') if c.id | length != 9 }}"
SOURCES = {
    "object between tags": source(f"<use>\n{_OBJECT}\n</use>"),
    "bare object": source(_OBJECT + "{{ '; ' if not loop.last }}", end="<|wait|>"),
    "array with ids": source(
        f'{_NINE}{{"ref": "{{{{ c.id }}}}", "tool": "{NAME}", "input": {JSON}}}{_COMMA}',
        "[USE][",
        "]",
    ),
    "name as a key": source(f'{{"{NAME}": {JSON}}}{_COMMA}', "<|use|>[", "]<|used|>"),
    "name, id and JSON": source(f"{_NINE}[USE]{NAME}[REF]{{{{ c.id }}}}[WITH]{JSON}"),
    "name in a tag": source(f"<run={NAME}>{JSON}</run>", end="<|wait|>"),
    "name in its id": source(f"<|one|>{{{{ c.id }}}}<|with|>{JSON}<|ran|>", "<|all|>", "<|over|>"),
    "fenced text": source(
        f"<|one|>{NAME}\n```json\n{{{{ '' + c.function.arguments }}}}\n```<|ran|>",
        "<|all|>",
        "<|over|>",
    ),
    "tags on lines": source(
        f"<use>\n<run={NAME}>\n"
        + _pairs(f"<arg={{{{ k }}}}>\n{_TEXT}{{{{ '\\n' }}}}</arg>\n")
        + "</run>\n</use>"
    ),
    "tags around keys": source(f"<use>{NAME}" + _pairs("<k>{{ k }}</k><v>{{ v }}</v>") + "</use>"),
    "tags with types": source(
        f'<｜X｜run name="{NAME}">\n'
        + _pairs(f'<｜X｜arg name="{{{{ k }}}}" text="{{{{ v is string }}}}">{_TEXT}</｜X｜arg>\n')
        + "</｜X｜run>\n",
        "<｜X｜all>\n",
        "</｜X｜all>",
    ),
    "python": source(
        f"{NAME}(" + _pairs("{{ k }}={{ v | pprint }}" + _COMMA) + ")" + _COMMA, "[", "]"
    ),
    "python, all quoted": source(
        f"{NAME}(" + _pairs('{{ k }}="{{ v }}"' + _COMMA) + ")" + _COMMA, "<|use|>[", "]<|used|>"
    ),
    "quotes that are tags": _QUOTING
    + source(f"<|use>call:{NAME}{{{{ lit(c.function.arguments) }}}}<use|>"),
}
CHANNELS = (
    "{% for t in tools or [] %}(tool {{ t.function.name }}){% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}{% set c = m.tool_calls[0] %}"
    f" to=functions.{NAME}<|channel|>commentary json<|message|>{JSON}<|call|>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}<|return|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def tool(name, properties, **more):
    schema = {"type": "object", "properties": properties, **more}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def special_ids(text):
    """Every tag, numbered from just after the bytes."""
    tags = {tag for tag in TAG.findall(text) if "｜" not in tag} | {"｜X｜", "<|constrain|>"}
    return {tag: 256 + index for index, tag in enumerate(sorted(tags))}


def all_special(ids):
    return {"added": ids, "hidden": set(ids.values())}


async def prompted(text, messages=(USER,), settings=None, bound=False, **chat):
    template = ChatTemplate({"default": text}, {}, **(settings or {}))
    options = read_options(chat)
    return await template.prompt(list(messages), options, bound or options.must_call, 9000, 90_000)


def parse(form, text, cuts=()):
    parser = ReplyParser(form)
    edges = [0, *sorted(cuts), len(text)]
    pieces = [parser.push(text[start:end], False) for start, end in pairwise(edges)]
    pieces.append(parser.push("", True))
    calls = {}
    for call in [call for piece in pieces for call in piece.calls]:
        name, arguments = calls.get(call.index, (call.name, ""))
        calls[call.index] = (name, arguments + call.arguments)
    spans = [span for piece in pieces for span in piece.spans]
    assert all(text[span.start : span.end] == span.text for span in spans)
    assert all(earlier.end <= later.start for earlier, later in pairwise(spans))
    return SimpleNamespace(
        thinking="".join(piece.thinking for piece in pieces),
        answer="".join(piece.answer for piece in pieces),
        calls=list(calls.values()),
        called=parser.called,
    )


def read(form, text):
    """Its thought, answer and calls, which must be the same when it comes a character at a time."""
    found = parse(form, text)
    assert parse(form, text, range(len(text))) == found
    return found.thinking, found.answer, [(name, json.loads(own)) for name, own in found.calls]
