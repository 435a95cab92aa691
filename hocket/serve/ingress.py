"""A replica's own HTTP port, which `hocket serve` uses in place of Serve's proxy.

The proxy costs a Ray message for every chunk, several times the engine's own work on a token.
Serve's direct ingress avoids that too, but cannot be given a port.
"""

import asyncio
import socket

import uvicorn
from starlette.applications import Starlette


def bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error}") from None


class Ingress:
    def __init__(self, app: Starlette, host: str, port: int) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            timeout_keep_alive=90,
            backlog=4096,
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
        )
        self._server = uvicorn.Server(config)
        self._task = asyncio.create_task(self._server.serve([bind(host, port)]))

    async def close(self) -> None:
        """Takes no new requests, and lets the open ones finish."""
        self._server.should_exit = True
        await self._task
