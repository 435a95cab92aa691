"""Writes a response, whole or as events."""

import secrets
import time
from itertools import count
from typing import Any

from hocket.api.blocks import Block, BlockWriter
from hocket.api.body import Json
from hocket.api.openai.logprobs import ContentLogprobs
from hocket.api.responses.read import ResponseRequest
from hocket.api.responses.tools import CUSTOM_ARGUMENT
from hocket.chat.messages import parse_arguments
from hocket.chat.parts import call_id
from hocket.chat.replies import Piece
from hocket.engine.jobs import Job
from hocket.outputs import Chunk, Usage
from hocket.text.tokenizer import Tokenizer

# By an item's type: how its id begins, and the stem of the events that carry its text.
_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
}
_STEMS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


class ResponseWriter(BlockWriter):
    def __init__(
        self, request: ResponseRequest, jobs: list[Job], model: str, tokenizer: Tokenizer
    ) -> None:
        (job,) = jobs
        super().__init__(job)
        self._request = request
        self._tokenizer = tokenizer
        self._numbers = count()
        self._output: list[Json] = []
        self._item: Json = {}  # the open one, as it was announced
        self._where: Json = {}  # how events point to its text
        self._thoughts: list[str] = []
        wants_logprobs = request.params.logprobs is not None
        self._speller = ContentLogprobs(tokenizer, job) if wants_logprobs else None
        self._unsent_logprobs: list[Any] = []
        self._item_logprobs: list[Any] = []
        self._head: Json = request.echoed | {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "background": False,
            "store": False,
            "previous_response_id": None,
            "service_tier": "default",
            "max_output_tokens": job.max_tokens,
            "temperature": job.sampling.temperature,
            "top_p": job.sampling.top_p,
            "presence_penalty": job.sampling.presence_penalty,
            "frequency_penalty": job.sampling.frequency_penalty,
        }

    def _reply(self) -> Json:
        return self._head | {"output": self._output.copy()}

    def _send(self, kind: str, **rest: Any) -> None:
        number = next(self._numbers)
        self._events.append({"type": f"response.{kind}", "sequence_number": number, **rest})

    def _note(self, chunk: Chunk, piece: Piece) -> None:
        if self._speller:
            self._unsent_logprobs += self._speller.push(chunk, piece.spans)
        if piece.thinking:
            self._thoughts.append(piece.thinking)
            if not self._request.with_reasoning:
                piece.thinking = ""

    def _begin_reply(self) -> None:
        self._send("created", response=self._reply())
        self._send("in_progress", response=self._reply())

    def _begin_block(self, block: Block) -> None:
        item = self._new_item(block)
        item["id"] = f"{_ID_PREFIXES[item['type']]}_{secrets.token_hex(16)}"
        item["status"] = "in_progress"
        self._item = item
        self._item_logprobs = []
        self._where = {"item_id": item["id"], "output_index": len(self._output)}
        self._send("output_item.added", output_index=len(self._output), item=item)
        if block.kind != "call":
            self._where["content_index"] = 0
            self._send("content_part.added", **self._where, part=_part(block, "", []))

    def _new_item(self, block: Block) -> Json:
        if block.kind == "thought":
            return {"type": "reasoning", "summary": [], "content": []}
        if block.kind == "text":
            return {"type": "message", "role": "assistant", "content": []}
        item = {"call_id": call_id(), "name": block.name}
        tool = self._request.tools.get(block.name)
        if tool and tool.namespace:
            item |= {"name": tool.name, "namespace": tool.namespace}
        if tool and tool.is_custom:
            return {"type": "custom_tool_call", **item, "input": ""}
        return {"type": "function_call", **item, "arguments": ""}

    def _extend_block(self, block: Block, text: str) -> None:
        kind = self._item["type"]
        if kind == "message":
            logprobs = self._take_logprobs()
            self._send("output_text.delta", **self._where, delta=text, logprobs=logprobs)
        elif kind != "custom_tool_call":  # Its text is known only once its arguments parse.
            self._send(f"{_STEMS[kind]}.delta", **self._where, delta=text)

    def _take_logprobs(self) -> list[Any]:
        taken = self._unsent_logprobs
        self._unsent_logprobs = []
        self._item_logprobs += taken
        return taken

    def _end_block(self, block: Block, is_cut: bool) -> None:
        kind = self._item["type"]
        done = f"{_STEMS[kind]}.done"
        text = block.text
        item = self._item | {"status": "incomplete" if is_cut else "completed"}
        if kind == "function_call":
            item["arguments"] = text
            self._send(done, **self._where, name=item["name"], arguments=text)
        elif kind == "custom_tool_call":
            item["input"] = _custom_input(text)
            self._send(f"{_STEMS[kind]}.delta", **self._where, delta=item["input"])
            self._send(done, **self._where, input=item["input"])
        elif kind == "reasoning":
            self._send(done, **self._where, text=text)
        else:
            if self._unsent_logprobs:  # A token is spelled only once all of its text is decided.
                self._extend_block(block, "")
            self._send(done, **self._where, text=text, logprobs=self._item_logprobs)
        if block.kind != "call":
            item["content"] = [_part(block, text, self._item_logprobs)]
            self._send("content_part.done", **self._where, part=item["content"][0])
        self._send("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _end_reply(self, last: Chunk) -> None:
        assert last.usage is not None
        usage = last.usage
        thought = "".join(self._thoughts)
        thought_tokens = len(self._tokenizer.encode_now(thought, False)) if thought else 0
        self._head["usage"] = _usage(usage, min(thought_tokens, usage.completion_tokens))
        if last.finish_reason == "length":
            self._head["status"] = "incomplete"
            self._head["incomplete_details"] = {"reason": "max_output_tokens"}
        elif last.finish_reason == "abort":
            self._head["status"] = "cancelled"
        else:
            self._head["status"] = "completed"
            self._head["completed_at"] = int(time.time())
        # As at vLLM, whatever the status. The `openai` package's stream helper needs this event.
        self._send("completed", response=self._reply())


def write_count(tokens: int) -> Json:
    return {"object": "response.input_tokens", "input_tokens": tokens}


def write_failure(error: Json, events_sent: int) -> Json:
    """The API documents these keys at the top, and the `openai` package raises on `error`."""
    return error | {"type": "error", "sequence_number": events_sent, "error": error}


def _usage(usage: Usage, reasoning_tokens: int) -> Json:
    """vLLM's counts by turn are of tools that a server runs, and are empty without any."""
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": 0,
            "input_tokens_per_turn": [],
            "cached_tokens_per_turn": [],
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {
            "reasoning_tokens": reasoning_tokens,
            "tool_output_tokens": 0,
            "output_tokens_per_turn": [],
            "tool_output_tokens_per_turn": [],
        },
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _part(block: Block, text: str, logprobs: list[Any]) -> Json:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _custom_input(arguments: str) -> str:
    """Arguments of any other shape arrive as they were written."""
    match parse_arguments(arguments):
        case {**parsed} if parsed.keys() == {CUSTOM_ARGUMENT}:
            text = parsed[CUSTOM_ARGUMENT]
            return text if isinstance(text, str) else arguments
    return arguments
