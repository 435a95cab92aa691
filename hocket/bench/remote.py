"""Streamed completions from any OpenAI-compatible server, as chunks."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from hocket.bench.measure import Generate
from hocket.client.session import base_url, check_reply, open_session
from hocket.outputs import Chunk, Usage
from hocket.params import SamplingParams
from hocket.runtime.errors import EngineError


class _Choice(msgspec.Struct):
    text: str = ""


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: object = None


@asynccontextmanager
async def openai_stream(
    url: str, api_key: str | None = None, model: str | None = None
) -> AsyncIterator[Generate]:
    """Without a `model`, the first that the server lists is used."""
    base = base_url(url) + "/v1"
    events = msgspec.json.Decoder(_Event)

    async def generate(prompt: list[int], params: SamplingParams) -> AsyncIterator[Chunk]:
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        body = {"model": model, "prompt": prompt, **streaming, **msgspec.to_builtins(params)}
        async with pool.post(f"{base}/completions", json=body) as reply:
            await check_reply(reply)
            async for line in reply.content:
                if line.startswith(b"data:") and b"{" in line:
                    event = events.decode(line[5:])
                    if event.error:
                        raise EngineError(f"the server failed: {event.error}")
                    counts = event.usage
                    usage = (
                        Usage(counts.prompt_tokens, counts.completion_tokens, 0) if counts else None
                    )
                    yield Chunk(text="".join(choice.text for choice in event.choices), usage=usage)

    try:
        async with open_session(url, api_key, timeout=600) as pool:
            if model is None:
                async with pool.get(f"{base}/models") as listing:
                    await check_reply(listing)
                    model = (await listing.json())["data"][0]["id"]
            yield generate
    except aiohttp.ClientError as error:
        raise EngineError(f"the connection to {url} failed: {error}") from error
