"""How a model writes its calls and its thoughts, as data.

The parser, the grammar of a forced call and the text of a past call all follow from it. Its texts
are phrases (see phrases.py).
"""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property

from hocket.chat.phrases import AHEAD, KEY, KEYWORD, TAG, is_tagged

ARGUMENTS = "{arguments}"  # their place in the layout of a `JsonCall`
_JSON_MEMBER = re.compile(r'("[^"]*")\s*:\s*("[^"]*"|\{\w+\}|\w+)')


@dataclass(frozen=True)
class JsonCall:
    """One JSON object has both the name and the arguments."""

    layout: str = '{"name": "{name}", "arguments": {arguments}}'

    @cached_property
    def members(self) -> dict[str, str]:
        return {json.loads(key): value for key, value in _JSON_MEMBER.findall(self.layout)}

    def key_of(self, value: str) -> str:
        return next(key for key, own in self.members.items() if own == value)


@dataclass(frozen=True)
class JsonArguments:
    """A JSON object follows the name."""


@dataclass(frozen=True)
class Tags:
    """Each value stands between tags, as plain text if it is a string."""

    opener: str  # has the key; its last white space is not the value's
    closer: str  # nor is its first
    other_opener: str = ""  # of a value that is no string, if the format tells them apart
    separator: str = ""
    has_cdata: bool = False


@dataclass(frozen=True)
class Literals:
    """`(key="value", other=[1])` as in Python, or the like in other signs."""

    opener: str = "("
    closer: str = ")"
    equals: str = "="
    separator: str = ", "
    quote: str = '"'  # One that is a tag has no escapes.

    @property
    def has_tag_quotes(self) -> bool:
        return is_tagged(self.quote)

    @property
    def key(self) -> str:
        """Its slot."""
        return KEY if self.has_tag_quotes else KEYWORD


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opener body call_end`, then any of `separator body call_end`, then `closer`."""

    opener: str
    body: JsonCall | JsonArguments | Tags | Literals
    call_end: str = ""
    separator: str | None = None  # None if it is the opener again
    closer: str = ""
    other_openers: tuple[str, ...] = ()  # that are read too, but never forced
    turn_ends: tuple[str, ...] = ()  # tokens that end a turn of calls in place of the usual one

    @property
    def next_opener(self) -> str:
        return self.opener if self.separator is None else self.separator

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers)

    def also_after(self, *openers: str) -> "CallFormat":
        return replace(self, other_openers=(*self.other_openers, *openers))

    @cached_property
    def endings(self) -> tuple[str, ...]:
        """The tags, any of which shows that a call's arguments are over."""
        return tuple(TAG.findall(self.call_end + self.closer))

    @cached_property
    def texts(self) -> tuple[str, ...]:
        """All in which a special token may stand."""
        inner: tuple[str, ...] = ()
        if isinstance(self.body, Tags):
            inner = (self.body.opener, self.body.closer, self.body.other_opener)
        elif isinstance(self.body, Literals):
            inner = (self.body.quote,)
        return (*self.openers, self.call_end, self.next_opener, self.closer, *inner)

    def heads(self, opener: str) -> list[str]:
        """An opener counts only where the start of a body follows it."""
        body = self.body
        if isinstance(body, JsonCall):
            starts = ["{"]
        elif isinstance(body, Literals):
            starts = [body.opener + body.key + body.equals, body.opener + body.closer]
        elif isinstance(body, Tags):
            starts = [body.opener.partition(KEY)[0], *self.endings]
        else:
            starts = ["{", *self.endings]
        return [f"{opener}{AHEAD} {start}" for start in starts]


def is_bare(opener: str) -> bool:
    """Whether nothing marks its start, so that it can open a call only at a reply's own."""
    return opener.lstrip("[ \n").startswith("{") or not opener.strip("[ \n")


@dataclass(frozen=True)
class ThoughtFormat:
    """A reply is `opener thought closer gap answer_opener answer answer_closer`."""

    opener: str = ""  # empty for a model that does not think
    closer: str = ""
    gap: str = ""
    answer_opener: str = ""
    answer_closer: str = ""
    # A reply is a row of messages, each with a header, and a thought may be any of them.
    has_channels: bool = False
    other_headers: tuple[str, ...] = ()  # of messages that are answer
    ends_at_call: bool = False  # A call needs no closer before it.

    @property
    def closing(self) -> str:
        """What ends a thought that a prompt has opened, with nothing in it."""
        return self.gap[:1] + self.closer + self.gap

    @property
    def texts(self) -> tuple[str, ...]:
        own = (self.opener, self.closer, self.answer_opener, self.answer_closer)
        return (*own, *self.other_headers)

    def is_opened_by(self, prompt: str) -> bool:
        return bool(self.opener) and prompt.rstrip().endswith(self.opener.strip())

    @property
    def marks_answers(self) -> bool:
        return is_tagged(self.answer_opener)
