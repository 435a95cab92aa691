"""A pool of connections to an HTTP server, and the errors in its replies."""

import urllib.request
from urllib.parse import urlsplit

import aiohttp
import msgspec

from hocket.api.errors import from_status

_CONNECT_SECONDS = 10


class ProxyError(Exception):
    """The cause of an error that came from something in front of the server."""


def base_url(url: str) -> str:
    if not url.lower().startswith(("http://", "https://")) or not urlsplit(url).hostname:
        raise ValueError(f"url: must begin with http:// or https:// and a host, not be {url!r}")
    return url.rstrip("/").removesuffix("/v1")


def open_session(url: str, api_key: str | None, timeout: float | None) -> aiohttp.ClientSession:
    """The proxy is chosen once. aiohttp would ask a thread for each request, and read .netrc."""
    parts = urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if proxy and urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        proxy = None
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=timeout),
        proxy=f"http://{proxy}" if proxy and "://" not in proxy else proxy,
    )


async def check_reply(reply: aiohttp.ClientResponse) -> None:
    if reply.status == 200:
        return
    text = await reply.text(errors="replace")
    try:
        error = msgspec.json.decode(text)["error"]
        message = str(error["message"])
    except (ValueError, KeyError, TypeError):
        message = f"HTTP {reply.status}: {text[:200]}"
        raise from_status(reply.status, message) from ProxyError(reply.reason)
    raise from_status(reply.status, message, str(error.get("code")))
