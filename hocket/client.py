"""`Client`: `Engine`'s methods, for a running server. It loads neither torch nor Ray."""

import asyncio
import io
import math
import os
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from operator import itemgetter
from typing import Any, Self, cast

import aiohttp
import msgspec

from hocket import wire
from hocket.actors.tasks import each
from hocket.api.errors import from_status
from hocket.outputs import Chunk, Result, Stats, Transcription
from hocket.params import (
    ManyParams,
    Messages,
    SamplingParams,
    TranscriptionParams,
    check_params,
    check_transcription,
    pair_up,
)
from hocket.prompts import AudioFile, Prompt, check_ids, check_text, read_audio, read_embeds
from hocket.runtime.errors import EngineError, InvalidRequestError

_FRAMES = msgspec.msgpack.Decoder(wire.Frame)
_INPUTS_AT_ONCE = 256


class Client:
    """Use it as `async with Client(url) as client`.

    `timeout` bounds each wait for the server, not a whole reply. A request is sent again, up to
    `max_retries` times, only if the server cannot have acted on it or it changes nothing there,
    and never once a chunk has been given out.
    """

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        *,
        timeout: float | None = 600,
        max_retries: int = 4,
        max_concurrency: int = 256,
    ) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=timeout)
        self._max_retries = max_retries
        self._max_concurrency = max_concurrency
        self._pool: aiohttp.ClientSession | None = None

    async def __aenter__(self) -> Self:
        connector = aiohttp.TCPConnector(limit=0)
        self._pool = aiohttp.ClientSession(
            connector=connector, headers=self._headers, timeout=self._timeout
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        pool = self._pool
        self._pool = None
        if pool:
            await pool.close()

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """Closing the iterator closes its connection, which aborts the request."""
        return self._stream("generate", "prompt", prompt, params)

    def chat(
        self, messages: Messages, params: SamplingParams | None = None
    ) -> AsyncGenerator[Chunk, None]:
        return self._stream("chat", "messages", messages, params)

    async def complete(self, prompts: Iterable[Prompt], params: ManyParams = None) -> list[Result]:
        async def run(item: tuple[int, tuple[Prompt, SamplingParams]]) -> Result:
            try:
                return await Result.collect(
                    self._stream("generate", "prompt", *item[1], patient=True)
                )
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{error} (in prompts[{item[0]}])") from None

        pairs = pair_up(prompts, params)
        choices = max((check_params(own).get("n", 1) for _, own in pairs), default=1)
        return await each(run, list(enumerate(pairs)), max(1, self._max_concurrency // choices))

    async def embed(
        self,
        inputs: Iterable[Prompt],
        *,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[list[float]]:
        """If the weights change part of the way through, the earlier inputs are embedded again."""
        plain = [_plain("input", one) for one in ([inputs] if isinstance(inputs, str) else inputs)]
        groups = list(_groups(plain))
        options = {"prompt_name": prompt_name, "truncate_prompt_tokens": truncate_prompt_tokens}
        done: dict[int, Result] = {}

        async def run(index: int) -> None:
            done[index] = await Result.collect(
                self._stream("embed", "input", groups[index], None, True, options)
            )
            done[index] = done.pop(index)  # The latest to finish stands last.

        stale = list(range(len(groups)))
        while stale:
            await each(run, stale, 2)
            newest = next(reversed(done.values())).weights_version
            stale = [index for index in done if done[index].weights_version != newest]
        return [cast(list[float], c.embedding) for i in sorted(done) for c in done[i].choices]

    async def rerank(
        self, query: str, documents: Iterable[str], *, truncate_prompt_tokens: int | None = None
    ) -> list[float]:
        async def run(group: list[str]) -> list[float]:
            body = {
                "query": query,
                "documents": group,
                "return_documents": False,
                "truncate_prompt_tokens": truncate_prompt_tokens,
            }
            async with self._request("/v1/rerank", body, patient=True) as reply:
                results = (await reply.json())["results"]
            return [one["relevance_score"] for one in sorted(results, key=itemgetter("index"))]

        texts = [documents] if isinstance(documents, str) else list(documents)
        if not all(isinstance(text, str) for text in texts):
            raise InvalidRequestError("documents: expected a list of texts")
        return [score for scores in await each(run, list(_groups(texts)), 2) for score in scores]

    async def transcribe(
        self, audio: AudioFile, params: TranscriptionParams | None = None
    ) -> Transcription:
        fields = msgspec.to_builtins(check_transcription(params))
        task = "translations" if fields.pop("translate", False) else "transcriptions"
        fields.setdefault("timestamps", False)
        fields |= {"file": await read_audio(audio), "response_format": "verbose_json"}
        async with self._request(f"/v1/audio/{task}", fields, patient=True) as reply:
            return msgspec.json.decode(await reply.read(), type=Transcription)

    async def update_weights(
        self, source: str | os.PathLike[str], *, revision: str | None = None
    ) -> int:
        """`source` is a checkpoint as the server sees it. This needs the admin key."""
        if not isinstance(source, str | os.PathLike):
            raise InvalidRequestError("source: a server takes a checkpoint, not tensors")
        body = {"source": os.fspath(source), "revision": revision}
        async with self._request(f"{wire.PREFIX}/update_weights", body, repeatable=False) as reply:
            return int((await reply.json())["weights_version"])

    async def stats(self) -> Stats:
        async with self._request("/stats") as reply:
            return msgspec.json.decode(await reply.read(), type=Stats)

    async def _stream(
        self,
        method: str,
        field: str,
        value: Any,
        params: SamplingParams | None,
        patient: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[Chunk, None]:
        if field == "prompt":
            embeds = read_embeds(value)
            value = _plain(field, value) if embeds is None else wire.Embeds.of(embeds)
        body = {**check_params(params), **(options or {}), field: value}
        async with self._request(f"{wire.PREFIX}/{method}", body, patient=patient) as reply:
            while True:
                size = int.from_bytes(await reply.content.readexactly(4))
                match _FRAMES.decode(await reply.content.readexactly(size)):
                    case list() as chunks:
                        for chunk in chunks:
                            yield chunk
                    case wire.Failure(status, message):
                        raise from_status(status, message)
                    case _:
                        await reply.read()  # To its end, so that the connection is used again.
                        return

    @asynccontextmanager
    async def _request(
        self,
        path: str,
        body: Mapping[str, Any] | None = None,
        repeatable: bool = True,
        patient: bool = False,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            data = None if body is None else _payload(body)
        except (TypeError, UnicodeError, RecursionError) as error:
            raise InvalidRequestError(f"the request cannot be sent as JSON: {error}") from None
        try:
            async with await self._send(path, data, repeatable, patient) as reply:
                if reply.status != 200:
                    raise from_status(reply.status, await error_message(reply))
                yield reply
        except TimeoutError as error:
            raise EngineError(f"{self._url} did not answer in time") from error
        except (aiohttp.ClientError, asyncio.IncompleteReadError) as error:
            raise EngineError(f"the connection to {self._url} failed: {error}") from error

    async def _send(
        self, path: str, data: Callable[[], Any] | None, repeatable: bool, patient: bool
    ) -> aiohttp.ClientResponse:
        if self._pool is None:
            raise EngineError("the client is not open: use `async with Client(...)`")
        method = "POST" if data else "GET"
        statuses = (408, 429, 502, 503) if repeatable else (408, 429)
        attempt = 0
        patience = time.monotonic() + (self._timeout.sock_read or math.inf)
        while True:
            last = attempt >= self._max_retries
            try:
                reply = await self._pool.request(
                    method, self._url + path, data=data() if data else None
                )
                waits = patient and reply.status == 429 and time.monotonic() < patience
                if not waits and (last or reply.status not in statuses):
                    return reply
                reply.release()
            except aiohttp.ClientConnectionError as error:
                unsent = isinstance(error, aiohttp.ClientConnectorError)
                if last or isinstance(error, TimeoutError) or not (unsent or repeatable):
                    raise
            await asyncio.sleep(0.25 * 2 ** min(attempt, 4) * random.uniform(0.5, 1.5))
            attempt += 1


async def error_message(reply: aiohttp.ClientResponse) -> str:
    text = await reply.text(errors="replace")
    try:
        return str(msgspec.json.decode(text)["error"]["message"])
    except (ValueError, KeyError, TypeError):  # From a proxy in front of the server.
        return f"HTTP {reply.status}: {text[:200]}"


def _payload(body: Mapping[str, Any]) -> Callable[[], Any]:
    """Makes it anew for each attempt: as JSON, or as a form if it has a file."""
    file = body.get("file")
    if not isinstance(file, bytes):
        data = msgspec.json.encode(body)
        return lambda: aiohttp.BytesPayload(data, content_type="application/json")
    if len(file) > wire.MAX_FILE_BYTES:
        raise InvalidRequestError(f"file: may have at most {wire.MAX_FILE_BYTES} bytes")
    texts = {name: check_text(name, str(value)) for name, value in body.items() if name != "file"}
    return lambda: aiohttp.FormData(texts | {"file": io.BytesIO(file)})


def _plain(field: str, prompt: Prompt) -> str | list[int]:
    return check_text(field, prompt) if isinstance(prompt, str) else check_ids(field, prompt)


def _groups(inputs: list[Any]) -> Iterable[list[Any]]:
    """Runs of inputs that fit one request. No character or token id takes over 12 bytes of JSON."""
    group: list[Any] = []
    size = 0
    for one in inputs:
        if group and (len(group) == _INPUTS_AT_ONCE or size + 12 * len(one) > wire.MAX_BODY_BYTES):
            yield group
            group = []
            size = 0
        group.append(one)
        size += 12 * len(one) + 4
    if group:
        yield group
