"""The shape of vLLM's `structured_outputs`, and the layout of JSON that it asks for."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from hocket.grammar.schemas import Layout

KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")

_BLANK = r"(?:[ \t\n\r]|\\[ tnrs]|\\x(?:20|09|0[aAdD]))"
_BLANKS_ONLY = re.compile(rf"(?:{_BLANK}|\[{_BLANK}+\]|\(\?:|[()|*+]|(?<!\()\?|\{{\d+,?\d*\}})*")


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Any = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: Annotated[str, Meta(max_length=256)] | None = None

    def kind(self) -> str:
        """The one constraint that is set."""
        kinds = [name for name in KINDS if getattr(self, name) not in (None, False)]
        if len(kinds) != 1:
            found = " and ".join(kinds) or "none"
            raise ValueError(f"needs one of {', '.join(KINDS[:-1])}, but has {found}")
        return kinds[0]

    def layout(self) -> Layout:
        closed = bool(self.disable_additional_properties)
        if self.whitespace_pattern is None:
            return Layout("", closed) if self.disable_any_whitespace else Layout(closed=closed)
        if self.disable_any_whitespace:
            raise ValueError("whitespace_pattern cannot be combined with disable_any_whitespace")
        return Layout(_space(self.whitespace_pattern), closed)


def _space(pattern: str) -> str:
    """Anything but JSON's own white space would make the reply invalid."""
    if not _BLANKS_ONLY.fullmatch(pattern):
        raise ValueError("whitespace_pattern may match only spaces, tabs and line breaks")
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"whitespace_pattern: {error}") from None
    return "(?:" + pattern.replace(r"\s", r"[ \t\n\r]") + ")"
