"""An HTTP request once it has been read. It can travel to another replica."""

import hashlib
import re
import secrets
from dataclasses import dataclass, field
from typing import Any, Self

from starlette.requests import Request

from hocket import wire
from hocket.engine.context import RequestContext

ID_HEADER = "x-request-id"
_USABLE_ID = re.compile(r"[ -~]{1,200}")
_HEADERS = ("accept", wire.FINGERPRINT_HEADER, wire.GROUP_HEADER)  # A key goes no further.


@dataclass
class Call:
    id: str
    method: str
    path: str  # without the application's route prefix
    headers: dict[str, str]
    body: dict[str, Any] = field(default_factory=dict)  # of a GET, its query
    model: str = ""  # the served name, once that is known

    @classmethod
    def of(cls, request: Request) -> Self:
        headers = request.headers
        given_id = headers.get(ID_HEADER, "")
        return cls(
            id=given_id if _USABLE_ID.fullmatch(given_id) else secrets.token_hex(16),
            method="GET" if request.method == "HEAD" else request.method,
            path="/" + request.path_params["path"],
            headers={name: headers[name] for name in _HEADERS if name in headers},
        )

    def new_context(self) -> RequestContext:
        context = RequestContext(fingerprint=self.headers.get(wire.FINGERPRINT_HEADER))
        if group := self.headers.get(wire.GROUP_HEADER):
            digest = hashlib.blake2b(group.encode(), digest_size=7).digest()
            context.group = int.from_bytes(digest)
        return context
