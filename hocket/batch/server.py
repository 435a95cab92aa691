"""A running server as a job's backend. Each row runs on its model as it was at the start."""

import asyncio
import hashlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import msgspec

from hocket.actors.tasks import together
from hocket.api.body import Json
from hocket.api.errors import NotFoundError
from hocket.batch.faults import without_secrets
from hocket.batch.identity import SERVER_FORMAT, ChangedError
from hocket.bulk import OPEN_PER_SEQUENCE
from hocket.client import Client
from hocket.client.session import ProxyError
from hocket.runtime.errors import (
    EngineError,
    FatalRequestError,
    InvalidRequestError,
    OverloadedError,
    WeightsChangedError,
)

RESUME_SECONDS = 120.0  # for which a server that has gone is awaited
_REPLY_SECONDS = 3600.0  # A reply comes whole, after its wait in the queue.
_LOADING_SECONDS = 600.0  # A model that is scaled to zero loads when it is first asked for.
_CARD_SECONDS = 60.0
_CHECK_SECONDS = 2.0  # between two, however many rows fail
_MOST_NAMES = 256
_NO_MODEL = "0"  # in the id of a row that has an error


class Card(msgspec.Struct, frozen=True):
    id: str
    capacity: int
    fingerprint: str
    parent: str | None = None  # of an adapter


Cards = Mapping[str | None, Card]  # by the name that rows use; None for rows that name no model


@contextmanager
def _proxy_errors_as_outages() -> Iterator[None]:
    """Whatever its status, a proxy's reply says nothing of a row, a model or its weights."""
    try:
        yield
    except Exception as error:
        if isinstance(error.__cause__, ProxyError):
            raise EngineError(str(error)) from error
        raise


class Server:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = url
        self._api_key = api_key
        self.name = without_secrets(url)
        self.unavailable: dict[str | None, str] = {}  # why, by the name that rows use

    async def cards(self, names: Collection[str | None], default: str | None) -> Cards:
        """Of those among `names` that it serves. `default` is for rows that name no model."""
        if len(names) > _MOST_NAMES:
            raise ValueError(f"the rows name {len(names)} models; a job may have {_MOST_NAMES}")
        try:
            return await self._cards(names, default)
        except PermissionError as error:
            remedy = "give its key with --api-key or HOCKET_API_KEY"
            raise ValueError(f"{self.name} says: {error}; {remedy}") from None
        except InvalidRequestError as error:
            remedy = "; name one in each row, or with --served-model-name"
            raise ValueError(
                f"{self.name} says: {error}{remedy if error.field == 'model' else ''}"
            ) from None

    async def card(self, name: str | None, patience: float) -> Card:
        async with Client(
            self._url, self._api_key, model=name, timeout=patience, resume_timeout=0
        ) as client:
            try:
                with _proxy_errors_as_outages():
                    card = msgspec.convert(await client.model(), Card)
                    of_all_replicas = (await client.stats()).capacity
            except msgspec.DecodeError:
                raise EngineError(f"{self.name} does not answer as a Hocket server") from None
        return msgspec.structs.replace(card, capacity=max(card.capacity, of_all_replicas))

    @asynccontextmanager
    async def backend(self, cards: Cards) -> AsyncIterator["ServerBackend"]:
        async with Client(
            self._url,
            self._api_key,
            timeout=_REPLY_SECONDS,
            max_concurrency=OPEN_PER_SEQUENCE * _capacity(cards),
            resume_timeout=RESUME_SECONDS,
        ) as client:
            yield ServerBackend(self, client, cards)

    async def _cards(self, names: Collection[str | None], default: str | None) -> Cards:
        cards: dict[str | None, Card] = {}
        failures: dict[str | None, Exception] = {}

        async def ask(name: str | None) -> None:
            try:
                cards[name] = await self.card(default if name is None else name, _LOADING_SECONDS)
            except InvalidRequestError as error:
                if name is None:
                    raise
                failures[name] = error
            except EngineError as error:
                self.unavailable[name] = str(error)
                failures[name] = error

        if names and None not in names and default is not None:
            # No row needs it, but a mistake should show.
            await self.card(default, _LOADING_SECONDS)
        await together(*map(ask, names or [None]))
        if not cards:
            raise failures[min(failures, key=str)]
        return cards


