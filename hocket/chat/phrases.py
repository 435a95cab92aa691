"""Phrases: the fixed text of a format, with slots, as patterns that a stream can be matched to.

A phrase is written as a template writes it, such as `<tool_call>\\n<function={name}>`. White space
beside a tag or a bracket may differ. Every match has a bounded length, so waiting for one is cheap.
"""

import re
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

NAME = "{name}"
KEY = "{key}"
KEYWORD = "{keyword}"  # a key as Python writes it, with none of a call's own signs
ID = "{id}"
INDEX = "{index}"
SPACE = "{space}"  # one character of white space, which must be there
AHEAD = "{ahead}"  # what follows must be there, but is not a part of the match
END = "{end}"  # of the reply

TAG = re.compile(r'<\|"\|>|<[^<>\s="{}][^<>\n="{}]{0,63}>|\[/?[A-Za-z_]{2,32}\]')
_GAP = r"\s{0,64}+"
_SLOTS = {
    NAME: r"([\w.:/-]{1,128})(?!\w)",
    KEY: r'([^\n<>"{}]{1,128}?)',
    KEYWORD: r'([^\n<>"=,(){}]{1,128}?)',
    ID: r"[\w-]{1,64}+",
    INDEX: r"\d{1,9}+",
    SPACE: r"\s",
}
_ATOM = re.compile(
    "|".join([*map(re.escape, (*_SLOTS, AHEAD, END)), TAG.pattern, r"\w+|."]), re.DOTALL
)


def atoms(text: str) -> list[str]:
    """Slots, tags, words and single characters."""
    return _ATOM.findall(text)


def is_tagged(phrase: str) -> bool:
    """Whether it has something that ordinary text would not."""
    return "<" in phrase or TAG.search(phrase) is not None


def fills(slot: str, text: str) -> bool:
    """Whether it would be read back from there as it is."""
    return text == text.strip() and re.fullmatch(_SLOTS[slot], text) is not None


def common_start(*texts: str) -> str:
    """In whole atoms."""
    columns = takewhile(lambda each: len(set(each)) == 1, zip(*map(atoms, texts), strict=False))
    return "".join(each[0] for each in columns)


def common_end(*texts: str) -> str:
    backwards = (reversed(atoms(text)) for text in texts)
    columns = takewhile(lambda each: len(set(each)) == 1, zip(*backwards, strict=False))
    return "".join(reversed([each[0] for each in columns]))


class Found(NamedTuple):
    phrase: str
    length: int
    word: str  # in its first slot for a name or a key


class Phrase:
    def __init__(self, text: str) -> None:
        self.text = text
        self.needs_end = text.endswith(END)
        whole: list[str] = []
        begun: list[str] = []  # also matches where the text ends early
        previous = ""
        for atom in atoms(text.strip()):
            if atom == AHEAD:
                whole.append("(?P<ahead>)")
                continue
            if begun and begun[-1] != _GAP and (_is_loose(previous) or _is_loose(atom)):
                whole.append(_GAP)
                begun.append(_GAP)
            previous = atom
            for part in _parts(atom):
                whole.append(part)
                begun.append(rf"(?:{part}|\Z)" if begun else part)
        self.whole = re.compile("".join(whole))
        self.begun = re.compile("".join(begun))

    def found(self, match: re.Match[str]) -> Found:
        ahead = self.whole.groupindex.get("ahead", 0)
        word = match[1] if self.whole.groups and ahead != 1 else ""
        return Found(self.text, match.end(ahead) - match.start(), word.strip())


_phrase = lru_cache(1024)(Phrase)


class Phrases:
    """Alternatives, of which an earlier one wins."""

    def __init__(self, texts: tuple[str, ...]) -> None:
        self.each = [_phrase(text) for text in dict.fromkeys(texts) if text.strip()]
        self.begun = re.compile("|".join(phrase.begun.pattern for phrase in self.each) or "(?!)")


@lru_cache(1024)
def phrases(*texts: str) -> Phrases:
    return Phrases(texts)


def _is_loose(atom: str) -> bool:
    return atom.isspace() or atom in (END, *"<[](){},=") or TAG.fullmatch(atom) is not None


def _parts(atom: str) -> list[str]:
    if atom == END:
        return [r"\Z"]
    if atom in _SLOTS:
        return [_SLOTS[atom]]
    return [] if atom.isspace() else list(map(re.escape, atom))
