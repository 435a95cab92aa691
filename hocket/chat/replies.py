"""Parts a reply's text into thinking, answer and tool calls, however it is cut into pieces.

Only the format itself is dropped: its markers, the white space beside them, and what stands around
a call's name and arguments. All else that is neither a thought nor a call is answer, as written.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from hocket.chat.formats import CallFormat, JsonCall, Literals, Tags, ThoughtFormat, is_bare
from hocket.chat.json_calls import Head, JsonReader
from hocket.chat.known import THINK
from hocket.chat.lexer import Lexer, Reading, Span
from hocket.chat.pairs import LiteralReader, TagReader
from hocket.chat.parameters import Parameters
from hocket.chat.phrases import AHEAD, END, SPACE, Found, Phrases, is_tagged, phrases


@dataclass(frozen=True)
class ReplyForm:
    """What a reply may have in it. By default it is all answer."""

    may_think: bool = False
    is_thinking: bool = False  # the prompt has opened the thought already
    calls: CallFormat | None = None
    names: frozenset[str] = frozenset()
    one_call: bool = False  # the caller wants the first call only
    parallel: bool = True  # if the template cannot take two calls back, a further one is answer
    thoughts: ThoughtFormat = THINK
    is_answering: bool = False  # the prompt has begun the answer already
    parameters: Mapping[str, Parameters] = field(default_factory=dict)  # by a tool's name
    special: tuple[str, ...] = ()  # the formats' special tokens, which are never text
    shown_ids: frozenset[int] = frozenset()  # the same, which the parser has to see
    stop_ids: frozenset[int] = frozenset()  # tokens that end a turn of calls

    @property
    def is_plain(self) -> bool:
        is_framed = self.thoughts.answer_opener or self.thoughts.answer_closer
        return not (self.calls or self.may_think or self.is_thinking or is_framed or self.special)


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


class _Means(Enum):
    THOUGHT = auto()
    ANSWER = auto()
    CALL = auto()
    CALL_END = auto()
    CLOSER = auto()
    NOTHING = auto()


class _State(NamedTuple):
    """All that decides which phrases may come next."""

    may_think: bool
    may_call: bool
    answered: bool
    after_call: bool
    call_end_due: bool
    closer_due: bool


class ReplyParser:
    """Text is held back while it may be a marker, white space before one, or a call's start."""

    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        self._lexer = Lexer()
        self._reading: Reading[None] | None = self._reply()  # None once all the rest is answer
        self._may_think = form.may_think
        self._answered = False
        self._after_call = False  # no answer has come since the last call
        self._call_end_due = False
        self._closer_due = False
        self._known_stops: dict[_State, tuple[Phrases, dict[str, _Means]]] = {}
        self._open: set[int] = set()  # calls whose arguments have not closed
        self._space: list[Span] = []  # answer only if more answer follows
        self._earlier_space = 0  # how many of those came before the last call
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

    def _stops(self) -> tuple[Phrases, dict[str, _Means]]:
        form = self._form
        state = _State(
            self._may_think or form.thoughts.has_channels,
            not self.calls or form.parallel or form.one_call,
            self._answered,
            self._after_call,
            self._call_end_due,
            self._closer_due,
        )
        if state not in self._known_stops:
            self._known_stops[state] = _stops(form.calls, form.thoughts, form.special, state)
        return self._known_stops[state]

    def _reply(self) -> Reading[None]:
        lexer = self._lexer
        if self._form.is_thinking:
            yield from self._thought()
        while True:
            stops, meanings = self._stops()
            if not (stops.each or self._after_call):
                break
            following = yield from lexer.take_space()
            if (space := lexer.release()).text:
                self._space.append(space)
            if not following:
                break
            if found := (yield from lexer.take_text(stops)):
                yield from self._phrase(found, meanings[found.phrase])
            else:
                self._text(lexer.release())
        if not self._after_call:
            self._spans += self._space

    def _phrase(self, found: Found, means: _Means) -> Reading[None]:
        lexer = self._lexer
        if means is _Means.CALL:
            if self._after_call and self._closer_due:  # The space between two calls is no text's.
                del self._space[self._earlier_space :]
            yield from self._call(found)
            return
        lexer.drop(found.length)
        if means is _Means.THOUGHT:
            yield from self._thought()
        elif means is _Means.ANSWER and not self._answered:
            self._space.clear()
            yield from lexer.take_if("\n")
            lexer.release()
            self._answered = not self._form.thoughts.marks_answers
        elif means in (_Means.CALL_END, _Means.CLOSER):
            if self._after_call:
                del self._space[self._earlier_space :]
            self._earlier_space = len(self._space)
            self._after_call = True
            self._call_end_due = False
            self._closer_due &= means is _Means.CALL_END

    def _text(self, span: Span) -> None:
        text = span.text.rstrip()
        self._answer(Span(span.start, text))
        if len(text) < len(span.text):
            self._space.append(Span(span.start + len(text), span.text[len(text) :]))

    def _answer(self, span: Span) -> None:
        if self._answered or not self.calls:
            self._spans += self._space
        self._spans.append(span)
        self._space.clear()
        self._answered = True
        self._after_call = False
        self._may_think = False

    def _no_call(self, span: Span) -> None:
        """What began as a call is answer, but for its special tokens."""
        special = "|".join(map(re.escape, self._form.special)) or "(?!)"
        start = span.start
        for index, text in enumerate(re.split(f"({special})", span.text)):
            if text and index % 2 == 0:
                self._answer(Span(start, text))
            start += len(text)

    def _thought(self) -> Reading[None]:
        """A call in a thought is only thought of, and stays there."""
        lexer = self._lexer
        form = self._form
        thoughts = form.thoughts
        self._may_think = False
        self._space.clear()
        yield from lexer.take_if(thoughts.opener)  # The prompt had one, and the model repeats it.
        while (yield from lexer.take_if("\n")):
            pass
        lexer.release()
        calls = form.calls.heads(form.calls.opener) if form.calls and thoughts.ends_at_call else []
        stops = phrases(thoughts.closer, *calls, *form.special)
        space = ""
        while (yield from lexer.take_space()):
            space += lexer.release().text
            found = yield from lexer.take_text(stops)
            if found is None:
                text = lexer.release().text
                self._thinking += [space, text.rstrip()]
                space = text[len(self._thinking[-1]) :]
                continue
            if found.phrase in calls:
                return
            lexer.drop(found.length)
            if found.phrase == thoughts.closer:
                # One blank line parts thought and answer. Any more is the answer's own.
                yield from lexer.take_if("\n")
                yield from lexer.take_if("\n")
                lexer.release()
                return
        self._thinking += [space, lexer.release().text]

    def _call(self, found: Found) -> Reading[None]:
        """A marked call of an unknown tool is still a call, which its caller can answer."""
        lexer = self._lexer
        form = self._form
        assert form.calls
        opener = found.phrase.partition(AHEAD)[0]
        is_marked = is_tagged(form.calls.opener) and (is_tagged(opener) or self._after_call)
        names = None if is_marked else form.names
        reader = JsonReader(lexer, form.calls)
        is_object = isinstance(form.calls.body, JsonCall)
        head: Head | None = Head(found.word)
        if is_object:
            lexer.take(found.length)
            head = yield from reader.head(names)
        else:
            lexer.take(found.length or 1)  # With no name it is no call, and the reply must go on.
        if head is None or (names is not None and head.name not in names):
            self._no_call(lexer.release())
            return
        lexer.release()
        for member in head.others:
            self._answer(member)
        index = self.calls
        self._call_parts[index] = (head.name, [head.arguments or ""])
        self.calls += 1
        if head.arguments is None:
            self._open.add(index)
            if (yield from self._arguments(form.calls, head.name, reader)):
                self._open.remove(index)
        self._earlier_space = len(self._space)
        self._after_call = True
        self._call_end_due = True
        self._closer_due = True
        if is_object and (end := (yield from reader.rest())):
            self._no_call(end)
        elif (left := lexer.release()).text.strip():
            self._no_call(left)

    def _arguments(self, calls: CallFormat, name: str, reader: JsonReader) -> Reading[bool]:
        lexer = self._lexer
        parameters = self._form.parameters.get(name) or Parameters()
        if isinstance(calls.body, Tags):
            return (yield from TagReader(lexer, calls, calls.body).read(parameters, self._emit))
        if isinstance(calls.body, Literals):
            return (yield from LiteralReader(lexer, calls.body).read(parameters, self._emit))
        following = yield from lexer.take_space()
        lexer.release()
        if following != "{":
            self._emit("{}")
            return True
        return (yield from reader.value(emit=self._emit))

    def _emit(self, arguments: str) -> None:
        if arguments:
            self._call_parts.setdefault(self.calls - 1, (None, []))[1].append(arguments)