class ServerBackend:
    def __init__(self, server: Server, client: Client, cards: Cards) -> None:
        self._server = server
        self._client = client
        self._cards = cards
        self._checking = asyncio.Lock()
        self._next_check = 0.0
        self._failure: EngineError | None = None
        self._group = secrets.token_hex(8)  # The job takes one request's share of the server.
        self.capacity = _capacity(cards)

    async def answer(self, path: str, body: Json, row: int) -> Any:
        name = _name(body)
        if isinstance(name, str | None) and name in self._server.unavailable:
            raise EngineError(self._server.unavailable[name])
        if not isinstance(name, str | None) or name not in self._cards:
            raise NotFoundError(f"model: {name!r} is not served at {self._server.name}")
        card = self._cards[name]
        # An adapter that has gone gives a 404 only as the `model`. The server judges any other.
        if body.get("model") in (None, name, card.parent):
            body = body | {"model": card.id}
        try:
            with _proxy_errors_as_outages():
                return await self._client.post(
                    path, body, fingerprint=card.fingerprint, group=self._group
                )
        except WeightsChangedError:
            raise ValueError(
                f"the weights or settings of {card.id} changed while the job ran; "
                "undo that and run it again, or choose another output"
            ) from None
        except FatalRequestError:
            raise
        # The route and the model were there at the start, so a 404 is no fault of the row.
        except (EngineError, NotFoundError, OverloadedError) as error:
            raise EngineError(str(error)) from error

    async def check(self) -> None:
        """A row that failed has waited for the server already. The job goes on with any model."""
        async with self._checking:
            if time.monotonic() >= self._next_check:
                self._failure = await self._why_no_model()
                self._next_check = time.monotonic() + _CHECK_SECONDS
        if self._failure:
            raise self._failure

    async def _why_no_model(self) -> EngineError | None:
        for name in {card.id for card in self._cards.values()}:
            try:
                await self._server.card(name, _CARD_SECONDS)
            except (NotFoundError, OverloadedError) as error:
                failure = EngineError(f"{self._server.name} says: {error}")
            except EngineError as error:
                failure = error
            else:
                return None
        return failure


class ServerIdentity:
    """The server's fingerprints stand for its models' files and settings. Its URL may change."""

    def __init__(
        self, cards: Cards, input_fingerprint: str, unavailable: Collection[str] = ()
    ) -> None:
        self._unavailable = unavailable  # each model's reason
        self._input = input_fingerprint
        self._models = {name: _digest(name, card) for name, card in cards.items()}

    def check(self, version: int, fingerprints: str) -> None:
        stored_input, _, stored_models = fingerprints.partition("_")
        if stored_input != self._input:
            raise ChangedError("the input has changed")
        if version != SERVER_FORMAT:
            raise ChangedError("the job has moved from a model of its own to a server")
        if stored_models not in (_NO_MODEL, *self._models.values()):
            if self._unavailable:
                reasons = "; ".join(self._unavailable)
                raise ValueError(f"the earlier results cannot be checked: {reasons}")
            raise ChangedError(
                "the model has changed (its weights, its settings or --served-model-name) or gone"
            )

    def row_id(self, number: int, body: Json | None) -> str:
        digest = self._models[_name(body)] if body else _NO_MODEL
        return f"batch_req_{SERVER_FORMAT}_{self._input}_{digest}_{number}"


def _name(body: Json) -> Any:
    """As `Row.model` reads it."""
    return body.get("lora") or body.get("model")


def _digest(name: str | None, card: Card) -> str:
    parts = json.dumps([name, card.id, card.fingerprint])
    return hashlib.blake2b(parts.encode(), digest_size=8).hexdigest()


def _capacity(cards: Cards) -> int:
    return max(1, sum({card.parent or card.id: card.capacity for card in cards.values()}.values()))
