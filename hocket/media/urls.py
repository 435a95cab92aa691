"""Turns a URL into a file. Only a data URL needs no permission, and no path is ever read."""

import asyncio
from collections.abc import Collection

from hocket.media.messages import TOO_LARGE, BadFileError, File
from hocket.wire import MAX_FILE_BYTES

_SECONDS = 30  # for a whole fetch
_REDIRECTS = 5
_REDIRECTING = (301, 302, 303, 307, 308)
_LONGEST_HEADER = 256  # of a data URL
_LONGEST_URL = 8192


async def open_url(url: str, allowed_hosts: Collection[str]) -> File:
    if url[:5].lower() == "data:":
        return _data_url(url)
    if len(url) > _LONGEST_URL or not url.lower().startswith(("http://", "https://")):
        raise BadFileError("expected a data URL or an http(s) URL; the server reads no files")
    try:
        async with asyncio.timeout(_SECONDS):
            return File(await _fetch(url, allowed_hosts))
    except TimeoutError:
        raise BadFileError(f"the file did not arrive within {_SECONDS} seconds") from None


def _data_url(url: str) -> File:
    header, comma, _ = url[:_LONGEST_HEADER].partition(",")
    if not (comma and header.lower().endswith(";base64")):
        raise BadFileError('a data URL must be in base64, as "data:image/png;base64,..." is')
    if len(url) > 2 * MAX_FILE_BYTES:
        raise BadFileError(TOO_LARGE)
    return File(url[len(header) + 1 :].encode(errors="replace"), base64=True)


async def _fetch(given: str, allowed_hosts: Collection[str]) -> bytes:
    """The host that is checked is that of the very URL which is asked for."""
    import aiohttp
    from yarl import URL

    try:
        url = URL(given)
        headers = {"Accept-Encoding": "identity"}
        async with aiohttp.ClientSession(headers=headers, auto_decompress=False) as session:
            for _ in range(_REDIRECTS + 1):
                if url.scheme not in ("http", "https") or url.host not in allowed_hosts:
                    raise BadFileError(
                        f"the host {url.host!r} is not in the server's allowed_media_domains; "
                        "send a data URL"
                    )
                async with session.get(url, allow_redirects=False) as reply:
                    if reply.status in _REDIRECTING:
                        url = url.join(URL(reply.headers.get("Location", "")))
                        continue
                    if reply.status != 200:
                        raise BadFileError(f"{url.host} answered {reply.status}")
                    if (reply.content_length or 0) > MAX_FILE_BYTES:
                        raise BadFileError(TOO_LARGE)
                    data = bytearray()
                    async for part in reply.content.iter_any():
                        data += part
                        if len(data) > MAX_FILE_BYTES:
                            raise BadFileError(TOO_LARGE)
                    return bytes(data)
    except BadFileError:
        raise
    except (aiohttp.ClientError, ValueError) as error:
        raise BadFileError(f"the file could not be fetched: {error}") from None
    raise BadFileError(f"the URL redirects more than {_REDIRECTS} times")