@lru_cache(1024)
def _stops(
    calls: CallFormat | None, thoughts: ThoughtFormat, special: tuple[str, ...], state: _State
) -> tuple[Phrases, dict[str, _Means]]:
    """The phrases that may come next, with the first to be tried first."""
    meanings: dict[str, _Means] = {}

    def add(means: _Means, *texts: str) -> None:
        for text in texts:
            meanings.setdefault(text, means)

    if state.may_think:
        add(_Means.THOUGHT, thoughts.opener)
    if thoughts.has_channels or not state.answered:
        # A header that is a word, as Functionary's `all` is, may also begin a tool's name.
        word_end = AHEAD + SPACE if thoughts.answer_opener[-1:].isalnum() else ""
        add(_Means.ANSWER, thoughts.answer_opener + word_end, *thoughts.other_headers)
    if calls:
        if state.call_end_due and (state.after_call or is_tagged(calls.call_end)):
            add(_Means.CALL_END, calls.call_end)
        if state.may_call:
            add(
                _Means.CALL,
                *(head for each in _openers(calls, state) for head in calls.heads(each)),
            )
        if state.closer_due and (state.after_call or is_tagged(calls.closer)):
            add(_Means.CLOSER, calls.closer)
        if state.closer_due and state.after_call:  # The model has left some of its ending out.
            add(_Means.NOTHING, *calls.endings)
    if thoughts.has_channels:
        add(_Means.NOTHING, thoughts.closer)
    if thoughts.answer_closer:
        add(_Means.NOTHING, thoughts.answer_closer + END)
    add(_Means.NOTHING, *special)
    return phrases(*meanings), meanings


def _openers(calls: CallFormat, state: _State) -> list[str]:
    """Only a marker can follow text."""
    openers = [each for each in calls.openers if not (state.answered and is_bare(each))]
    if not (state.after_call and state.closer_due):
        return openers
    if state.call_end_due and isinstance(calls.body, JsonCall):
        openers += ["", ";"]  # A model may put two calls before one closer.
    return [calls.next_opener, *openers]
