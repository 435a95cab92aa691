"""Reads the JSON of a call, valid or not, and leaves its arguments as they were written."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass, field

from hocket.chat.formats import ARGUMENTS, CallFormat, JsonCall
from hocket.chat.lexer import Lexer, Reading, Span
from hocket.chat.phrases import NAME, TAG
from hocket.chat.values import Emit

_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up
_CLOSING = {"{": "}", "[": "]"}
_NO_SIGNS = re.compile(r'[^<{}\[\]",\\\n]*')
_LAST_MEMBERS = re.compile(r'\s*+,\s*+"([^"]*)"\s*:\s*("[^"]*"|\d+)')
_LAST_BRACE = re.compile(r"\s*+,?\s*+\}?")


@dataclass
class Head:
    """A call's object, up to where it is certain to be a call."""

    name: str = ""
    arguments: str | None = None  # None if they are an object that is still to be read
    others: list[Span] = field(default_factory=list)  # members that a call has no place for


class JsonReader:
    def __init__(self, lexer: Lexer, calls: CallFormat) -> None:
        self._lexer = lexer
        self._openers = TAG.findall(calls.opener)[:1]
        self._closers = calls.endings
        self._tags = (*self._openers, *self._closers)
        self._object = calls.body if isinstance(calls.body, JsonCall) else JsonCall()

    def head(self, names: Container[str] | None) -> Reading[Head | None]:
        """Only `names` make a call of an object that no tag marks: it may be an answer in JSON."""
        lexer = self._lexer
        name_key = self._object.key_of(f'"{NAME}"')
        argument_keys = (self._object.key_of(ARGUMENTS), *_ARGUMENT_KEYS)
        head = Head()
        yield from lexer.take_space()
        lexer.take()  # the brace
        while (yield from lexer.take_space()) == '"':
            member = lexer.mark()
            key = _string((yield from self._value_text()))
            yield from lexer.take_space()
            if key is None or not (yield from lexer.take_if(":")):
                return None
            following = yield from lexer.take_space()
            is_arguments = key in argument_keys and head.arguments is None
            if is_arguments and head.name and following == "{":
                return head
            value = yield from self._value_text()
            if not value:
                return None
            if is_arguments:
                head.arguments = _arguments(value)
            elif key == name_key and not head.name:
                head.name = _string(value) or ""
                if not head.name or (names is not None and head.name not in names):
                    return None
            elif not self._is_idle(key, value):
                if names is not None:
                    return None
                head.others.append(lexer.since(member))
            if head.name and head.arguments is not None:
                return head
            yield from lexer.take_space()
            if not (yield from lexer.take_if(",")):
                break
        # A name alone is a call. Beside other members, those may be meant as its arguments.
        if names is None and head.name and not head.others and (yield from lexer.peek()) == "}":
            return Head(head.name, "{}")
        return None

    def rest(self) -> Reading[Span | None]:
        """Takes the object's end, after its name and arguments. Returns it if it says anything."""
        yield from self.value(opened="{")
        end = self._lexer.release()
        at = 0
        while (member := _LAST_MEMBERS.match(end.text, at)) and self._is_idle(*member.groups()):
            at = member.end()
        return None if _LAST_BRACE.fullmatch(end.text, at) else end

    def value(self, opened: str = "", emit: Emit | None = None) -> Reading[bool]:
        """Takes one value, or the rest of an `opened` one. True if it closes.

        A string may have raw line breaks and markers in it. But a stray quote would then hide
        the closer, so one that has the last line of a call to itself still counts.
        """
        lexer = self._lexer
        first = opened or (yield from lexer.peek())
        closing = _CLOSING.get(first)
        depth = len(opened)
        quoted = False
        escaped = False
        quotes_a_call = False
        previous = ""
        while sign := (yield from lexer.peek()):
            lexeme = lexer.take_run(_NO_SIGNS)
            if not lexeme:
                lexeme = (yield from self._tag(sign)) or sign
                if not quoted and lexeme in self._tags:
                    return False
                if not (quoted or closing) and lexeme in (",", "}"):
                    return True
                lexer.take(len(lexeme))
            quotes_a_call |= lexeme in self._openers
            if emit:
                if lexeme in self._closers and previous == "\n" and not quotes_a_call:
                    following = yield from lexer.take_space()
                    if not following or (yield from self._tag(following)) in self._openers:
                        lexer.release()
                        return False
                emit(lexer.release().text)
            previous = lexeme
            if escaped:
                escaped = False
            elif lexeme == '"':
                quoted = not quoted
                if not quoted and first == '"':
                    return True
            elif quoted:
                escaped = lexeme == "\\"
            elif closing and lexeme in (first, closing):
                depth += 1 if lexeme == first else -1
                if not depth:
                    return True
        return False

    def _tag(self, sign: str) -> Reading[str]:
        for tag in self._tags:
            if tag[0] == sign and (yield from self._lexer.is_next(tag)):
                return tag
        return ""

    def _value_text(self) -> Reading[str]:
        """Empty if it is left open."""
        start = self._lexer.mark()
        whole = yield from self.value()
        return self._lexer.since(start).text.rstrip() if whole else ""

    def _is_idle(self, key: str, value: str) -> bool:
        """Every call that is returned has that type, and an id of its own."""
        own = self._object.members.get(key)
        is_formats = own is not None and own not in (ARGUMENTS, f'"{NAME}"')
        return is_formats or (key, value) == ("type", '"function"')


def _string(value: str) -> str | None:
    """What a JSON string says. None for other values, and for half a surrogate pair."""
    if not value.startswith('"'):
        return None
    try:
        text: str = json.loads(value, strict=False)
        text.encode()
    except ValueError:
        return None
    return text


def _arguments(value: str) -> str:
    """Some models put them in a string, as the API does."""
    if value in ("null", '""'):
        return "{}"
    return _string(value) or value
