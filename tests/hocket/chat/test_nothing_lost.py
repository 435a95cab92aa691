"""Whatever a model writes arrives, the same wherever it is cut, and at a linear cost."""

import random
import re
from collections import Counter
from itertools import count

import pytest

from hocket.chat.formats import ARGUMENTS
from hocket.chat.known import HERMES, LLAMA
from hocket.chat.lexer import Lexer
from hocket.chat.replies import ReplyForm
from tests.support.formats import parse

# The format has none of these characters, so not one may go missing.
PAYLOAD = re.compile(r"[A-Z0-9é你\x00]")
VALUES = [
    *("1E400", "-0.10", "9" * 40, "[[], {}]", "null", '"é你"', r'"\\"', r'"\"}"'),
    *('"A\nB\t\x00"', '"</tool_call>"', '"<tool_call>{"', '"}\n</tool_call>\nA"', '"</think>"'),
]
NOISE = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<tool_", "<"),
    *('"name"', '"arguments"', '"parameters"', '"F"', "null", "X", "7", *'{}[]":,;\\\n '),
]


def write_call(draw, calls, word, values):
    name = draw.choice(["F", "G", word])
    members = (f'"{word}":{draw.choice(values)}' for _ in range(draw.randrange(3)))
    arguments = "{" + ", ".join(members) + "}"
    parts = [f'"name": "{name}"', f'"{calls.body.key_of(ARGUMENTS)}": {arguments}']
    draw.shuffle(parts)
    space = draw.choice(["", "\n"])
    return f"{calls.opener.strip()}{space}{{{', '.join(parts)}}}{space}{calls.call_end.strip()}", (
        name,
        arguments,
    )


def test_sound_calls_arrive_as_written_among_text_and_thought():
    draw = random.Random(0)
    words = (f"W{number}" for number in count())
    for _ in range(400):
        parallel = draw.random() > 0.3
        form = ReplyForm(True, False, HERMES, frozenset("FG"), parallel=parallel)
        text = thinking = answer = ""
        calls = []
        for kind in draw.choices(["text", "call", "thought"], k=draw.randrange(6)):
            word = next(words)
            written, call = write_call(draw, HERMES, word, VALUES[:-1])
            if kind == "thought" and not (thinking or answer):
                thinking = draw.choice([word, f"{word} {written}"])
                text += f"<think>\n{thinking}\n</think>\n\n"
            elif kind == "call" and (parallel or not calls):
                calls.append(call)
                text += written + "\n"
            else:
                answer += written if kind == "call" else word
                text += (written if kind == "call" else word) + "\n"
        found = parse(form, text, draw.choices(range(len(text) + 1), k=draw.randrange(40)))
        assert (found.thinking, found.calls, found.called) == (thinking, calls, bool(calls))
        assert "".join(found.answer.split()) == "".join(answer.split())


def test_a_damaged_reply_loses_nothing_wherever_it_is_cut():
    draw = random.Random(1)
    seen = Counter()
    for number in range(2000):
        calls = draw.choice([HERMES, HERMES, LLAMA])
        thinks = draw.random() < 0.7
        opened = thinks and draw.random() < 0.1
        form = ReplyForm(thinks, opened, calls, frozenset("FG"), parallel=draw.random() > 0.3)
        choices = [
            *(write_call(draw, calls, f"W{number}", VALUES)[0] for _ in range(3)),
            *("<think>T</think>", "<think>T", "SO ", "\n"),
        ]
        text = "".join(draw.choices(choices, k=draw.randint(1, 4)))
        for _ in range(draw.randrange(4)):
            at = draw.randint(0, len(text))
            text = text[:at] + draw.choice(["", *NOISE]) + text[at + draw.randrange(3) :]
        if draw.random() < 0.6:
            text = text[: draw.randint(0, len(text))]

        found = parse(form, text)
        places = range(len(text) + 1)
        assert parse(form, text, places) == found, text
        assert parse(form, text, draw.choices(places, k=5)) == found, text
        arrived = found.thinking + found.answer + "".join(map("".join, found.calls))
        assert Counter(PAYLOAD.findall(arrived)) == Counter(PAYLOAD.findall(text)), text
        if not (found.calls or "<think>" in text or opened):
            assert found.answer == text
        if found.called:
            assert all(own.endswith("}") for _, own in found.calls if own.startswith("{")), text
        seen.update(whole=found.called, open=bool(found.calls) and not found.called)
        seen.update(several=len(found.calls) > 1, mixed=bool(found.calls and found.answer))
    assert min(seen.values()) > 25, seen


@pytest.mark.parametrize("calls", [HERMES, LLAMA])
def test_a_call_that_is_cut_short_does_not_count_as_made(calls):
    head = f'{calls.opener}{{"name": "F", "{calls.body.key_of(ARGUMENTS)}": '
    text = head + '{"A": "}\n", "B": {}}'
    form = ReplyForm(calls=calls, names=frozenset("F"))
    assert parse(form, text).called
    for end in range(len(text)):
        found = parse(form, text[:end])
        assert not found.called
        assert found.answer == text[:end] or found.calls == [("F", text[len(head) : end])]


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ('<tool_call>{"arguments": {"a": "', "word "),
        ('<tool_call>{"name": "F", "arguments": {}', ', "a": 1'),
        ("<tool_call>{", '"a": [], '),
        ("<tool_call>", " "),
        ("", "<tool_call>{"),
        ("", '<tool_call>{"arguments": ['),
        ("", '<tool_call>{"name": "F"}'),
        ("<think>", "\n "),
        ("a", " "),
        ("", "<"),
    ],
)
def test_no_character_is_read_more_than_a_few_times(monkeypatch, start, repeated):
    read = []
    feed = Lexer.feed
    since = Lexer.since

    def counted_feed(lexer, text, last):
        read.append(len(lexer._text) - lexer._at + len(text))
        feed(lexer, text, last)

    def counted_since(lexer, mark):
        span = since(lexer, mark)
        read.append(len(span.text))
        return span

    monkeypatch.setattr(Lexer, "feed", counted_feed)
    monkeypatch.setattr(Lexer, "since", counted_since)
    text = start + repeated * 500
    parse(ReplyForm(may_think=True, calls=HERMES), text, range(0, len(text), 4))
    assert len(text) <= sum(read) <= 6 * len(text)
