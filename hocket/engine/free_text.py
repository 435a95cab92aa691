"""Tells a reply's free text from its tool calls, which a stop string must not cut."""

from hocket.chat.replies import ReplyForm, ReplyParser


class FreeText:
    """Parses one choice as its caller will. What the parser holds back may be a call's start."""

    def __init__(self, form: ReplyForm) -> None:
        self._parser = ReplyParser(form)
        self._length = 0
        self._ends_free = True

    def push(self, text: str) -> bool:
        """Whether the reply may end anywhere in this next text."""
        began_free = self._ends_free
        start = self._length
        self._length += len(text)
        if not text.strip() and began_free:
            self._parser.push(text, False)
            return True
        piece = self._parser.push(text, False)
        if piece.spans:
            self._ends_free = not text[max(piece.spans[-1].end - start, 0) :].strip()
        else:
            self._ends_free = bool(piece.thinking) and piece.thinking.rstrip().endswith(
                text.strip()
            )
        self._ends_free &= not piece.calls
        return began_free or (self._ends_free and text.strip() in piece.answer + piece.thinking)
