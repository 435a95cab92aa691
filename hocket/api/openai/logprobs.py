"""The logprobs of a reply's content, as a chat completion and a response both list them."""

from collections.abc import Iterator
from functools import cache

import msgspec

from hocket.api.openai.spelling import Speller
from hocket.chat.lexer import Span
from hocket.engine.jobs import Job
from hocket.outputs import Chunk
from hocket.runtime.messages import Logprob
from hocket.text.tokenizer import Tokenizer


class _Alternative(msgspec.Struct, gc=False):
    token: str
    logprob: float
    bytes: tuple[int, ...]


class _Entry(_Alternative, gc=False):
    top_logprobs: list[_Alternative]


class ContentLogprobs:
    """For all the choices of one job."""

    def __init__(self, tokenizer: Tokenizer, job: Job) -> None:
        token_bytes = cache(tokenizer.token_bytes)
        self._bytes = token_bytes
        self._speller_of = cache(lambda _: Speller(tokenizer, token_bytes, job.starts_text))
        self._spelling = cache(lambda data: (token_name(data), tuple(data)))

    def push(self, chunk: Chunk, content: list[Span]) -> Iterator[_Entry]:
        """Takes a chunk, and the content that the parser found in it."""
        last = chunk.finish_reason is not None
        spelled = self._speller_of(chunk.index).push(chunk.logprobs or [], content, last)
        return (self._entry(*token) for token in spelled)

    def _entry(self, entry: Logprob, data: bytes) -> _Entry:
        top = []
        for token, logprob in entry.top.items():
            name, numbers = self._spelling(data if token == entry.token_id else self._bytes(token))
            top.append(_Alternative(name, logprob, numbers))
        name, numbers = self._spelling(data)
        return _Entry(name, entry.logprob, numbers, top)


def token_name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeError:  # Parts of characters stay distinct, in OpenAI's spelling.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
