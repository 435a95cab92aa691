"""The server's routes: OpenAI's, the client's, and the operator's."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from hocket import wire
from hocket.api.body import Fields
from hocket.api.errors import NotFoundError
from hocket.api.openai.read import read_embedding
from hocket.api.service import FORM_PATHS, PATHS, Service
from hocket.engine import Engine
from hocket.engine.jobs import check_all
from hocket.outputs import Stats
from hocket.runtime.errors import EngineError
from hocket.serve.fleet_client import FleetClient
from hocket.serve.http import EVENTS, FRAMES, Handler, RouteApp, Streamed, json_response
from hocket.serve.keys import Keys
from hocket.serve.metrics import exposition

Body = dict[str, Any]


class Routes:
    def __init__(
        self,
        engine: Engine,
        fleet: FleetClient,
        keys: Keys,
        check_health: Callable[[], Awaitable[None]],
    ) -> None:
        self._engine = engine
        self._fleet = fleet
        self._keys = keys
        self._check_health = check_health
        self._service = Service(engine)

    def app(self) -> Starlette:
        def route(path: str, handler: Handler, *methods: str, admin: bool = False) -> Route:
            authorise = partial(self._keys.check, admin_only=admin)
            return Route(
                path, RouteApp(handler, authorise, path in FORM_PATHS), methods=methods or None
            )

        routes = [
            *(route(path, partial(self._openai, path), "POST") for path in PATHS),
            route("/v1/models", self._models, "GET"),
            route("/v1/models/{name:path}", self._models, "GET"),
            route(f"{wire.PREFIX}/generate", partial(self._generate, "prompt"), "POST"),
            route(f"{wire.PREFIX}/chat", partial(self._generate, "messages"), "POST"),
            route(f"{wire.PREFIX}/embed", self._embed, "POST"),
            route(f"{wire.PREFIX}/update_weights", self._update_weights, "POST", admin=True),
            route("/stats", self._stats, "GET"),
            route("/metrics", self._metrics, "GET"),
            Route("/health", RouteApp(self._health, lambda _: None), methods=["GET"]),
            route("/{rest:path}", self._unknown),
        ]
        return Starlette(routes=routes)

    async def _openai(self, path: str, _: Request, body: Body) -> Response | Streamed:
        self._fleet.check()
        reply = await self._service.answer(path, body)
        if isinstance(reply, str):
            return PlainTextResponse(reply)
        return json_response(reply) if isinstance(reply, dict) else Streamed(reply, EVENTS)

    async def _models(self, request: Request, _: Body) -> Response:
        name = request.path_params.get("name") or None
        card = self._service.model(name)
        return json_response(card if name else {"object": "list", "data": [card]})

    async def _generate(self, field: str, _: Request, body: Body) -> Streamed:
        self._fleet.check()
        fields = Fields(body)
        given = fields.need(field, str | list | wire.Embeds)
        params = fields.params()
        fields.finish()
        self._engine.check_decoding()
        if isinstance(given, wire.Embeds):
            given = given.array()
        run: Any = self._engine.generate if field == "prompt" else self._engine.chat
        return Streamed(run(given, params), FRAMES)

    async def _embed(self, _: Request, body: Body) -> Streamed:
        self._fleet.check()
        request = read_embedding(Fields(body))
        embedding = self._engine.validator.vectors.embedding
        checks = (
            embedding(each, None, request.prompt_name, request.truncate) for each in request.inputs
        )
        return Streamed(self._engine.run(await check_all("inputs", checks)), FRAMES)

    async def _update_weights(self, _: Request, body: Body) -> Response:
        fields = Fields(body)
        source = fields.need("source", str)
        revision = fields.take("revision", str)
        fields.finish()
        return json_response({"weights_version": await self._fleet.update_all(source, revision)})

    async def _stats(self, _: Request, __: Body) -> Response:
        return json_response(Stats.total(list((await self._fleet.all_stats()).values())))

    async def _metrics(self, _: Request, __: Body) -> Response:
        return Response(exposition(await self._fleet.all_stats()), media_type=CONTENT_TYPE_LATEST)

    async def _health(self, _: Request, __: Body) -> Response:
        await self._check_health()
        self._fleet.check()
        if not self._engine.ready:
            raise EngineError("a replica is being replaced; requests wait for it")
        return json_response({"status": "ok"})

    async def _unknown(self, request: Request, _: Body) -> Response:
        raise NotFoundError(f"there is no route {request.method} {request.url.path}")
