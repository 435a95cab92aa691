"""Gives the chunks of Python's callers a reply's parts: its content, reasoning and tool calls."""

import secrets
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from hocket.chat.replies import CallPiece, ReplyForm, ReplyParser
from hocket.outputs import Chunk, ToolCall
from hocket.params import SamplingParams, reply_class


def call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


async def with_parts(
    stream: AsyncGenerator[Chunk, None], form: ReplyForm
) -> AsyncGenerator[Chunk, None]:
    parsers: dict[int, ReplyParser] = defaultdict(lambda: ReplyParser(form))
    is_plain = form.is_plain
    async with aclosing(stream):
        async for chunk in stream:
            if is_plain:
                chunk.content = chunk.text
            else:
                piece = parsers[chunk.index].push(chunk.text, chunk.finish_reason is not None)
                chunk.content = piece.answer
                chunk.reasoning = piece.thinking
                chunk.tool_calls = list(map(_call, piece.calls))
            yield chunk


def with_parsed(
    stream: AsyncGenerator[Chunk, None], params: SamplingParams | None
) -> AsyncGenerator[Chunk, None]:
    """Where the schema is a class, a choice that it accepts ends with an instance."""
    schema_class = reply_class(params)
    return _with_instances(stream, schema_class) if schema_class else stream


async def _with_instances(
    stream: AsyncGenerator[Chunk, None], schema_class: Any
) -> AsyncGenerator[Chunk, None]:
    contents: dict[int, list[str]] = defaultdict(list)
    async with aclosing(stream):
        async for chunk in stream:
            contents[chunk.index].append(chunk.content)
            if chunk.finish_reason == "stop":
                with suppress(ValueError):  # Its own validators may ask more than its schema.
                    chunk.parsed = schema_class.model_validate_json("".join(contents[chunk.index]))
            yield chunk


def _call(piece: CallPiece) -> ToolCall:
    if piece.name is None:
        return ToolCall(index=piece.index, arguments=piece.arguments)
    return ToolCall(index=piece.index, id=call_id(), name=piece.name, arguments=piece.arguments)
