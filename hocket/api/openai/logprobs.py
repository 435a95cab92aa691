"""Logprobs as a chat completion and a response list them, and a prompt's as vLLM does."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice

import msgspec

from hocket.api.openai.spelling import Speller
from hocket.chat.lexer import Span
from hocket.engine.jobs import Job
from hocket.outputs import Chunk
from hocket.runtime.messages import Logprob
from hocket.text.tokenizer import Tokenizer

_ENCODED_AT_ONCE = 2048  # tokens; the encoder holds the interpreter's lock


class _Ranked(msgspec.Struct, gc=False):
    logprob: float
    rank: int | None
    decoded_token: str | None


class _Alternative(msgspec.Struct, gc=False):
    token: str
    logprob: float
    bytes: tuple[int, ...]


class _Entry(_Alternative, gc=False):
    top_logprobs: list[_Alternative]


class ContentLogprobs:
    """For all the choices of one job."""

    def __init__(self, tokenizer: Tokenizer, job: Job, ids_as_tokens: bool = False) -> None:
        token_bytes = cache(tokenizer.token_bytes)
        self._bytes = token_bytes
        self._speller_of = cache(lambda _: Speller(tokenizer, token_bytes, job))
        self._ids_as_tokens = ids_as_tokens
        self._spelling = cache(lambda data: (token_name(data), tuple(data)))

    def push(self, chunk: Chunk, content: list[Span]) -> Iterator[_Entry]:
        """Takes a chunk, and the content that the parser found in it."""
        last = chunk.finish_reason is not None
        spelled = self._speller_of(chunk.index).push(chunk.logprobs or [], content, last)
        return (self._entry(*token) for token in spelled)

    def of_every_token(self, chunk: Chunk) -> Iterator[_Entry]:
        """One for each of its `token_ids`, be it content or not."""
        return (self._entry(entry, self._bytes(entry.token_id)) for entry in chunk.logprobs or [])

    def _entry(self, entry: Logprob, data: bytes) -> _Entry:
        top = []
        for token, logprob in entry.top.items():
            name, numbers = self._spelling(data if token == entry.token_id else self._bytes(token))
            if self._ids_as_tokens:
                name = id_name(token)
            top.append(_Alternative(name, logprob, numbers))
        name, numbers = self._spelling(data)
        if self._ids_as_tokens:
            name = id_name(entry.token_id)
        return _Entry(name, entry.logprob, numbers, top)


class PromptLogprobs:
    """For each place in a prompt, its token and then the likeliest ones, by their ids."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._text: Callable[[int], str | None] = cache(
            lambda token: tokenizer.continuation([token]) if tokenizer else None
        )

    def __call__(self, entries: list[Logprob | None]) -> msgspec.Raw:
        return json_array(entry and self._place(entry) for entry in entries)

    def _place(self, entry: Logprob) -> dict[int, _Ranked]:
        place = {entry.token_id: _Ranked(entry.logprob, entry.rank, self._text(entry.token_id))}
        for rank, (token, logprob) in enumerate(entry.top.items(), 1):
            place[token] = _Ranked(logprob, rank, self._text(token))
        return place


def json_array(items: Iterable[object]) -> msgspec.Raw:
    """Logprobs leave as JSON text: as objects they would fill memory and tie up its collector."""
    remaining = iter(items)
    parts = []
    while batch := list(islice(remaining, _ENCODED_AT_ONCE)):
        parts.append(msgspec.json.encode(batch)[1:-1])
    return msgspec.Raw(b"[%b]" % b",".join(parts))


def id_name(token: int) -> str:
    return f"token_id:{token}"


def token_name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeError:  # Parts of characters stay distinct, in OpenAI's spelling.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
