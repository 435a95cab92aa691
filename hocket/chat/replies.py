"""Parts a reply's text into thinking, answer and tool calls, however it is cut into pieces.

Only the format itself is dropped: its markers, the white space beside them, and the JSON around a
call's name and arguments. All else that is neither a thought nor a call is answer, as written.
"""

import json
import re
from dataclasses import dataclass, field

from hocket.chat.lexer import Lexer, Reading, Span
from hocket.chat.tools import ARGUMENT_KEYS, END_THINK, PYTHON_TAG, THINK, CallFormat

# After the arguments. Every call that is returned has that type.
_PLAIN_END = re.compile(r'\s*+(,\s*+("type"\s*:\s*"function"\s*)?)?\}?')
_CLOSING = {"{": "}", "[": "]"}


@dataclass(frozen=True)
class ReplyForm:
    """What a reply may have in it. By default it is all answer."""

    may_think: bool = False
    is_thinking: bool = False  # the prompt has opened the thought already
    calls: CallFormat | None = None
    names: frozenset[str] = frozenset()
    one_call: bool = False  # the caller wants the first call only
    parallel: bool = True  # if the template cannot take two calls back, a further one is answer
    shown_ids: frozenset[int] = frozenset()  # special tokens that the parser has to see
    stop_ids: frozenset[int] = frozenset()  # tokens that end a turn of calls


@dataclass
class CallPiece:
    index: int
    name: str | None  # on a call's first piece
    arguments: str = ""


@dataclass
class Piece:
    thinking: str
    spans: list[Span]  # of the answer, in order
    calls: list[CallPiece]

    @property
    def answer(self) -> str:
        return "".join(span.text for span in self.spans)


@dataclass
class _Head:
    """A call's object, up to where it is certain to be a call."""

    name: str | None = None
    arguments: str | None = None  # None if they are an object that is still to be read
    others: list[Span] = field(default_factory=list)  # members that a call has no place for


