"""Reads a format of calls off the text that a template writes for known ones.

Known names, keys and values are found in that text, and what stands between them is the format.
The result is only a candidate until it has parsed other calls back (see proof.py).
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hocket.chat.formats import (
    ARGUMENTS,
    CallFormat,
    JsonArguments,
    JsonCall,
    Literals,
    Tags,
)
from hocket.chat.known import with_llamas_tags, without_wrapper
from hocket.chat.pairs import CDATA
from hocket.chat.phrases import ID, INDEX, KEY, NAME, common_end, common_start, is_tagged

Call = tuple[str, dict[str, Any]]  # a name and arguments
Write = Callable[[list[Call]], str]  # only what the model would write; empty if that is unknown

NAMES = ("find_way", "book_room")
IDS = ("a7Kq2xW9b", "c4Zt8mP3d")  # Some templates insist on nine letters and digits.
# Its keys are in order, since some templates sort them.
SAMPLE = {"origin": "quayside", "place": "harbour", "stops": 7301}
_VALUES = re.compile("(.*?)".join(["", *map(str, sum(SAMPLE.items(), ())), ""]), re.DOTALL)
_NUMBER = re.compile(r"(?<![0-9A-Za-z])[01](?![0-9A-Za-z])")

_Body = JsonCall | JsonArguments | Tags | Literals


def derive(write: Write) -> CallFormat | None:
    first = _split(write([(NAMES[0], SAMPLE)]), NAMES[0], write)
    if first is None:
        return None
    before, body, after = first
    calls = CallFormat(_slotted(before), body, _slotted(after))
    two = write([(NAMES[0], SAMPLE), (NAMES[1], SAMPLE)])
    if (head := _split(two, NAMES[0], write)) and (tail := _split(head[2], NAMES[1], write)):
        between = _slotted(tail[0])
        last = _slotted(tail[2])
        call_end = common_start(between, last).rstrip("<").rstrip()
        call_end = call_end.removesuffix("</").rstrip()
        calls = replace(
            calls,
            call_end=call_end,
            separator=between.removeprefix(call_end),
            closer=last.removeprefix(call_end),
        )
    return without_wrapper(calls) if isinstance(body, Tags) else with_llamas_tags(calls)


def opener_in(text: str, write: Write) -> str:
    """What stands before the first call's body."""
    found = _split(text, NAMES[0], write)
    return _slotted(found[0]) if found else ""


def _slotted(text: str) -> str:
    text = re.sub("|".join(NAMES), NAME, text)
    text = re.sub("|".join(IDS), ID, text)
    return _NUMBER.sub(INDEX, text).replace(f"{NAME}:{ID}", f"{NAME}:{INDEX}")


def _split(text: str, name: str, write: Write) -> tuple[str, _Body, str] | None:
    """The text before the first call's body, its kind, and the text after it."""
    values = _VALUES.match(text)
    if name not in text or values is None:
        return None
    objects = _objects(text, values.end(1))
    if objects and objects[0][2] == SAMPLE:
        start, end, _ = objects[0]
        for outer_start, outer_end, outer in objects[1:2]:
            if name in outer.values() and SAMPLE in outer.values():
                layout = text[outer_start:start] + ARGUMENTS + text[end:outer_end]
                return text[:outer_start], JsonCall(_slotted(layout)), text[outer_end:]
        return text[:start], JsonArguments(), text[end:]
    before, equals, between, _, _, other_equals = values.groups()[:6]
    after = text[values.end() :]
    if closer := {"(": ")", "{": "}"}.get(before[-1:]):
        quote = equals[1:].strip() or '"'
        body = Literals(before[-1], closer, equals[:1], between.removeprefix(quote), quote)
        return before[:-1], body, after.partition(closer)[2]
    closer = common_start(between, after).removesuffix("</").rstrip("<").rstrip()
    if not is_tagged(closer):
        return None
    opener = common_end(before, between.removeprefix(closer))
    tags = Tags(
        opener + KEY + equals,
        closer,
        "" if other_equals == equals else opener + KEY + other_equals,
        between.removeprefix(closer).removesuffix(opener),
        has_cdata=CDATA in write([(name, {"place": "<\n&"})]),
    )
    return before.removesuffix(opener), tags, after.removeprefix(closer)


def _objects(text: str, inside: int) -> list[tuple[int, int, dict[str, Any]]]:
    """The JSON objects around a place, from the innermost, each with its start and its end."""
    found = []
    for start in reversed(range(inside)):
        if text[start] == "{":
            with suppress(ValueError):
                value, end = json.JSONDecoder().raw_decode(text, start)
                if end > inside:
                    found.append((start, end, value))
    return found
