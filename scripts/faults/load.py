"""What the engine's users do meanwhile: streams, updates and loads of adapters."""

import asyncio
import itertools
import random
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from faults.oracle import Reply
from faults.scenarios import ADAPTERS, REQUESTS, TOKENS, Scenario
from faults.watch import until
from hocket import Engine, Result
from hocket.actors.tasks import together

_BURST = 6  # streams
_THINKING_SECONDS = 0.3
_FEW_TOKENS = 5


class Load:
    """Its streams come in bursts, since steady ones would leave a replacement no CPU."""

    def __init__(self, scenario: Scenario, engine: Engine, seed: str) -> None:
        self._scenario = scenario
        self._engine = engine
        self._draw = random.Random(seed)
        self._names = itertools.count()
        self._adapters: dict[int, str] = {}  # the name under which each is loaded just now
        self._unanswered: Counter[str | None] = Counter()  # requests, by their adapter's name
        self._weights = 0
        self.weights_of = {0: 0}  # by version
        self.replies: list[Reply] = []
        self.pauses: list[tuple[float, float]] = []  # from a request, or a chunk, to the next
        self.counts: Counter[str] = Counter()

    async def burst(self) -> None:
        await together(*(self._stream(TOKENS) for _ in range(_BURST)))

    async def trickle(self, ended: asyncio.Event) -> None:
        """So that requests also come while a replica starts and joins."""
        while not ended.is_set():
            await self._stream(_FEW_TOKENS)
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), _THINKING_SECONDS)

    async def update(self, by_tensors: bool, mode: Any) -> None:
        """To the other weights. One at a time."""
        self._weights = 1 - self._weights
        read = self._scenario.tensors if by_tensors else self._scenario.folder
        self.weights_of[await self._engine.update_weights(read(self._weights), mode)] = (
            self._weights
        )
        self.counts["updates"] += 1

    async def load_adapters(self) -> None:
        for number in range(ADAPTERS):
            await self.load_adapter(number)

    async def load_adapter(self, number: int) -> None:
        """Under a new name. The old one goes while its streams are still open."""
        name = f"adapter-{next(self._names)}"
        tensors, config = self._scenario.adapter(number)
        await self._engine.load_lora(name, tensors, config=config)
        old = self._adapters.get(number)
        self._adapters[number] = name
        self.counts["adapter loads"] += 1
        if old:
            # Such a request may not have looked its name up yet.
            await until(lambda: not self._unanswered[old])
            await self._engine.unload_lora(old)

    async def _stream(self, tokens: int) -> None:
        index = self._draw.randrange(REQUESTS)
        adapter = self._draw.choice([None, *range(ADAPTERS)])
        name = None if adapter is None else self._adapters[adapter]
        prompt, params = self._scenario.request(index, name, tokens)
        ask = self._engine.chat if isinstance(prompt[0], dict) else self._engine.generate
        chunks = []
        last = time.monotonic()
        self._unanswered[name] += 1
        async for chunk in ask(prompt, params):
            if not chunks:
                self._unanswered[name] -= 1
            chunks.append(chunk)
            now = time.monotonic()
            self.pauses.append((last, now))
            last = now
            self.counts["tokens"] += len(chunk.token_ids)
        self.replies.append(Reply(index, adapter, tokens, Result.of(chunks)))
        self.counts["streams"] += 1
