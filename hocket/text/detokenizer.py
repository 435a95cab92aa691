"""One choice's tokens to text, a piece at a time, up to its first stop string."""

from collections.abc import Callable, Sequence, Set

from hocket.text.tokenizer import Tokenizer

_CHARACTER_TOKENS = 3  # an unfinished character has at most this many bytes


class Detokenizer:
    """Text is held back while it ends inside a character, or might be the start of a stop."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        starts_text: bool = False,
        *,
        hidden: Set[int] | None = None,
        shows_stop: bool = False,
        is_free: Callable[[str], bool] | None = None,
    ) -> None:
        """A chat's reply starts a text of its own. A completion goes on from its prompt.

        `hidden` replaces the tokenizer's own set. `is_free` is given each new text in turn, and
        says whether a stop may lie in it.
        """
        self._tokenizer = tokenizer
        self._hidden = tokenizer.hidden if hidden is None else hidden
        self._shows_stop = shows_stop
        self._is_free = is_free
        self._first = starts_text
        self._undecoded: list[int] = []
        self._held = ""
        # How much of each stop ends the text. No character is tried twice as a stop's start.
        self._matched = dict.fromkeys(stops, 0)

    def push(self, token: int | None, last: bool, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is now certain, and the stop string that ends it, if one does."""
        if token is not None and token not in self._hidden:
            self._undecoded.append(token)
        new = self._decode(last)
        if not self._matched:
            return new, None
        text = self._held + new
        old = len(self._held)
        if self._is_free and not self._is_free(new):
            self._matched = dict.fromkeys(self._matched, 0)
            self._held = ""
            return text, None
        if may_stop and (ends := self._ends(text, old)):
            stop = min(ends, key=ends.__getitem__)  # as if it had come a character at a time
            end = ends[stop] if self._shows_stop else ends[stop] - len(stop)
            return text[:end], stop
        for stop, length in self._matched.items():
            self._matched[stop] = _unfinished(text, stop, old - length)
        certain = len(text) if last else len(text) - max(self._matched.values())
        self._held = text[certain:]
        return text[:certain], None

    def _ends(self, text: str, old: int) -> dict[str, int]:
        """Where each stop that the text has first ends. Its first `old` characters were held."""
        starts = ((stop, text.find(stop, old - length)) for stop, length in self._matched.items())
        return {stop: start + len(stop) for stop, start in starts if start >= 0}

    def _decode(self, last: bool) -> str:
        ids = self._undecoded
        decode = self._tokenizer.continuation
        if not ids:
            return ""
        text = decode(ids, self._first)
        if last or not text.endswith("\ufffd"):
            self._first = False
            ids.clear()
            return text
        if len(ids) <= _CHARACTER_TOKENS:
            return ""
        # Bytes that will never be a character must not hold the stream up.
        settled = decode(ids[:-_CHARACTER_TOKENS], self._first)
        if settled + decode(ids[-_CHARACTER_TOKENS:]) != text:
            return ""
        self._first = False
        del ids[:-_CHARACTER_TOKENS]
        return settled


def _unfinished(text: str, stop: str, earliest: int) -> int:
    """The length of the longest end of `text` that `stop` could still complete."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) - start if start >= 0 else 0