class ReplyParser:
    """Text is held back while it may be a marker, white space before one, or a call's start."""

    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        self._opener = form.calls.opener if form.calls else ""
        self._closer = form.calls.closer if form.calls else ""
        self._lexer = Lexer({THINK, END_THINK, PYTHON_TAG, self._opener, self._closer} - {""})
        self._reading: Reading[None] | None = self._reply()  # None once all the rest is answer
        self._may_think = form.may_think
        self._answered = False
        self._after_call = False  # no answer has come since the last call
        self._closer_due = False
        self._open: set[int] = set()  # calls whose arguments have not closed
        self._space: list[Span] = []  # answer only if more answer follows
        self.calls = 0
        # What the next piece will have.
        self._thinking: list[str] = []
        self._spans: list[Span] = []
        self._call_parts: dict[int, tuple[str | None, list[str]]] = {}

    @property
    def called(self) -> bool:
        """Whether there are calls, and none was left open."""
        return self.calls > 0 and not any(map(self._is_wanted, self._open))

    def push(self, text: str, last: bool) -> Piece:
        if self._reading is None:
            return Piece("", [self._lexer.rest(text)], [])
        self._lexer.feed(text, last)
        try:
            next(self._reading)
        except StopIteration:
            self._reading = None
            self._spans.append(self._lexer.rest())
        calls = [
            CallPiece(index, name, "".join(arguments))
            for index, (name, arguments) in self._call_parts.items()
            if self._is_wanted(index)
        ]
        piece = Piece("".join(self._thinking), self._spans, calls)
        self._thinking = []
        self._spans = []
        self._call_parts = {}
        return piece

    def _is_wanted(self, index: int) -> bool:
        return index == 0 or not self._form.one_call

    @property
    def _may_call(self) -> bool:
        form = self._form
        if form.calls is None or (self.calls and not (form.parallel or form.one_call)):
            return False
        return bool(self._opener) or not self._answered  # Only a marker can follow text.

    def _reply(self) -> Reading[None]:
        lexer = self._lexer
        if self._form.is_thinking:
            yield from self._thought()
        while self._may_think or self._may_call or self._after_call or self._closer_due:
            lexeme = yield from lexer.peek()
            if not lexeme:
                break
            if lexeme.isspace():
                lexer.take()
                self._space.append(lexer.release())
            elif lexeme == THINK and self._may_think:
                lexer.take()
                yield from self._thought()
            elif lexeme == self._closer and self._closer_due:
                lexer.take()
                lexer.release()
                self._closer_due = False
                self._after_call = True
            elif lexeme == self._opener:
                yield from self._marked_calls()
            elif self._may_call and not self._opener:
                yield from self._bare_call()
            else:
                lexer.take()
                self._answer(lexer.release())
        if not self._after_call:
            self._spans += self._space

    def _answer(self, span: Span) -> None:
        if self._answered or not self.calls:
            self._spans += self._space
        self._spans.append(span)
        self._space.clear()
        self._answered = True
        self._after_call = False
        self._may_think = False

    def _thought(self) -> Reading[None]:
        """A call in a thought is only thought of, and stays there."""
        lexer = self._lexer
        self._may_think = False
        self._space.clear()
        while (yield from lexer.take_if("\n")):
            pass
        lexer.release()
        while (lexeme := (yield from lexer.take_space())) not in ("", END_THINK):
            lexer.take()
            self._thinking.append(lexer.release().text)
        if not lexeme:
            self._thinking.append(lexer.release().text)
            return
        lexer.take()
        # One blank line parts thought and answer. Any more is the answer's own.
        yield from lexer.take_if("\n")
        yield from lexer.take_if("\n")
        lexer.release()

    def _bare_call(self) -> Reading[None]:
        lexer = self._lexer
        if self.calls:
            yield from lexer.take_if(";")
            yield from lexer.take_space()
        yield from lexer.take_if(PYTHON_TAG)
        if not (yield from self._call()):
            self._answer(lexer.release())

    def _marked_calls(self) -> Reading[None]:
        """A model may forget the closer, or put two calls before one."""
        lexer = self._lexer
        lexer.take()
        self._closer_due = False
        while self._may_call and (yield from self._call()):
            self._closer_due = True
            following = yield from lexer.take_space()
            space = lexer.release()
            if following != self._closer:
                self._space.append(space)
            if following != "{":
                return
        if (failed := lexer.release()).text:
            self._answer(failed)

    def _call(self) -> Reading[bool]:
        """If it is no call, what has been read of it is left with the lexer."""
        lexer = self._lexer
        head = yield from self._head()
        if head is None:
            return False
        lexer.release()
        for member in head.others:
            self._answer(member)
        index = self.calls
        self._call_parts[index] = (head.name, [head.arguments or ""])
        self.calls += 1
        if head.arguments is None:
            self._open.add(index)
            if (yield from self._value(streamed=True)):
                self._open.remove(index)
        yield from self._value(opened="{")
        self._after_call = True
        if not _PLAIN_END.fullmatch((end := lexer.release()).text):
            self._answer(end)
        return True

    def _head(self) -> Reading[_Head | None]:
        """A marked call of an unknown tool is still a call, which its caller can answer."""
        lexer = self._lexer
        head = _Head()
        yield from lexer.take_space()
        if not (yield from lexer.take_if("{")):
            return None
        while (yield from lexer.take_space()) == '"':
            member = lexer.mark()
            key = _string((yield from self._value_text()))
            yield from lexer.take_space()
            if key is None or not (yield from lexer.take_if(":")):
                return None
            following = yield from lexer.take_space()
            is_arguments = key in ARGUMENT_KEYS and head.arguments is None
            if is_arguments and head.name and following == "{":
                return head
            value = yield from self._value_text()
            if not value:
                return None
            if is_arguments:
                head.arguments = _arguments(value)
            elif key == "name" and head.name is None:
                head.name = _string(value)
                if not head.name or not (self._opener or head.name in self._form.names):
                    return None
            elif (key, _string(value)) != ("type", "function"):
                if not self._opener:  # It is an answer in JSON.
                    return None
                head.others.append(lexer.since(member))
            if head.name and head.arguments is not None:
                return head
            yield from lexer.take_space()
            if not (yield from lexer.take_if(",")):
                break
        # A name alone is a call. Beside other members, those may be meant as its arguments.
        if self._opener and head.name and not head.others and (yield from lexer.peek()) == "}":
            return _Head(head.name, "{}")
        return None

    def _value_text(self) -> Reading[str]:
        """Empty if it is left open."""
        start = self._lexer.mark()
        whole = yield from self._value()
        return self._lexer.since(start).text.rstrip() if whole else ""

    def _value(self, opened: str = "", streamed: bool = False) -> Reading[bool]:
        """Takes one JSON value, valid or not, or the rest of an `opened` one. True if it closes.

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
        while lexeme := (yield from lexer.peek()):
            if not quoted and lexeme in (self._opener, self._closer):
                return False
            if not (quoted or closing) and lexeme in (",", "}"):
                return True
            lexer.take()
            quotes_a_call |= lexeme == self._opener
            if streamed:
                may_close = lexeme == self._closer and previous == "\n" and not quotes_a_call
                if may_close and (yield from lexer.take_space()) in ("", self._opener):
                    lexer.release()
                    return False
                parts = self._call_parts.setdefault(self.calls - 1, (None, []))[1]
                parts.append(lexer.release().text)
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
