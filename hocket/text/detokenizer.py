"""One choice's tokens to text, a piece at a time, up to its first stop string."""

from collections.abc import Sequence

from hocket.text.tokenizer import Tokenizer


class Detokenizer:
    """Text is held back while it ends inside a character, or might be the start of a stop."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._undecoded: list[int] = []
        self._held = ""

    def push(self, token: int | None, last: bool, may_stop: bool = True) -> tuple[str, bool]:
        """The text that is now certain, and whether a stop string ends it."""
        if token is not None:
            self._undecoded.append(token)
        new = self._tokenizer.continuation(self._undecoded)
        if new.endswith("\ufffd") and not last:
            return "", False
        self._undecoded.clear()
        if not self._stops:
            return new, False
        text = self._held + new
        if may_stop:
            # Only a match that ends in the new text counts: earlier ones came before min_tokens.
            starts = (text.find(s, max(0, len(self._held) - len(s) + 1)) for s in self._stops)
            if (start := min((at for at in starts if at >= 0), default=None)) is not None:
                return text[:start], True
        certain = len(text) if last else min(_unfinished(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain], False


def _unfinished(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` could still complete begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
