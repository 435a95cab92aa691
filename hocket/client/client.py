"""`Client`: `Engine`'s methods, for a running server."""

import os
import secrets
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import partial
from operator import itemgetter
from typing import Any, Self, Unpack, cast
from urllib.parse import quote

import msgspec

from hocket import wire
from hocket.actors.tasks import each, off_loop
from hocket.bulk import Progress, as_finished, counting, in_order
from hocket.chat.parts import with_parsed
from hocket.chat.tools import ChatArguments, check_unused, read_options
from hocket.client.connection import Connection, Request, back_off
from hocket.client.payloads import groups, plain_prompt
from hocket.client.streams import ResumedStream, all_chunks, read_ahead
from hocket.client.vectors import KEEPS_CHANGING, MOST_PASSES, Embeddings
from hocket.outputs import Chunk, Result, Stats, Transcription
from hocket.params import (
    AnyPrompt,
    ManyParams,
    Messages,
    SamplingParams,
    TranscriptionParams,
    check_params,
    check_transcription,
    is_conversation,
    pair_up,
)
from hocket.prompts import AudioFile, Prompt, read_audio
from hocket.runtime.errors import InvalidRequestError, WeightsChangedError
from hocket.uploads import pack


class Client:
    """Use it as `async with Client(url) as client`. `model` picks one of a server's several.

    `timeout` bounds each wait for the server, not a whole reply. A request is sent again, up to
    `max_retries` times, only if the server cannot have acted on it or it changes nothing there.
    A server that goes away is waited for, up to `resume_timeout`, and its streams go on.
    """

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        *,
        model: str | None = None,
        timeout: float | None = 600,
        max_retries: int = 4,
        max_concurrency: int = 256,
        resume_timeout: float = 120,
    ) -> None:
        self._model = model
        self._connection = Connection(
            url, api_key, timeout, max_retries, max_concurrency, resume_timeout
        )

    async def __aenter__(self) -> Self:
        self._connection.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.close()

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """Closing the iterator closes its connection, which aborts the request."""
        return read_ahead(self._stream(prompt, params, None))

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        **chat: Unpack[ChatArguments],
    ) -> AsyncGenerator[Chunk, None]:
        return read_ahead(self._stream(messages, params, chat))

    async def complete(
        self,
        prompts: Iterable[AnyPrompt],
        params: ManyParams = None,
        *,
        return_exceptions: bool = False,
        progress: Progress = False,
        **chat: Unpack[ChatArguments],
    ) -> list[Any]:
        """A `Result` for each prompt or conversation, in order."""
        if isinstance(params, Sequence) and not return_exceptions:
            for own in params:  # before any is sent
                check_params(own)
        return await in_order(
            self.as_completed(
                prompts, params, return_exceptions=return_exceptions, progress=progress, **chat
            )
        )

    def as_completed(
        self,
        prompts: Iterable[AnyPrompt],
        params: ManyParams = None,
        *,
        return_exceptions: bool = False,
        progress: Progress = False,
        **chat: Unpack[ChatArguments],
    ) -> AsyncGenerator[tuple[int, Any], None]:
        """Each prompt's place and `Result`, as it finishes. Prompts are read as there is room."""
        options = read_options(chat)
        group = _new_group()

        async def run(pair: tuple[Any, Any]) -> Result:
            prompt, own = pair
            if is_conversation(prompt):
                return await Result.collect(self._stream(prompt, own, chat, group))
            check_unused(options)
            return await Result.collect(self._stream(prompt, own, None, group))

        at_once = self._connection.max_concurrency
        pairs = pair_up(prompts, params)
        return as_finished(run, pairs, at_once, "prompts", return_exceptions, progress)

    async def embed(
        self,
        inputs: Iterable[Prompt],
        *,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        lora: str | None = None,
        return_exceptions: bool = False,
        progress: Progress = False,
    ) -> list[Any]:
        options = {"prompt_name": prompt_name, "truncate_prompt_tokens": truncate_prompt_tokens}
        group = _new_group()

        async def fetch(some: list[Any]) -> list[Chunk]:
            body = self._named(options | {"input": some, "model": lora})
            request = Request(f"{wire.PREFIX}/embed", body, group, patient=True)
            return await all_chunks(self._connection, request)

        inputs = [inputs] if isinstance(inputs, str) else list(inputs)
        with counting(progress, len(inputs)) as advance:
            return await Embeddings(fetch, return_exceptions, advance).of(inputs)

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate_prompt_tokens: int | None = None,
        lora: str | None = None,
    ) -> list[float]:
        texts = [documents] if isinstance(documents, str) else list(documents)
        if not all(isinstance(text, str) for text in texts):
            raise InvalidRequestError("documents: expected a list of texts")

        async def run(places: list[int], fingerprint: str | None) -> list[float]:
            body = {
                "model": lora,
                "query": query,
                "documents": [texts[place] for place in places],
                "return_documents": False,
                "truncate_prompt_tokens": truncate_prompt_tokens,
            }
            results = (await self.post("/v1/rerank", body, fingerprint=fingerprint))["results"]
            return [one["relevance_score"] for one in sorted(results, key=itemgetter("index"))]

        requests = list(groups(texts, range(len(texts))))
        for attempt in range(MOST_PASSES):  # If the weights change on the way, it begins again.
            fingerprint = (await self.model(lora))["fingerprint"] if len(requests) > 1 else None
            with suppress(WeightsChangedError):
                parts = await each(partial(run, fingerprint=fingerprint), requests, 2)
                return [score for scores in parts for score in scores]
            await back_off(attempt)
        raise WeightsChangedError(KEEPS_CHANGING)

    async def transcribe(
        self, audio: AudioFile, params: TranscriptionParams | None = None
    ) -> Transcription:
        fields = msgspec.to_builtins(check_transcription(params))
        task = "translations" if fields.pop("translate", False) else "transcriptions"
        fields.setdefault("timestamps", False)
        if "lora" in fields:
            fields["model"] = fields.pop("lora")
        fields |= {"file": await read_audio(audio), "response_format": "verbose_json"}
        return msgspec.convert(await self.post(f"/v1/audio/{task}", fields), Transcription)

    async def post(
        self,
        path: str,
        body: Mapping[str, Any],
        *,
        fingerprint: str | None = None,
        group: str | None = None,
    ) -> Any:
        """The reply of one of OpenAI's routes, as JSON or text. It waits for room in the queue.

        With a `fingerprint`, a model that has another raises `WeightsChangedError`. Requests of one
        `group` share the server's time as if they were one.
        """
        given = {wire.FINGERPRINT_HEADER: fingerprint, wire.GROUP_HEADER: group}
        headers = {name: value for name, value in given.items() if value}
        request = Request(path, self._named(body), headers, patient=True)
        async with self._connection.places(1):
            media_type, content = await self._connection.fetch(request)
        return content.decode() if media_type == "text/plain" else msgspec.json.decode(content)

    # These need the admin key, and reach every replica. A path is as the server sees it.

    async def update_weights(
        self, source: Any, mode: str = "wait", *, revision: str | None = None
    ) -> int:
        """`source` is a checkpoint, or named tensors, which are uploaded."""
        body = {"source": await _sent(source), "mode": mode, "revision": revision}
        content = await self._change(wire.UPDATE_PATH, body)
        return int(msgspec.json.decode(content)["weights_version"])

    async def load_lora(
        self, name: str, source: Any, *, config: Any = None, revision: str | None = None
    ) -> None:
        """`source` is a folder, a hub id, or named tensors with their `config`."""
        if hasattr(config, "to_dict"):  # PEFT's `LoraConfig`
            config = config.to_dict()
        body = {"name": name, "source": await _sent(source), "config": config, "revision": revision}
        await self._change(wire.LOAD_LORA_PATH, body)

    async def unload_lora(self, name: str) -> None:
        await self._change(wire.UNLOAD_LORA_PATH, {"name": name})

    async def sleep(self, level: int = 1, mode: str = "wait") -> None:
        await self._change(wire.SLEEP_PATH, {"level": level, "mode": mode})

    async def wake_up(self) -> None:
        await self._change(wire.WAKE_PATH, {})

    async def is_sleeping(self) -> bool:
        return bool(msgspec.json.decode(await self._get("/is_sleeping"))["is_sleeping"])

    async def _change(self, path: str, body: Mapping[str, Any]) -> bytes:
        """It takes no place, since the requests that hold them all may be waiting for it."""
        request = Request(path, self._named(body), repeatable=False)
        return (await self._connection.fetch(request))[1]

    async def stats(self) -> Stats:
        """Of `model`, or else of all the server's models together."""
        return msgspec.json.decode(await self._get("/stats"), type=Stats)

    async def model(self, lora: str | None = None) -> dict[str, Any]:
        """Its `id`, `max_model_len`, `capacity` and `fingerprint`, or an adapter's."""
        card = await self._get(f"{wire.PREFIX}/model", lora)
        return msgspec.json.decode(card, type=dict[str, Any])

    async def _get(self, path: str, name: str | None = None) -> bytes:
        """It takes no place, so that a program can watch its own load."""
        name = self._model if name is None else name
        query = "" if name is None else f"?model={quote(name, safe='')}"
        return (await self._connection.fetch(Request(path + query)))[1]

    def _named(self, body: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._model is None or body.get("model") is not None:
            return body
        return {**body, "model": self._model}

    async def _stream(
        self,
        prompt: AnyPrompt,
        params: SamplingParams | None,
        chat: ChatArguments | None,
        group: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[Chunk, None]:
        """Without `chat` it is a completion. One of a `group` waits for room in the queue."""
        body = check_params(params)
        if chat is None:
            path = f"{wire.PREFIX}/generate"
            body["prompt"] = plain_prompt(cast(Prompt, prompt))
        else:
            read_options(chat)
            path = f"{wire.PREFIX}/chat"
            body |= {"messages": prompt, **chat}
        request = Request(path, self._named(body), group or {}, patient=bool(group))
        stream = with_parsed(ResumedStream(self._connection, request).chunks(), params)
        async with aclosing(stream):
            async for chunk in stream:
                yield chunk


async def _sent(source: Any) -> str | bytes:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return await off_loop(pack, source)


def _new_group() -> dict[str, str]:
    """The header by which the server shares its time with many requests as if they were one."""
    return {wire.GROUP_HEADER: secrets.token_hex(8)}
