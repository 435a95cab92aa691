"""`Engine`'s methods, as a deployment handle calls them. `model` names a model or an adapter."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from hocket.api.service import one_lora, with_lora
from hocket.outputs import Chunk, Stats
from hocket.params import (
    ManyParams,
    Messages,
    SamplingParams,
    TranscriptionParams,
    check_params,
    check_transcription,
)
from hocket.prompts import AudioFile, Prompt
from hocket.serve.directory import Model
from hocket.serve.gateway import Gateway


class HandleMethods:
    _gateway: Gateway

    async def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, *, model: str | None = None
    ) -> AsyncGenerator[Chunk, None]:
        found, params = await self._find_for(params, model)
        async with aclosing(found.stream("generate", prompt, params)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        model: str | None = None,
        **chat: Any,
    ) -> AsyncGenerator[Chunk, None]:
        found, params = await self._find_for(params, model)
        async with aclosing(found.stream("chat", messages, params, **chat)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def complete(
        self, prompts: Any, params: ManyParams = None, *, model: str | None = None, **options: Any
    ) -> Any:
        found, params = await self._find_for(params, model)
        return await found.call("complete", prompts, params, **options)

    async def embed(
        self, *args: Any, model: str | None = None, lora: str | None = None, **options: Any
    ) -> Any:
        found, named = await self._find(model, lora)
        return await found.call("embed", *args, lora=one_lora(lora, named), **options)

    async def rerank(
        self, *args: Any, model: str | None = None, lora: str | None = None, **options: Any
    ) -> Any:
        found, named = await self._find(model, lora)
        return await found.call("rerank", *args, lora=one_lora(lora, named), **options)

    async def transcribe(
        self,
        audio: AudioFile,
        params: TranscriptionParams | None = None,
        *,
        model: str | None = None,
    ) -> Any:
        params = check_transcription(params)
        found, named = await self._find(model, params.lora)
        return await found.call("transcribe", audio, with_lora(params, named))

    async def update_weights(self, *args: Any, model: str | None = None, **options: Any) -> Any:
        found = await self._gateway.directory.find(model)
        return await found.call("update_weights", *args, **options)

    async def sleep(self, *args: Any, model: str | None = None, **options: Any) -> None:
        found = await self._gateway.directory.find(model)
        await found.call("sleep", *args, **options)

    async def wake_up(self, *, model: str | None = None) -> None:
        found = await self._gateway.directory.find(model)
        await found.call("wake_up")

    async def load_lora(
        self, name: str, source: Any, *, model: str | None = None, **options: Any
    ) -> None:
        admin = self._gateway.admin
        await admin.load_lora(await admin.model_for_lora(name, model), name, source, **options)

    async def unload_lora(self, name: str, *, model: str | None = None) -> None:
        owner = await self._gateway.admin.owner_of_lora(name, model)
        await owner.call("unload_lora", name)

    async def stats(self, *, model: str | None = None) -> Stats:
        return await self._gateway.stats(model)

    async def _find(self, name: str | None, lora: str | None) -> tuple[Model, str | None]:
        """The model; and `name` again, if it is an adapter's."""
        found = await self._gateway.find(name, lora)
        is_lora = name is not None and not self._gateway.directory.is_model(name)
        return found, name if is_lora else None

    async def _find_for(self, params: ManyParams, name: str | None) -> tuple[Model, Any]:
        """The model, and the params with the adapter that `name` stands for."""
        found, named = await self._find(name, getattr(params, "lora", None))
        if named is None:
            return found, params
        if isinstance(params, Sequence):
            return found, [_on_lora(own, named) for own in params]
        return found, _on_lora(params, named)


def _on_lora(params: SamplingParams | None, lora: str) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        check_params(params)  # It refuses all but None.
        params = SamplingParams()
    return with_lora(params, lora)
