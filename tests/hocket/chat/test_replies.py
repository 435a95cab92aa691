"""A reply is parted the same way wherever its text is cut."""

import random
from itertools import pairwise

import pytest

from hocket.chat.known import HERMES, LLAMA
from hocket.chat.replies import ReplyForm, ReplyParser

QWEN = ReplyForm(may_think=True, calls=HERMES, names=frozenset("fg"))
LLAMA3 = ReplyForm(calls=LLAMA, names=frozenset("fg"))
TRICKY = r'{"a": "}</tool_call>\"\\", "b": {"c": [{}]}}'
RAW = '{"a": "b\n\t\x00<tool_call>\n{}\n</tool_call>\n", "c": "<\n</tool_call>"}'
ODD = '{"a":1e400,"a":1.10,"b":%s,"c":"é\\ud83d"}' % ("9" * 30)


def marked(body):
    return f"<tool_call>\n{body}\n</tool_call>"


F, G = marked(f'{{"name": "f", "arguments": {TRICKY}}}'), marked('{"name":"g","arguments":{}}')
CASES = [
    (ReplyForm(), f" <think>a</think> {G} ", "", None, []),
    (QWEN, " a < b <think> <tool \n", "", None, []),
    (QWEN, "<think>\na\n\nb\n</think>\n\n c", "a\n\nb", " c", []),
    (QWEN, f"<think>\n{G} </thi", f"{G} </thi", "", []),
    (QWEN, "<thi", "", None, []),
    (ReplyForm(is_thinking=True), "a</think>b", "a", "b", []),
    (QWEN, f"<think>\n\n</think>\n\nSo:\n{F}\n{G}", "", "So:", [("f", TRICKY), ("g", "{}")]),
    (QWEN, marked('{"arguments": {"a": 1}, "name": "f"}'), "", "", [("f", '{"a": 1}')]),
    (QWEN, marked('{"name": "f"}') + "Done", "", "Done", [("f", "{}")]),
    (QWEN, marked('{"name": "h", "arguments": "{}"}'), "", "", [("h", "{}")]),
    (QWEN, marked("junk"), "", None, []),
    (QWEN, marked('{"no": "name"}'), "", None, []),
    (QWEN, '<tool_call>{"na', "", None, []),
    (QWEN, '<tool_call>{"name": "f", "arguments": {"a', "", "", [("f", '{"a')]),
    (ReplyForm(calls=HERMES, one_call=True), f"{G}\n{F}", "", "", [("g", "{}")]),
    (ReplyForm(calls=HERMES, one_call=True), f"{G}\n{F}\nDone", "", "Done", [("g", "{}")]),
    (ReplyForm(calls=HERMES, parallel=False), f"{G}\n{F}", "", F, [("g", "{}")]),
    (LLAMA3, f'{{"name": "f", "parameters": {TRICKY}}}', "", "", [("f", TRICKY)]),
    (LLAMA3, '<|python_tag|>{"name": "f", "parameters": {}}; {"name": "g", "parameters": null}',
        "", "", [("f", "{}"), ("g", "{}")]),
    (LLAMA3, '{"type": "function", "name": "g", "parameters": {}}', "", "", [("g", "{}")]),
    (LLAMA3, '{"name": "Ada", "parameters": {}}', "", None, []),
    (LLAMA3, 'Try {"name": "f", "parameters": {}}', "", None, []),
    (LLAMA3, '{"name": "f", "zone": 1}', "", None, []),
    (QWEN, "<think>a</think>\n\n\nb", "a", "\nb", []),
    (QWEN, marked('{"name": "g", "arguments": null}'), "", "", [("g", "{}")]),
    (QWEN, G.replace("{}}", '{"a": {1}') + G, "", "", [("g", '{"a": {1}\n'), ("g", "{}")]),
    (QWEN, G.replace("{}", '{"a": "b"c"}') + G, "", "", [("g", '{"a": "b"c"}}\n'), ("g", "{}")]),
    (QWEN, G.removesuffix("</tool_call>") + G, "", "", [("g", "{}")] * 2),
    (QWEN, (G + G).replace("</tool_call><tool_call>", ""), "", "", [("g", "{}")] * 2),
    (LLAMA3, "{ is a brace", "", None, []),
    (QWEN, G.replace("{}", RAW) + "\nDone", "", "Done", [("g", RAW)]),
    (QWEN, marked(f'{{"arguments": {ODD}, "name": "f"}}'), "", "", [("f", ODD)]),
    (QWEN, f"One\n{G}\ntwo {G} three\n", "", "One\n\ntwo  three\n", [("g", "{}")] * 2),
    (QWEN, f"{G}\n<think>a</think>b", "a", "b", [("g", "{}")]),
    (QWEN, marked('{"name": "f", "city": "Oslo"}'), "", None, []),
    (QWEN, G.replace("{}", '{}, "id": 7'), "", ', "id": 7}', [("g", "{}")]),
    (QWEN, marked('{"id": 7, "name": "f", "arguments": []}'), "", '"id": 7', [("f", "[]")]),
    (QWEN, marked(r'{"name": "\ud83d", "arguments": {}}'), "", None, []),
    (QWEN, G.replace("{}", r'"\ud83d"'), "", "", [("g", r'"\ud83d"')]),
    (QWEN, G.replace("}}", "}}}"), "", "}", [("g", "{}")]),
    (LLAMA3, '{"name": "f", "parameters": {}}; and so', "", "; and so", [("f", "{}")]),
]  # fmt: skip


@pytest.mark.parametrize(("form", "text", "thinking", "answer", "calls"), CASES)
def test_every_cut_gives_the_same_parts(form, text, thinking, answer, calls):
    draw, places = random.Random(0), range(len(text) + 1)
    for cuts in [
        [],
        places,
        *([at] for at in places),
        *(draw.sample(places, 4) for _ in range(20)),
    ]:
        parser, edges = ReplyParser(form), [0, *sorted(cuts), len(text)]
        pieces = [parser.push(text[a:b], False) for a, b in pairwise(edges)]
        pieces.append(parser.push("", True))
        found = {}
        for call in [call for piece in pieces for call in piece.calls]:
            assert (call.name is None) == (call.index in found)
            name, arguments = found.get(call.index, (call.name, ""))
            found[call.index] = name, arguments + call.arguments
        assert "".join(piece.thinking for piece in pieces) == thinking
        assert "".join(piece.answer for piece in pieces) == (text if answer is None else answer)
        assert list(found.values()) == calls


def test_arguments_stream_before_the_call_is_whole():
    parser = ReplyParser(QWEN)
    (call,) = parser.push('<tool_call>\n{"name": "f", "arguments": {"a', False).calls
    assert (call.name, call.arguments, parser.called) == ("f", '{"a', False)
    assert parser.push('": 1}', False).calls[0].arguments == '": 1}' and parser.called
