"""Reads arguments that are written as keys and values, and gives them as a JSON object.

Each reader returns whether the arguments were closed. If not, their JSON is left open too.
"""

import re

from hocket.chat.formats import CallFormat, Literals, Tags
from hocket.chat.lexer import Lexer, Reading
from hocket.chat.parameters import Parameter, Parameters
from hocket.chat.phrases import AHEAD, END, Found, Phrases, phrases
from hocket.chat.values import ESCAPE, LONGEST_ESCAPE, STRING, Emit, Value, quoted, unescaped

CDATA = "<![CDATA["
END_CDATA = "]]>"
_JSON = Parameter(is_json=True)
_NO_SIGNS = re.compile(r"""[^"'<,()\[\]{}\\]*""")


class TagReader:
    def __init__(self, lexer: Lexer, calls: CallFormat, tags: Tags) -> None:
        self._lexer = lexer
        self._tags = tags
        own = [opener for opener in (tags.opener, tags.other_opener) if opener]
        openers = [*own, *(tags.separator + opener for opener in own)]
        self._openers = phrases(*openers)
        self._endings = phrases(calls.call_end, *calls.endings)
        # A value may have its own closer in it, so that counts only before more of the format.
        following = [*openers, calls.call_end, *calls.endings]
        self._closers = phrases(
            *(f"{tags.closer}{AHEAD} {each}" for each in following if each.strip()),
            tags.closer + END,
            # A model may forget the last value's closer.
            *([f"{AHEAD} {calls.call_end}{END}"] if calls.call_end.strip() else []),
        )
        self._lead = tags.opener[len(tags.opener.rstrip()) :]
        self._trail = tags.closer.removesuffix(tags.closer.lstrip())

    def read(self, parameters: Parameters, emit: Emit) -> Reading[bool]:
        lexer = self._lexer
        tags = self._tags
        emit("{")
        comma = ""
        yield from lexer.take_space()
        while found := (yield from lexer.match(self._openers)):
            lexer.drop(found.length)
            emit(f"{comma}{quoted(found.word)}: ")
            comma = ", "
            if tags.other_opener:
                parameter = _JSON if found.phrase.endswith(tags.other_opener) else STRING
            else:
                parameter = parameters.of(found.word)
            value = Value(parameter, emit)
            is_whole = yield from self._value(value)
            value.end(is_whole)
            if not is_whole:
                return False
            yield from lexer.take_space()
        if not (yield from lexer.match(self._endings)):
            return False
        emit("}")
        return True

    def _value(self, value: Value) -> Reading[bool]:
        lexer = self._lexer
        yield from lexer.take_if(self._lead)
        if self._tags.has_cdata and (yield from lexer.take_if(CDATA)):
            lexer.release()
            yield from _take_up_to(lexer, phrases(END_CDATA), value.add)
        lexer.release()
        held = ""  # may be the white space that the closer begins with
        while (yield from lexer.peek()):
            if found := (yield from lexer.take_text(self._closers)):
                value.add(held.removesuffix(self._trail))
                lexer.drop(found.length)
                return True
            text = held + lexer.release().text
            certain = max(len(text.rstrip()), len(text) - len(self._trail))
            value.add(text[:certain])
            held = text[certain:]
        value.add(held)
        return False


class LiteralReader:
    def __init__(self, lexer: Lexer, literals: Literals) -> None:
        self._lexer = lexer
        self._literals = literals
        key = literals.key + literals.equals
        self._key = phrases(key)
        self._following = (f", {key}", literals.closer, f", {literals.closer}")
        self._value_ends = phrases(*self._following)
        self._quotes = tuple(dict.fromkeys(['"""', "'''", literals.quote, '"', "'"]))

    def read(self, parameters: Parameters, emit: Emit) -> Reading[bool]:
        lexer = self._lexer
        yield from lexer.take_space()
        lexer.drop(len(self._literals.opener))
        emit("{")
        comma = ""
        yield from lexer.take_space()
        while found := (yield from lexer.match(self._key)):
            key = yield from self._take_key(found, parameters)
            yield from lexer.take_space()
            lexer.release()
            emit(f"{comma}{quoted(key)}: ")
            comma = ", "
            if not (yield from self._value(parameters.of(key).types, emit)):
                return False
            yield from lexer.take_space()
            yield from lexer.take_if(",")
            yield from lexer.take_space()
        if not (yield from lexer.take_if(self._literals.closer)):
            return False
        lexer.release()
        emit("}")
        return True

    def _take_key(self, found: Found, parameters: Parameters) -> Reading[str]:
        """Only the schema shows that a key goes on after a colon, as `dc:title` does."""
        equals = self._literals.equals
        start = found.word + equals
        for key in parameters.keys:
            if key.startswith(start) and (yield from self._lexer.take_if(key + equals)):
                return key
        self._lexer.take(found.length)
        return found.word

    def _value(self, types: frozenset[str], emit: Emit) -> Reading[bool]:
        """Quotes make a string, unless the schema allows none: some templates quote numbers."""
        if quote := (yield from self._take_quote()):
            self._lexer.release()
            value = Value(STRING if "string" in types or not types else Parameter(types), emit)
            is_whole = yield from self._string(quote, value)
        else:
            value = Value(Parameter(types | {"null"}), emit, self._literals.quote)
            is_whole = yield from self._take_unquoted()
            value.add(self._lexer.release().text.rstrip())
        value.end(is_whole)
        return is_whole

    def _take_quote(self) -> Reading[str]:
        for quote in self._quotes:
            if (yield from self._lexer.take_if(quote)):
                return quote
        return ""

    def _string(self, quote: str, value: Value) -> Reading[bool]:
        """Some templates escape nothing, so a quote closes only before the next key or the end."""
        lexer = self._lexer
        if quote[0] not in "\"'":
            return (yield from _take_up_to(lexer, phrases(quote), value.add))
        stops = phrases("\\", *(f"{quote}{AHEAD} {each}" for each in (*self._following, END)))
        while (yield from lexer.peek()):
            found = yield from lexer.take_text(stops)
            if found is None:
                value.add(lexer.release().text)
            elif found.phrase != "\\":
                lexer.drop(found.length)
                return True
            else:
                escape = ESCAPE.match((yield from lexer.peek(LONGEST_ESCAPE)))
                value.add(unescaped(escape) if escape else "\\")
                lexer.drop(escape.end() if escape else 1)
        return False

    def _take_unquoted(self) -> Reading[bool]:
        lexer = self._lexer
        depth = 0
        is_in_word = False
        quote = ""
        while sign := (yield from lexer.peek()):
            if run := lexer.take_run(_NO_SIGNS):
                is_in_word = run[-1].isalnum() and self._literals.has_tag_quotes
                continue
            if quote:
                if (yield from lexer.take_if(quote)):
                    quote = ""
                elif lexer.take() == "\\" and quote[0] in "\"'" and (yield from lexer.peek()):
                    lexer.take()
            elif not depth and (yield from lexer.match(self._value_ends)):
                return True
            elif is_in_word and sign == "'":  # an apostrophe, in a key that has no quotes
                lexer.take()
            elif not (depth and (quote := (yield from self._take_quote()))):
                lexer.take()
                depth = max(depth + (sign in "([{") - (sign in ")]}"), 0)
            is_in_word = False
        return False


def _take_up_to(lexer: Lexer, end: Phrases, emit: Emit) -> Reading[bool]:
    while (yield from lexer.peek()):
        if found := (yield from lexer.take_text(end)):
            lexer.drop(found.length)
            return True
        emit(lexer.release().text)
    return False
