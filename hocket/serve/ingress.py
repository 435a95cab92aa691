"""A replica's own HTTP port, which `hocket serve` uses in place of Serve's proxy.

The proxy costs a Ray message for every chunk, several times the engine's own work on a token.
Serve's direct ingress avoids that too, but cannot be given a port.
"""

import asyncio
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from hocket.descriptors import make_room_for_sockets
from hocket.serve import http
from hocket.serve.upgrades import DecliningProtocol

_CONNECTIONS = 1 << 15  # open, and waiting to be accepted; the system may allow fewer
# uvloop accepts one connection on a socket in each turn, and a turn is long while many streams
# are written. So it gets this many copies of the socket.
_ACCEPTS_A_TURN = 32


def bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_CONNECTIONS, dualstack_ipv6=host == "::"
        )
    except (OSError, OverflowError) as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error}") from None


class _Connection(DecliningProtocol):
    """Uvicorn times only the silence after a reply. `HttpApp` times the body."""

    _headers_due: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers()

    def data_received(self, data: Any) -> None:  # Newer uvicorns also pass a memoryview.
        if self.cycle and self.cycle.response_complete:
            self._expect_headers()
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._stop_expecting()
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_expecting()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        super().shutdown()
        self._watch_reader(0)

    def _expect_headers(self) -> None:
        if self._headers_due is None:
            self._headers_due = self.loop.call_later(http.STALL_SECONDS, self.transport.close)

    def _stop_expecting(self) -> None:
        if self._headers_due:
            self._headers_due.cancel()
            self._headers_due = None

    def _watch_reader(self, unsent_before: int) -> None:
        """A client that has stopped reading would hold up the server's end."""
        if self not in self.connections:
            return
        unsent = self.transport.get_write_buffer_size()
        if unsent and unsent == unsent_before:
            self.transport.abort()
        else:
            self.loop.call_later(http.STALL_SECONDS, self._watch_reader, unsent)


class Ingress:
    def __init__(self, app: ASGIApp, host: str, port: int) -> None:
        config = uvicorn.Config(
            app,
            http=_Connection,
            ws="none",
            lifespan="off",
            timeout_keep_alive=90,
            backlog=_CONNECTIONS,
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
        )
        self._server = uvicorn.Server(config)
        make_room_for_sockets(_CONNECTIONS)
        with bind(host, port) as listener:
            copies = [listener.dup() for _ in range(_ACCEPTS_A_TURN)]
        self._task = asyncio.create_task(self._server.serve(copies))

    async def close(self) -> None:
        """Takes no new requests, and lets the open ones finish."""
        self._server.should_exit = True
        await self._task
