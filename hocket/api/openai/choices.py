"""Chunks as the `choices` of OpenAI's replies. A whole reply is a stream of one chunk a choice."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import islice

import msgspec

from hocket.api.body import Json
from hocket.api.openai.logprobs import ContentLogprobs, token_name
from hocket.api.requests import GenerationRequest
from hocket.chat.lexer import Span
from hocket.chat.parts import call_id
from hocket.chat.replies import CallPiece, ReplyParser
from hocket.engine.jobs import Job
from hocket.outputs import Chunk
from hocket.runtime.messages import Logprob
from hocket.text.tokenizer import Tokenizer

_ENCODED_AT_ONCE = 2048  # tokens; the encoder holds the interpreter's lock


class _Choices:
    """Logprobs leave as JSON text: as objects they would fill memory and tie up its collector."""

    def __init__(self, request: GenerationRequest, tokenizer: Tokenizer | None) -> None:
        self.openings: list[Json] = []  # what a stream sends before its first chunk
        self._request = request
        self._tokenizer = tokenizer
        self._bytes = cache(tokenizer.token_bytes if tokenizer else _stand_in)

    def _choice(self, chunk: Chunk, content: Json, logprobs: Json | None) -> Json:
        choice = {"index": chunk.index, **content, "logprobs": logprobs}
        choice["finish_reason"] = chunk.finish_reason
        if chunk.prompt_logprobs and self._request.params.prompt_logprobs is not None:
            choice["prompt_logprobs"] = _encoded(chunk.prompt_logprobs)
        return choice


class ChatChoices(_Choices):
    def __init__(self, request: GenerationRequest, tokenizer: Tokenizer, job: Job) -> None:
        super().__init__(request, tokenizer)
        self._content_logprobs = ContentLogprobs(tokenizer, job)
        self._parsers: dict[int, ReplyParser] = defaultdict(lambda: ReplyParser(job.form))
        # The `openai` package's stream helper files choices in the order that they start in, and
        # counts the logprobs of a later choice's first event twice. So several start empty.
        if request.stream and job.n > 1:
            self.openings = [_opening(index) for index in range(job.n)]

    def __call__(self, chunk: Chunk) -> Json:
        parser = self._parsers[chunk.index]
        stream = self._request.stream
        piece = parser.push(chunk.text, chunk.finish_reason is not None)
        message: Json = {"content": piece.answer or (None if parser.calls else "")}
        if chunk.prompt_token_ids is not None and not self.openings:
            message["role"] = "assistant"
        if piece.thinking:  # Clients know it by one name or the other.
            message["reasoning"] = piece.thinking
            message["reasoning_content"] = piece.thinking
        if piece.calls:
            message["tool_calls"] = [_call(call, stream) for call in piece.calls]
        content = {"delta": message} if stream else {"message": {**message, "refusal": None}}
        choice = self._choice(chunk, content, self._logprobs(chunk, piece.spans))
        if chunk.finish_reason == "stop" and parser.called:
            choice["finish_reason"] = "tool_calls"
        return choice

    def _logprobs(self, chunk: Chunk, content: list[Span]) -> Json | None:
        if chunk.logprobs is None:
            return None
        return {"content": _encoded(self._content_logprobs.push(chunk, content)), "refusal": None}


class TextChoices(_Choices):
    def __init__(self, request: GenerationRequest, tokenizer: Tokenizer | None) -> None:
        super().__init__(request, tokenizer)
        self._offsets: dict[int, int] = {}
        token_bytes = self._bytes
        self._name = cache(lambda token: token_name(token_bytes(token)))

    def __call__(self, chunk: Chunk) -> Json:
        echoed = chunk.prompt_token_ids if self._request.echo else None
        prompt = self._prompt_text(chunk.index, echoed) if echoed else ""
        if chunk.logprobs is None:
            return self._choice(chunk, {"text": prompt + chunk.text}, None)

        ids = [*(echoed or []), *chunk.token_ids]
        prompt_entries = chunk.prompt_logprobs if echoed else None
        entries = [*(prompt_entries or []), *chunk.logprobs]
        offsets = self._locate(echoed or [], prompt.encode())
        offset = self._offsets.get(chunk.index, len(prompt))
        for token in chunk.token_ids:
            offsets.append(offset)
            if self._tokenizer and token not in self._tokenizer.hidden:
                offset += _characters(self._bytes(token))
        self._offsets[chunk.index] = offset
        logprobs = {
            "tokens": [self._name(token) for token in ids],
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": _encoded(entry and self._top(entry) for entry in entries),
            "text_offset": offsets,
        }
        return self._choice(chunk, {"text": prompt + chunk.text}, logprobs)

    def _prompt_text(self, index: int, ids: list[int]) -> str:
        prompt = self._request.prompts[index // (self._request.params.n or 1)]
        if isinstance(prompt, str):
            return prompt
        return self._tokenizer.decode(ids) if self._tokenizer else ""

    def _top(self, entry: Logprob) -> dict[str, float]:
        """As at OpenAI, the token itself is always among them."""
        ranked = entry.top | {entry.token_id: entry.logprob}
        top: dict[str, float] = {}
        for token, logprob in ranked.items():
            top.setdefault(self._name(token), logprob)
        return top

    def _locate(self, ids: list[int], text: bytes) -> list[int]:
        """Where each token starts. A BOS or a space that the tokenizer added takes no room."""
        offsets = []
        at = 0  # in bytes
        characters = 0
        for token in ids:
            offsets.append(characters)
            data = self._bytes(token)
            if not text.startswith(data, at):
                data = data.removeprefix(b" ")
            if text.startswith(data, at):
                at += len(data)
                characters += _characters(data)
        return offsets


def _encoded(items: Iterable[object]) -> msgspec.Raw:
    """A JSON array."""
    remaining = iter(items)
    parts = []
    while batch := list(islice(remaining, _ENCODED_AT_ONCE)):
        parts.append(msgspec.json.encode(batch)[1:-1])
    return msgspec.Raw(b"[%b]" % b",".join(parts))


def _stand_in(token: int) -> bytes:
    return b"token_id:%d" % token


def _opening(index: int) -> Json:
    delta = {"role": "assistant", "content": ""}
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _call(piece: CallPiece, stream: bool) -> Json:
    call: Json = {"function": {"arguments": piece.arguments}}
    if piece.name is not None:
        call |= {"id": call_id(), "type": "function"}
        call["function"]["name"] = piece.name
    return call | {"index": piece.index} if stream else call


def _characters(data: bytes) -> int:
    """How many start in these UTF-8 bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
