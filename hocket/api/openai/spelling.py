"""Picks the tokens that spell a chat reply's `content`, out of all that the model wrote."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from hocket.chat.lexer import Span
from hocket.engine.jobs import Job
from hocket.runtime.messages import Logprob
from hocket.text.detokenizer import Detokenizer
from hocket.text.tokenizer import Tokenizer

SpelledToken = tuple[Logprob, bytes]  # a token, and those of its bytes that are in the content


@dataclass(slots=True)
class _Run:
    """The fewest tokens that make whole characters: most often one."""

    start: int  # in characters, from the start of the reply
    text: str
    tokens: list[SpelledToken]

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Speller:
    """Decodes one choice again, as its stream did, to learn where each token stands in the text.

    A token that is only partly content, such as one that runs into a stop string, is cut to that.
    """

    def __init__(self, tokenizer: Tokenizer, token_bytes: Callable[[int], bytes], job: Job) -> None:
        self._tokenizer = tokenizer
        self._token_bytes = token_bytes
        self._hidden = job.hidden(tokenizer)
        self._detokenizer = Detokenizer(tokenizer, [], job.starts_text, hidden=self._hidden)
        self._first = job.starts_text
        self._tokens: list[SpelledToken] = []  # of the run that is not whole yet
        self._texts: list[str] = []
        self._position = 0
        self._runs: deque[_Run] = deque()
        self._content: deque[Span] = deque()
        self._decided = 0  # no more content will come before this place

    def push(self, entries: list[Logprob], content: list[Span], last: bool) -> list[SpelledToken]:
        """Takes a chunk's tokens, and the content that the parser found with it."""
        for entry in entries:
            if entry.token_id not in self._hidden:
                self._decode(entry)
        if last:
            self._texts.append(self._detokenizer.push(None, last=True)[0])
            self._end_run()
        if content := [span for span in content if span.text]:
            self._content += content
            self._decided = content[-1].end
        spelled: list[SpelledToken] = []
        while self._runs and (last or self._runs[0].end <= self._decided):
            spelled += self._in_content(self._runs.popleft())
        return spelled

    def _decode(self, entry: Logprob) -> None:
        token = entry.token_id
        if self._first:
            data = self._tokenizer.token_bytes(token, first=True)
            self._first = False
        else:
            data = self._token_bytes(token)
        self._tokens.append((entry, data))
        text, _ = self._detokenizer.push(token, last=False)
        self._texts.append(text)
        if text and not text.endswith("\ufffd"):
            self._end_run()

    def _end_run(self) -> None:
        run = _Run(self._position, "".join(self._texts), self._tokens)
        self._runs.append(run)
        self._position = run.end
        self._texts = []
        self._tokens = []

    def _in_content(self, run: _Run) -> list[SpelledToken]:
        kept = list(self._overlaps(run))
        if not kept:
            return []
        data = b"".join(own for _, own in run.tokens)
        if sum(map(len, kept)) == len(run.text) and data.decode(errors="replace") == run.text:
            return [(entry, own) for entry, own in run.tokens if own]
        return _cut(run, data, kept)

    def _overlaps(self, run: _Run) -> Iterator[range]:
        """The run's characters that are content. Spans that end within it are used up."""
        while self._content and self._content[0].start < run.end:
            span = self._content[0]
            if span.end > run.start:
                start = max(span.start, run.start)
                yield range(start - run.start, min(span.end, run.end) - run.start)
            if span.end > run.end:
                return
            self._content.popleft()


def _cut(run: _Run, data: bytes, kept: list[range]) -> list[SpelledToken]:
    """Each token's share of the `kept` characters."""
    characters = [character.encode() for character in run.text]
    starts = [0, *accumulate(map(len, characters))]
    if data == b"".join(characters):
        ends = list(accumulate(len(own) for _, own in run.tokens))
    else:  # Bytes that make no character were replaced: about one character for each token.
        sharing = min(len(run.tokens), len(characters))
        ends = [*starts[1:sharing], starts[-1]]
        data = b"".join(characters)
    shares = [bytearray() for _ in run.tokens]
    for part in kept:
        for at in range(starts[part.start], starts[part.stop]):
            shares[bisect_right(ends, at)].append(data[at])
    pairs = zip(run.tokens, shares, strict=True)
    return [(entry, bytes(share)) for (entry, _), share in pairs if share]
