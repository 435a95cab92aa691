"""Restates the patterns of strings that llguidance would match too freely, and writes others."""

import re

from hocket.grammar.formats import WITHOUT_LOOKAHEAD

_MOST_EXCLUDED = 64  # characters in one string, since the pattern nests once for each
_TOKEN = re.compile(r"\\(?:x|u00)[0-9a-fA-F]{2}-?|\\.|\[\^?\]?|\]", re.DOTALL)
# In ECMAScript these classes are ASCII, and to Python's and Rust's validators they are Unicode.
_UNICODE = {"d": r"\p{Nd}", "w": r"\p{L}\p{M}\p{N}\p{Pc}"}
_DIALECT_CLASS = re.compile(r"\\[dDwW]")
_CONTROL_ESCAPE = re.compile(r"\\(v|a|(x|u00)(0[0-7bBeEfF]|1|7[fF]))")
_LOW_ESCAPE = re.compile(r"\\(x|u00)[01]")
_RARE_CONTROL = re.compile("[\x00-\x07\x0b\x0e-\x1f\x7f]")


class Pattern:
    """A pattern narrowed to the strings that match it in every dialect."""

    def __init__(self, given: str) -> None:
        self.depends_on_dialect = bool(_DIALECT_CLASS.search(given))
        self.names_control = has_rare_control(given)
        self._classes: list[bool] = []  # for each class that is open, whether it is negated
        self.text = _TOKEN.sub(self._narrow, WITHOUT_LOOKAHEAD.get(given, given))

    def _narrow(self, match: re.Match[str]) -> str:
        token = match[0]
        if token.startswith("["):
            self._classes.append("^" in token)
            # A class with every control character gets an escaped quote and backslash thrown in.
            return token + r"\x00-\x00" if "^" in token else token
        if token == "]":
            del self._classes[-1:]
            return token
        negated = sum(self._classes) % 2 == 1
        if not negated and _CONTROL_ESCAPE.match(token):
            self.names_control |= not (self._classes and _bounds_text(match))
            if self._classes and token.endswith("00-"):  # For the same reason.
                return r"\x01-"
        around = match.string[max(0, match.start() - 2) : match.end() + 2]
        if self._classes and token.swapcase() in around:  # `[\w\W]` is any character to all.
            return token
        members = _UNICODE.get(token[1].lower())
        if members and token[1].isupper() != negated:  # The text must not be of this class.
            return f"[^{members}]" if token[1].isupper() else f"[{members}]"
        return token


def _bounds_text(escape: re.Match[str]) -> bool:
    """Whether it starts a range that has printable members too, or ends any range."""
    if escape[0].endswith("-"):
        return not _LOW_ESCAPE.match(escape.string, escape.end())
    return escape.string.endswith("-", 0, escape.start())


def other_than(texts: list[str]) -> str | None:
    """A pattern for every string but those, unless one is too long."""
    if max(map(len, texts)) > _MOST_EXCLUDED:
        return None
    return f"^{_other_than(texts)}$"


def _other_than(texts: list[str]) -> str:
    rests: dict[str, list[str]] = {}
    for text in filter(None, texts):
        rests.setdefault(rf"\x{{{ord(text[0]):x}}}", []).append(text[1:])
    ways = [first + _other_than(rest) for first, rest in rests.items()]
    ways.append(rf"[^{''.join(rests)}][\s\S]*" if rests else r"[\s\S]+")
    return f"({'|'.join(ways)})" if "" in texts else f"({'|'.join(ways)})?"


def has_rare_control(text: str) -> bool:
    """Whether JSON can write it only with a `\\u` escape."""
    return bool(_RARE_CONTROL.search(text))
