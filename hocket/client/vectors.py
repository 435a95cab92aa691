"""Embeds any number of inputs through a server, in requests that fit, on one version of weights."""

import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from hocket.actors.tasks import each
from hocket.bulk import REQUEST_ERRORS
from hocket.client.payloads import groups, plain
from hocket.outputs import Chunk
from hocket.prompts import Prompt
from hocket.runtime.errors import (
    FatalRequestError,
    InvalidRequestError,
    WeightsChangedError,
)

MOST_PASSES = 16
KEEPS_CHANGING = "the server's weights keep changing, or differ from replica to replica"

_BLAME = re.compile(r"(.*) \(in inputs\[(\d+)\]\)", re.DOTALL)


class Embeddings:
    """For one call."""

    def __init__(
        self,
        fetch: Callable[[list[Any]], Awaitable[list[Chunk]]],
        return_exceptions: bool,
        advance: Callable[[int], None],
    ) -> None:
        self._fetch = fetch
        self._return_exceptions = return_exceptions
        self._advance = advance
        self._inputs: dict[int, str | list[int]] = {}
        self._done: dict[int, Chunk | Exception] = {}
        self._newest: object = None  # the weights of the latest reply

    async def of(self, inputs: Iterable[Prompt]) -> list[Any]:
        """If the weights change part of the way through, the earlier inputs are embedded again."""
        for place, one in enumerate(inputs):
            try:
                self._inputs[place] = plain("input", one)
            except InvalidRequestError as error:
                self._refuse(place, error)
        stale = list(self._inputs)
        for _ in range(MOST_PASSES):
            await each(self._run, list(groups(self._inputs, stale)), 2)
            stale = [
                place
                for place, done in self._done.items()
                if isinstance(done, Chunk) and _weights(done) != self._newest
            ]
            if not stale:
                break
        else:
            raise WeightsChangedError(KEEPS_CHANGING)
        outcomes = (self._done[place] for place in range(len(self._done)))
        return [done.embedding if isinstance(done, Chunk) else done for done in outcomes]

    async def _run(self, places: list[int]) -> None:
        """The server checks a whole request before it runs any of it, and names a bad input."""
        while places:
            try:
                chunks = await self._fetch([self._inputs[place] for place in places])
            except REQUEST_ERRORS as error:
                if blame := _BLAME.fullmatch(str(error)):
                    self._refuse(places.pop(int(blame[2])), type(error)(blame[1]))
                    continue
                if not self._return_exceptions:
                    raise
                if isinstance(error, FatalRequestError) and len(places) > 1:  # It is of one input.
                    await self._run(places[::2])
                    await self._run(places[1::2])
                    return
                for place in places:
                    self._settle(place, error)
                return
            for chunk in chunks:
                self._newest = _weights(chunk)
                self._settle(places[chunk.index], chunk)
            return

    def _refuse(self, place: int, error: Exception) -> None:
        if not self._return_exceptions:
            raise type(error)(f"{error} (in inputs[{place}])") from None
        self._settle(place, error)

    def _settle(self, place: int, outcome: Chunk | Exception) -> None:
        if place not in self._done:
            self._advance(1)
        self._done[place] = outcome


def _weights(chunk: Chunk) -> object:
    """Every new server begins at version 0."""
    return chunk.fingerprint, chunk.weights_version
