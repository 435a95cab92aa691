"""Says of each chat template in a folder whether Hocket reads its calls back.

    python scripts/survey_templates.py FOLDER

Each template renders calls that no proof has seen. What follows the prompt is then parsed whole,
a character at a time, and at random cuts, and the calls go back into a prompt with their results.
It exits with 1 if any template is misread.
"""

import argparse
import asyncio
import json
import random
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path
from typing import Any

from hocket.chat.jinja import Jinja
from hocket.chat.phrases import TAG, common_start
from hocket.chat.replies import ReplyForm, ReplyParser
from hocket.chat.template import ChatPrompt, ChatTemplate
from hocket.chat.tools import read_options
from hocket.runtime.errors import InvalidRequestError

Call = tuple[str, Any]

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
USER = {"role": "user", "content": "Plan my day."}
CALLS: list[Call] = [
    ("get_forecast", {"city": 'São "Paulo", {x}', "days": 3, "metric": False, "zip": "01310"}),
    ("save_note", {"lines": ["a", "b c"], "meta": {"n": -2.5}, "text": "if a < b:\n    go()"}),
]
_SCHEMAS: dict[type, dict[str, Any]] = {
    str: {"type": "string"},
    int: {"type": "integer"},
    bool: {"type": "boolean"},
    list: {"type": "array", "items": {"type": "string"}},
    dict: {"type": "object", "additionalProperties": {"type": "number"}},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {
                    key: _SCHEMAS[type(value)] | {"description": "A value."}
                    for key, value in arguments.items()
                },
                "required": list(arguments),
            },
        },
    }
    for name, arguments in CALLS
]


def survey(source: str) -> tuple[str, str]:
    """A verdict, and what explains it."""
    template = ChatTemplate({"default": source}, SPECIAL_TOKENS)
    jinja = Jinja(source, SPECIAL_TOKENS)
    renderings = _renderings(jinja, CALLS) or _renderings(jinja, CALLS[:1])
    try:
        prompt = _prompt(template, [USER])
    except InvalidRequestError as error:
        return "refused" if renderings else "renders no call", str(error)
    assert prompt.form.calls
    opener = repr(prompt.form.calls.opener)
    if not renderings:
        return "renders no call", f"takes {opener}"
    expected = [call for call in CALLS if call[0] in renderings[0]]
    faults = [_fault(prompt, jinja, rendering, expected) for rendering in renderings]
    if all(faults):
        return "misread", faults[0]
    if fault := _history_fault(template):
        return "misread", fault
    return "parsed", opener


def _prompt(template: ChatTemplate, messages: list[dict[str, Any]]) -> ChatPrompt:
    options = read_options({"tools": TOOLS})
    return asyncio.run(template.prompt(messages, options, False, 1 << 16, 1 << 20))


def _message(calls: list[Call], ids: Iterable[str], as_text: bool) -> dict[str, Any]:
    functions = [{"name": name, "arguments": json.dumps(a) if as_text else a} for name, a in calls]
    tool_calls = [
        {"id": id_, "type": "function", "function": function}
        for id_, function in zip(ids, functions, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}


def _renderings(jinja: Jinja, calls: list[Call]) -> list[str]:
    """What follows the question, for each shape of message in which the template shows a call."""
    named = [f"functions.{name}:{index}" for index, (name, _) in enumerate(calls)]
    texts = []
    for ids, content, as_text in product((["Ab3dEf6h1", "Ab3dEf6h2"], named), ("", None), (0, 1)):
        message = _message(calls, ids, bool(as_text)) | {"content": content}
        texts.append(jinja.render_with({}, [USER, message], TOOLS, False))
    turns = (text.rpartition(USER["content"])[2] for text in texts)
    return [turn for turn in turns if calls[0][0] in turn]


def _fault(prompt: ChatPrompt, jinja: Jinja, turn: str, expected: list[Call]) -> str:
    answer = {"role": "assistant", "content": "Done"}
    plain = jinja.render_with({}, [USER, answer], TOOLS, False).rpartition(USER["content"])[2]
    opening = prompt.text.rpartition(USER["content"])[2]
    form = prompt.form
    if not turn.startswith(opening):  # The template writes past turns in another way.
        opening = common_start(turn, plain)
        form = replace(form, is_thinking=form.thoughts.is_opened_by(opening))
    reply = turn.removeprefix(opening)
    draw = random.Random(0)
    places = range(len(reply))
    whole = _parsed(form, reply, [])
    for cuts in places, *(draw.sample(places, 8) for _ in range(8)):
        if _parsed(form, reply, cuts) != whole:
            return f"depends on the cuts: {reply!r}"
    calls, text = whole
    # No model writes what follows the end of its turn, so only the template's frame may be left.
    left = set(TAG.sub(" ", text).split()) - set(TAG.sub(" ", plain).split())
    return "" if calls == expected and not left else f"{reply!r} gave {calls} and {text!r}"


def _parsed(form: ReplyForm, reply: str, cuts: Iterable[int]) -> tuple[list[Call], str]:
    parser = ReplyParser(form)
    pieces = [parser.push(reply[a:b], False) for a, b in pairwise([0, *sorted(cuts), len(reply)])]
    pieces.append(parser.push("", True))
    found: dict[int, Call] = {}
    for call in (call for piece in pieces for call in piece.calls):
        name, arguments = found.get(call.index, (call.name or "", ""))
        found[call.index] = (name, arguments + call.arguments)
    text = "".join(piece.answer for piece in pieces)
    try:
        return [(name, json.loads(arguments)) for name, arguments in found.values()], text
    except ValueError:
        return list(found.values()), text


def _history_fault(template: ChatTemplate) -> str:
    ids = [f"call_{index:024}" for index in range(len(CALLS))]
    results = [{"role": "tool", "tool_call_id": id_, "content": f"r{id_[-3:]}"} for id_ in ids]
    try:
        text = _prompt(template, [USER, _message(CALLS, ids, True), *results]).text
    except InvalidRequestError as error:
        return f"past calls: {error}"
    missing = [word for word in ("01310", "-2.5", "r000", "r001") if word not in text]
    return f"past calls lack {missing}" if missing else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="has templates, as NAME.jinja")
    paths = sorted(parser.parse_args().folder.glob("*.jinja"))
    if not paths:
        parser.error("the folder has no .jinja file")
    verdicts: Counter[str] = Counter()
    for path in paths:
        verdict, why = survey(path.read_text("utf-8-sig"))
        verdicts[verdict] += 1
        print(f"{path.stem:<48} {verdict:<16} {why}")
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    sys.exit(verdicts["misread"] > 0)


if __name__ == "__main__":
    main()
