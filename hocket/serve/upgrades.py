"""Declines a request's offer of another protocol, and still reads its body.

Java's HttpClient and `curl --http2` offer HTTP/2 on any plain connection. Uvicorn's parser then
skips the body, so the head of such a request is parsed again without the offer.
"""

import asyncio
from typing import Any

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class DecliningProtocol(HttpToolsProtocol):
    """Uvicorn hears only of the second parse of such a head."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.parser = _Parser(self)

    def on_headers_complete(self) -> None:
        if not _is_offer(self.parser):
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not _is_offer(self.parser):
            super().on_message_complete()


class _Parser(HttpRequestParser):
    def __init__(self, protocol: HttpToolsProtocol) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own
        self._protocol = protocol

    def feed_data(self, data: Any) -> None:
        """It loops and does not recurse, since one read may hold many offers."""
        parser = self
        while True:
            try:
                return HttpRequestParser.feed_data(parser, data)
            except HttpParserUpgrade as stop:
                if not _is_offer(parser):
                    raise
                (end_of_head,) = stop.args
                data = parser._head_without_offer() + data[end_of_head:]
                # A new parser, since after `Connection: close` the old one would ignore the head.
                parser = _Parser(self._protocol)
                self._protocol.parser = parser

    def _head_without_offer(self) -> bytes:
        version = self.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.get_method(), self._protocol.url, version)]
        lines += [b"%s: %s" % each for each in self._protocol.headers if each[0] != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"


def _is_offer(parser: HttpRequestParser) -> bool:
    """A CONNECT is an upgrade whatever its headers are, so it would be parsed without end."""
    return parser.should_upgrade() and parser.get_method() != b"CONNECT"
