"""Writes Anthropic's message, whole or as events, and its errors."""

import json
import secrets
from typing import Any

import msgspec

from hocket.api.anthropic.read import MessageRequest
from hocket.api.blocks import Block, BlockWriter
from hocket.api.body import Json
from hocket.chat.messages import call_as_text
from hocket.engine.jobs import Job
from hocket.outputs import Chunk
from hocket.runtime.errors import ContextLengthError
from hocket.text.tokenizer import Tokenizer

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])


class MessageWriter(BlockWriter):
    """A call's input has to be an object, so a call is sent once it is whole."""

    def __init__(self, request: MessageRequest, jobs: list[Job], model: str, _: Tokenizer) -> None:
        (job,) = jobs
        super().__init__(job)
        self._counts_cached = request.asks_for_caching
        was_clamped = job.fills_context and job.max_tokens != request.params.max_tokens
        self._length_reason = "model_context_window_exceeded" if was_clamped else "max_tokens"
        self._content: list[Json] = []
        self._head: Json = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(job.prompt_len, cached=0, output=0),
        }

    def _reply(self) -> Json:
        return self._head | {"content": self._content.copy()}

    def _send(self, step: str, **rest: Any) -> None:
        self._events.append({"type": f"content_block_{step}", "index": len(self._content), **rest})

    def _begin_reply(self) -> None:
        self._events.append({"type": "message_start", "message": self._reply()})

    def _begin_block(self, block: Block) -> None:
        if block.kind == "thought":
            self._send("start", content_block={"type": "thinking", "thinking": "", "signature": ""})
        elif block.kind == "text":
            self._send("start", content_block={"type": "text", "text": ""})

    def _extend_block(self, block: Block, text: str) -> None:
        if block.kind == "thought":
            self._send("delta", delta={"type": "thinking_delta", "thinking": text})
        elif block.kind == "text":
            self._send("delta", delta={"type": "text_delta", "text": text})

    def _end_block(self, block: Block, is_cut: bool) -> None:
        if block.kind == "thought":
            signature = secrets.token_hex(16)  # Clients send back only a thought that has one.
            self._send("delta", delta={"type": "signature_delta", "signature": signature})
            whole = {"type": "thinking", "thinking": block.text, "signature": signature}
        elif block.kind == "text":
            whole = {"type": "text", "text": block.text}
        else:
            whole = self._send_call(block)
        self._send("stop")
        self._content.append(whole)

    def _send_call(self, call: Block) -> Json:
        arguments = _as_object(call.text)
        if arguments is None:
            text = call_as_text(call.name, call.text)
            self._begin_block(Block("text"))
            self._extend_block(Block("text"), text)
            return {"type": "text", "text": text}
        use = {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": call.name}
        self._send("start", content_block=use | {"input": {}})
        self._send("delta", delta={"type": "input_json_delta", "partial_json": arguments})
        # The model's line breaks would split a row of a batch job's results.
        return use | {"input": msgspec.Raw(msgspec.json.format(arguments, indent=-1))}

    def _end_reply(self, last: Chunk) -> None:
        assert last.usage is not None
        ending: Json = {"stop_reason": "end_turn", "stop_sequence": None}
        if last.finish_reason == "length":
            ending["stop_reason"] = self._length_reason
        elif last.finish_reason == "abort":  # Sent back as it is, the reply goes on.
            ending["stop_reason"] = "pause_turn"
        elif any(block["type"] == "tool_use" for block in self._content):
            ending["stop_reason"] = "tool_use"
        elif isinstance(last.stop_reason, str):
            ending = {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        cached = last.usage.cached_tokens if self._counts_cached else 0
        usage = _usage(last.usage.prompt_tokens, cached, last.usage.completion_tokens)
        self._head |= ending | {"usage": usage}
        self._events.append({"type": "message_delta", "delta": ending, "usage": usage})
        self._events.append({"type": "message_stop"})


def write_count(tokens: int) -> Json:
    return {"input_tokens": tokens, "context_management": {"original_input_tokens": tokens}}


def write_error(status: int, error: Json) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    error = error | {"type": kind}
    if error.get("param") == "thread":  # On this, the `anthropic` package goes on without one.
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}


def too_long(error: ContextLengthError) -> ContextLengthError:
    """In the words on which Anthropic's clients shorten a conversation, or lower `max_tokens`."""
    if error.prompt_tokens is None or error.context is None:
        return ContextLengthError(f"{error} The prompt is too long.")
    if error.prompt_tokens < error.context:
        sizes = f"{error.prompt_tokens} + {error.max_tokens} > {error.context}"
        return ContextLengthError(
            f"max_tokens: input length and `max_tokens` exceed context limit: {sizes}"
        )
    sizes = f"{error.prompt_tokens} tokens > {error.context - 1} maximum"
    return ContextLengthError(f"messages: prompt is too long: {sizes}")


def _usage(prompt: int, cached: int, output: int) -> Json:
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }


def _as_object(arguments: str) -> str | None:
    """Valid JSON, as it was written if it is. Models put raw line breaks in strings."""
    try:
        _OBJECT.decode(arguments)
    except (ValueError, RecursionError):
        try:
            mended = json.dumps(json.loads(arguments, strict=False), ensure_ascii=False)
            _OBJECT.decode(mended)
        except (ValueError, RecursionError):
            return None
        return mended
    return arguments
