"""Turns the text of one argument into JSON, as its schema types it."""

import json
import re
from collections.abc import Callable

from hocket.chat.parameters import Parameter

Emit = Callable[[str], None]

STRING = Parameter(frozenset(["string"]))
LONGEST_ESCAPE = 12  # a surrogate pair
ESCAPE = re.compile(
    r"\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    r"|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U(?:000[1-9a-fA-F]|0010)[0-9a-fA-F]{4}"
    r"""|[ntrbf\\/"'])"""
)
_WORDS = {"True": "true", "False": "false", "None": "null"}
_KINDS = {'"': "string", "[": "array", "{": "object", "t": "boolean", "f": "boolean", "n": "null"}
_SIGNS = {"(": "[", ")": "]"}
# No value has a colon outside its quotes, so a key without any goes on to the last one.
_BARE_KEY = r"""(?P<key>[^\s"'<,:\[\]{}](?:(?!:\s*')[^"<,\[\]{}]){0,127}):"""


class Value:
    """A string streams. Any other is known only once it is whole."""

    def __init__(self, parameter: Parameter, emit: Emit, quote: str = "") -> None:
        self._parameter = parameter
        self._emit = emit
        self._quote = quote
        self._held: list[str] = []
        self._length = 0
        self._streams = False

    def add(self, text: str) -> None:
        if self._streams:
            self._emit(quoted(text)[1:-1])
            return
        self._held.append(text)
        self._length += len(text)
        if self._is_string:
            self._streams = True
            self._emit(quoted("".join(self._held))[:-1])

    def end(self, is_whole: bool) -> None:
        text = "".join(self._held)
        if self._streams:
            self._emit('"' if is_whole else "")
        else:
            self._emit(self._typed(text) if is_whole else text)

    @property
    def _is_string(self) -> bool:
        types = self._parameter.types
        if self._parameter.is_json or not self._length:
            return False
        return types == {"string"} or (types == {"string", "null"} and self._length > len("null"))

    def _typed(self, text: str) -> str:
        """What is not of the schema's type stays a string, for the tool to judge."""
        types = self._parameter.types
        literal = to_json(text.strip(), self._quote)
        if literal is None:
            return quoted(text)
        if self._parameter.is_json:
            return literal
        kind = _KINDS.get(literal[0], "integer" if literal.lstrip("-").isdigit() else "number")
        fits = kind in types or (kind == "integer" and "number" in types) or "string" not in types
        return literal if fits and kind != "string" else quoted(text)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def unescaped(escape: re.Match[str]) -> str:
    text = escape[0]
    if text[1] in "xU":
        return chr(int(text[2:], 16))
    return "'" if text[1] == "'" else str(json.loads(f'"{text}"'))


def to_json(text: str, quote: str = "") -> str | None:
    """From JSON, Python's literals, or those with bare keys and `quote` around strings."""
    if _is_json(text):
        return text
    tag = re.escape(quote)
    tagged = rf"{tag}(?P<raw>.*?)(?:{tag}|\Z)|{_BARE_KEY}|" if len(quote) > 1 else ""
    lexemes = re.finditer(
        rf"""{tagged}(?P<mark>["'])(?P<escaped>(?:(?!(?P=mark))[^\\]|\\.)*+)(?P<closed>(?P=mark))?"""
        r"""|(?P<word>[^\s"'<,:()\[\]{}][^"'<,:()\[\]{}]*+)(?P<colon>:)?|\S""",
        text,
        re.DOTALL,
    )
    parts: list[str] = []
    for lexeme in lexemes:
        part = _json_lexeme(lexeme)
        if part in ("]", "}") and parts[-1:] == [", "]:
            parts.pop()
        parts.append(part)
    translated = "".join(parts)
    return translated if _is_json(translated) else None


def _json_lexeme(lexeme: re.Match[str]) -> str:
    if (raw := lexeme.groupdict().get("raw")) is not None:
        return quoted(raw)
    if key := lexeme.groupdict().get("key"):
        return quoted(key.rstrip()) + ": "
    if lexeme["closed"]:
        return quoted(ESCAPE.sub(unescaped, lexeme["escaped"]))
    if lexeme["word"]:
        word = lexeme["word"].rstrip()
        return quoted(word) + ": " if lexeme["colon"] else _WORDS.get(word, word)
    sign = lexeme[0]
    return sign + " " if sign in ",:" else _SIGNS.get(sign, sign)


def _is_json(text: str) -> bool:
    try:  # Numbers keep their digits, however many. NaN is no JSON, and `int` refuses it.
        json.loads(text, parse_int=str, parse_float=str, parse_constant=int)
    except (ValueError, RecursionError):
        return False
    return True
