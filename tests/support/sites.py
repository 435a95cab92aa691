"""The server's HTTP side in front of engines of this process, without Ray."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from hocket.bench.server import free_port
from hocket.serve.gateway import Gateway
from hocket.serve.http import HttpApp
from hocket.serve.ingress import Ingress
from hocket.serve.keys import Keys, digest
from hocket.serve.request_log import RequestLog
from hocket.serve.routes import ModelRoutes


class InProcess:
    def __init__(self, engine):
        self.config = engine.config
        self._engine = engine
        self._routes = ModelRoutes(engine)
        self.reply = self._routes.reply

    async def call(self, method, *args, replaces=True, **options):
        return await getattr(self._engine, method)(*args, **options)

    def stream(self, method, *args, **options):
        return getattr(self._engine, method)(*args, **options)

    async def loras(self):
        return dict.fromkeys(self._engine.loras)

    async def status(self):
        return self._routes.cards()

    async def all_stats(self):
        return {"only": await self._engine.stats()}


@asynccontextmanager
async def listening(*engines, port=None, host="127.0.0.1", origins=()):
    """As a dying process would, `cut()` drops every connection and `close()` takes no more."""
    port = port or free_port()
    log = RequestLog()

    async def counts():
        return {"only": log.counts}

    def cut():
        for connection in list(ingress._server.server_state.connections):
            connection.transport.abort()

    def close():
        for server in ingress._server.servers:
            server.close()

    gateway = Gateway(
        [InProcess(engine) for engine in engines],
        Keys(admin=[digest("admin_key", "admin")]),
        counts,
    )
    ingress = Ingress(HttpApp(gateway.reply, gateway.admit, log).asgi(origins), host, port)
    try:
        url = f"http://127.0.0.1:{port}"
        yield SimpleNamespace(url=url, port=port, gateway=gateway, cut=cut, close=close)
    finally:
        await ingress.close()
