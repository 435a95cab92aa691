"""Finds the model that a name stands for: one of its own, or that of one of its adapters."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Protocol

from hocket.actors.tasks import together
from hocket.api.body import Json
from hocket.api.errors import NotFoundError
from hocket.engine.context import RequestContext
from hocket.outputs import Chunk, Stats
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import InvalidRequestError
from hocket.serve.calls import Call
from hocket.serve.replies import Reply

_LONGEST_NAME = 200  # of a model that is not served, as an error repeats it
_TRUSTED_SECONDS = 1.0  # Another gateway may move an adapter's name to another model.


class Model(Protocol):
    """One that this replica runs, or one that has a deployment of its own."""

    config: EngineConfig

    async def reply(self, call: Call, context: RequestContext) -> Reply: ...

    async def call(self, method: str, *args: Any, **options: Any) -> Any:
        """One of `Engine`'s. One that changes the model does so on every replica."""

    def stream(self, method: str, *args: Any, **options: Any) -> AsyncGenerator[Chunk, None]: ...

    async def status(self) -> Json:
        """What it adds to its card. That has an `error` while it cannot generate."""

    async def all_stats(self) -> dict[str, Stats]:
        """By replica. One whose engine has failed is left out."""

    async def loras(self) -> dict[str, str | None]:
        """Where each of its adapters was read, by name."""


class Directory:
    def __init__(self, models: Sequence[Model]) -> None:
        self.models = models
        self.with_loras = [model for model in models if model.config.enable_lora]
        sources = [model.config.model for model in models]
        self._by_name = {m.config.model: m for m in models if sources.count(m.config.model) == 1}
        self._by_name |= {name: model for model in models for name in model.config.names}
        self._owners: dict[str, list[Model]] = {}  # by an adapter's name
        self._read_at = -math.inf
        self._reading = asyncio.Lock()

    async def find(self, name: object) -> Model:
        """By one of its own names, or by an adapter's."""
        if isinstance(name, str) and name not in self._by_name:
            await self._read(_TRUSTED_SECONDS if name in self._owners else 0)
            if owners := self._owners.get(name):
                return owners[0]
        return self._pick(name)

    async def owners(self, lora: str) -> list[Model]:
        """The models that have an adapter of this name right now."""
        await self._read(0)
        return self._owners.get(lora, [])

    def is_model(self, name: str) -> bool:
        return name in self._by_name

    def _pick(self, name: object) -> Model:
        """By one of its own names."""
        if name is None and len(self.models) == 1:
            return self.models[0]
        if isinstance(name, str) and name in self._by_name:
            return self._by_name[name]
        served = ", ".join(repr(each) for model in self.models for each in model.config.names)
        if name is None:
            raise InvalidRequestError(f"model: is required, since these are served: {served}")
        if not isinstance(name, str):
            raise InvalidRequestError(f"model: Expected `str`, got `{type(name).__name__}`")
        served += " and the adapters in /v1/models" if self.with_loras else ""
        raise NotFoundError(f"model: {name[:_LONGEST_NAME]!r} is not served here, only {served}")

    async def _read(self, most_age: float) -> None:
        """Requests that wait together share one reading."""
        oldest = time.monotonic() - most_age
        if self._read_at >= oldest:
            return
        async with self._reading:
            if self._read_at >= oldest:
                return
            began = time.monotonic()
            listed = await together(*(model.loras() for model in self.with_loras))
            self._owners = {}
            for model, loras in zip(self.with_loras, listed, strict=True):
                for name in loras:
                    self._owners.setdefault(name, []).append(model)
            self._read_at = began
