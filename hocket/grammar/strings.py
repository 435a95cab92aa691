"""Restates the formats and patterns of strings that llguidance would match too freely."""

import re

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_MINUTE})"

# llguidance's own allow the year 0, 29 February of any year, and a 61st second in any minute.
FORMATS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}[tT]{_TIME}$"}
LONGEST_HOSTNAME = 253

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
        self.text = _TOKEN.sub(self._narrow, given)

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


def has_rare_control(text: str) -> bool:
    """Whether JSON can write it only with a `\\u` escape."""
    return bool(_RARE_CONTROL.search(text))
