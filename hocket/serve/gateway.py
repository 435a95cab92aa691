"""The front of a server: it checks keys, finds each request's model, and reports on all of them."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version
from itertools import chain

from starlette.responses import Response

from hocket.actors.tasks import together
from hocket.api.body import Json
from hocket.api.errors import NotFoundError
from hocket.api.openai.write import write_model
from hocket.engine.context import RequestContext
from hocket.outputs import Stats
from hocket.runtime.errors import EngineError
from hocket.serve import admin
from hocket.serve.calls import Call
from hocket.serve.directory import Directory, Model
from hocket.serve.keys import Keys
from hocket.serve.metrics import Readings, exposition
from hocket.serve.replies import Reply, json_response
from hocket.serve.request_log import Counts
from hocket.serve.routes import ROUTES

_MODELS_PATH = "/v1/models"
_OWN_PATHS = (_MODELS_PATH, "/health", "/is_sleeping", "/metrics", "/stats", "/version")
_STATEFUL_PATHS = ("/v1/responses/", "/v1/conversations", "/v1/messages/batches", "/v1/files")


class Gateway:
    def __init__(
        self,
        models: Sequence[Model],
        keys: Keys,
        all_counts: Callable[[], Awaitable[dict[str, Counts]]],
    ) -> None:
        """`all_counts` gives those of the requests that each replica of the gateway has logged."""
        self._models = models
        self._keys = keys
        self._all_counts = all_counts
        self._created = int(time.time())
        self.directory = Directory(models)
        self.admin = admin.Admin(self.directory)

    def admit(self, call: Call, shown_keys: list[bytes]) -> None:
        if len(self._models) == 1:
            call.model = self._models[0].config.name
        route = call.method, call.path
        if route != ("GET", "/health"):
            self._keys.check(shown_keys, admin_only=route in admin.ROUTES)
        is_own = call.path in _OWN_PATHS or call.path.startswith(f"{_MODELS_PATH}/")
        if not (route in ROUTES or route in admin.ROUTES or (is_own and call.method == "GET")):
            why = ": the server stores nothing" if call.path.startswith(_STATEFUL_PATHS) else ""
            if call.path.startswith("/v1/v1/"):
                why = ": this client adds /v1, so leave that off its base URL"
            raise NotFoundError(f"there is no route {call.method} {call.path}{why}")

    async def reply(self, call: Call, context: RequestContext) -> Reply:
        name = call.body.get("model")
        if (call.method, call.path) in ROUTES:
            model = await self.find(name, call.body.get("lora"))
            call.model = model.config.name  # Never an adapter's, since it labels metrics.
            return await model.reply(call, context)
        if (call.method, call.path) in admin.ROUTES:
            return await self.admin.reply(call)
        if call.path == "/is_sleeping":
            return json_response({"is_sleeping": await self._is_sleeping(name)})
        if call.path == "/health":
            return await self._health()
        if call.path == "/version":
            return json_response({"version": version("hocket")})
        if call.path == "/stats":
            return json_response(await self.stats(name))
        if call.path == "/metrics":
            readings = await self._readings(self._models)
            content, media_type = exposition(readings, call.headers.get("accept", ""))
            return Response(content, headers={"content-type": media_type})
        if name := call.path.removeprefix(_MODELS_PATH).removeprefix("/"):
            cards = await self._cards(await self.directory.find(name))
            return json_response(next((card for card in cards if card["id"] == name), cards[0]))
        by_model = await together(*map(self._cards, self._models))
        return json_response({"object": "list", "data": list(chain(*by_model))})

    async def find(self, name: object, lora: object) -> Model:
        """Among several, a request that names no model may still name an adapter."""
        if name is None and len(self._models) > 1:
            name = lora
        return await self.directory.find(name)

    async def stats(self, name: str | None = None) -> Stats:
        """Of one model, or else of all."""
        models = self._models if name is None else [await self.directory.find(name)]
        readings = await self._readings(models)
        total = Stats.total(list(readings.engines.values()) or [Stats()])
        requests: Counter[str] = Counter()
        for (model, _), counts in readings.requests.items():
            if name is None or model == models[0].config.name:
                requests.update(counts)
        total.requests = dict(requests)
        return total

    async def _cards(self, model: Model) -> list[Json]:
        """One for each of its names, and one for each of its adapters."""
        config = model.config
        status = await model.status()
        of_loras = status.pop("loras", {})
        cards = [status | write_model(name, self._created, config.model) for name in config.names]
        status.pop("fingerprint", None)
        for name, root in (await model.loras()).items():
            card = write_model(name, self._created, root, config.name)
            cards.append(status | of_loras.get(name, {}) | card)
        return cards

    async def _is_sleeping(self, name: object) -> bool:
        """That model, or else any."""
        models = self._models if name is None else [await self.directory.find(name)]
        statuses = await together(*(model.status() for model in models))
        return any(status.get("is_sleeping") for status in statuses)

    async def _health(self) -> Response:
        """It needs no key, so of several models it names none."""
        errors = []
        for model in self._models:
            errors.append((await model.status()).get("error"))
            if errors[-1] is None:
                return json_response({"status": "ok"})
        raise EngineError(errors[0] if len(errors) == 1 else "no model can generate")

    async def _readings(self, models: Sequence[Model]) -> Readings:
        readings = Readings()

        async def read(model: Model) -> None:
            name = model.config.name
            readings.up[name] = "error" not in await model.status()
            for replica, stats in (await model.all_stats()).items():
                readings.add_engine(name, replica, stats)

        await together(*map(read, models))
        for replica, counts in (await self._all_counts()).items():
            readings.add_requests(replica, counts)
        return readings
