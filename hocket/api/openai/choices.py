"""Chunks as the `choices` of OpenAI's replies. A whole reply is a stream of one chunk a choice."""

from collections import defaultdict
from functools import cache, cached_property

from hocket.api.body import Json
from hocket.api.openai.logprobs import (
    ContentLogprobs,
    PromptLogprobs,
    id_name,
    json_array,
    token_name,
)
from hocket.api.openai.request import CompletionRequest
from hocket.chat.lexer import Span
from hocket.chat.parts import call_id
from hocket.chat.replies import CallPiece, ReplyParser
from hocket.engine.jobs import Job
from hocket.outputs import Chunk
from hocket.runtime.messages import Logprob
from hocket.text.tokenizer import Tokenizer

_ABSENT = {"refusal": None, "reasoning": None}  # in a whole message


class _Choices:
    def __init__(self, request: CompletionRequest, tokenizer: Tokenizer | None) -> None:
        self.openings: list[Json] = []  # what a stream sends before its first chunk
        self._request = request
        self._tokenizer = tokenizer
        self._with_token_ids = request.with_token_ids

    def of_prompt(self, first: Chunk) -> Json:
        """What a reply says of a choice's prompt. A whole one has every key, as vLLM's has."""
        request = self._request
        said: Json = {} if request.stream else {"prompt_token_ids": None, "prompt_logprobs": None}
        if request.with_token_ids:
            said["prompt_token_ids"] = first.prompt_token_ids
        if first.prompt_logprobs and request.params.prompt_logprobs is not None:
            said["prompt_logprobs"] = self._prompt_logprobs(first.prompt_logprobs)
        if request.with_prompt_text:
            said["prompt_text"] = self._decoded(first.prompt_token_ids or [])
        return said

    @cached_property
    def _prompt_logprobs(self) -> PromptLogprobs:
        return PromptLogprobs(self._tokenizer)

    def _decoded(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids) if self._tokenizer else ""

    def _choice(self, chunk: Chunk, content: Json, logprobs: Json | None) -> Json:
        choice = {"index": chunk.index, **content, "logprobs": logprobs}
        choice["finish_reason"] = chunk.finish_reason
        if chunk.finish_reason:
            choice["stop_reason"] = chunk.stop_reason
            choice["token_ids"] = None
        if self._with_token_ids:
            choice["token_ids"] = chunk.token_ids
        return choice


class ChatChoices(_Choices):
    def __init__(self, request: CompletionRequest, tokenizer: Tokenizer, job: Job) -> None:
        super().__init__(request, tokenizer)
        self._content_logprobs = ContentLogprobs(tokenizer, job, request.ids_as_tokens)
        self._parsers: dict[int, ReplyParser] = defaultdict(lambda: ReplyParser(job.form))
        self._echoed = _echoed_message(request)
        # Whoever asks for ids pairs each with a logprob. But they would spell a hidden thought.
        self._lists_every_token = request.with_token_ids or request.ids_as_tokens
        if job.form.may_think and not request.with_reasoning:
            self._with_token_ids = False
            self._lists_every_token = False
        # The `openai` package's stream helper files choices in the order that they start in, and
        # counts the logprobs of a later choice's first event twice. So several start empty.
        if request.stream and job.n > 1:
            self.openings = [_opening(index) for index in range(job.n)]

    def __call__(self, chunk: Chunk) -> Json:
        parser = self._parsers[chunk.index]
        stream = self._request.stream
        piece = parser.push(chunk.text, chunk.finish_reason is not None)
        message: Json = {"content": piece.answer or (None if parser.calls else "")}
        if chunk.prompt_token_ids is not None:
            if not self.openings:
                message["role"] = "assistant"
            if self._echoed:
                message["content"] = self._echoed + piece.answer
        if piece.thinking and self._request.with_reasoning:
            # Clients know it by one name or the other.
            message["reasoning"] = piece.thinking
            message["reasoning_content"] = piece.thinking
        if piece.calls:
            message["tool_calls"] = [_call(call, stream) for call in piece.calls]
        content = {"delta": message} if stream else {"message": _ABSENT | message}
        choice = self._choice(chunk, content, self._logprobs(chunk, piece.spans))
        if chunk.finish_reason == "stop" and parser.called:
            choice["finish_reason"] = "tool_calls"
        return choice

    def _logprobs(self, chunk: Chunk, content: list[Span]) -> Json | None:
        if chunk.logprobs is None:
            return None
        if self._lists_every_token:
            entries = self._content_logprobs.of_every_token(chunk)
        else:
            entries = self._content_logprobs.push(chunk, content)
        return {"content": json_array(entries), "refusal": None}


class TextChoices(_Choices):
    def __init__(self, request: CompletionRequest, tokenizer: Tokenizer | None, job: Job) -> None:
        super().__init__(request, tokenizer)
        self._offsets: dict[int, int] = {}
        self._hidden = job.hidden(tokenizer) if tokenizer else frozenset()
        token_bytes = cache(tokenizer.token_bytes if tokenizer else lambda _: b"")
        self._bytes = token_bytes
        by_id = request.ids_as_tokens or tokenizer is None
        self._name = cache(id_name if by_id else lambda token: token_name(token_bytes(token)))

    def __call__(self, chunk: Chunk) -> Json:
        echoed = chunk.prompt_token_ids if self._request.echo else None
        prompt = self._prompt_text(chunk.index, echoed) if echoed else ""
        logprobs = None if chunk.logprobs is None else self._logprobs(chunk, echoed or [], prompt)
        choice = self._choice(chunk, {"text": prompt + chunk.text}, logprobs)
        if chunk.prompt_token_ids is not None:
            choice |= self.of_prompt(chunk)
        return choice

    def _logprobs(self, chunk: Chunk, echoed: list[int], prompt: str) -> Json:
        prompt_entries = chunk.prompt_logprobs if echoed else None
        entries = [*(prompt_entries or []), *(chunk.logprobs or [])]
        offsets = self._locate(echoed, prompt.encode())
        offset = self._offsets.get(chunk.index, len(prompt))
        for token in chunk.token_ids:
            offsets.append(offset)
            if token not in self._hidden:
                offset += _characters(self._bytes(token))
        self._offsets[chunk.index] = offset
        return {
            "tokens": [self._name(token) for token in (*echoed, *chunk.token_ids)],
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": json_array(entry and self._top(entry) for entry in entries),
            "text_offset": offsets,
        }

    def _prompt_text(self, index: int, ids: list[int]) -> str:
        request = self._request
        if request.with_token_ids:  # As in vLLM, its ids stand for it.
            return ""
        prompt = request.prompts[index // (request.params.n or 1)]
        if isinstance(prompt, str) and request.params.truncate_prompt_tokens is None:
            return prompt
        return self._decoded(ids)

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


def _echoed_message(request: CompletionRequest) -> str:
    """The text of the last message, if `echo` asks for it and the reply is in the same role."""
    if not (request.echoes_message and request.messages):
        return ""
    last = request.messages[-1]
    if request.options.add_generation_prompt and last["role"] != "assistant":
        return ""
    content = last.get("content") or ""
    if isinstance(content, str):
        return content
    texts = (part if isinstance(part, str) else part.get("text") for part in content)
    return "\n".join(text for text in texts if isinstance(text, str))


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
