"""Who may call what."""

import hmac
import os
from dataclasses import dataclass, field

from hocket.api.errors import AuthenticationError


@dataclass(frozen=True)
class Keys:
    api: str | None = field(default=None, repr=False)
    admin: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        # An empty key is nearly always a variable that was not set. It must not open the server.
        for name, key in (("api_key", self.api), ("admin_key", self.admin)):
            if key is not None and not (isinstance(key, str) and key.strip()):
                raise ValueError(f"{name} must be text, and not empty")
        if self.admin and self.admin == self.api:
            raise ValueError("admin_key must differ from api_key")

    def or_environment(self) -> "Keys":
        return Keys(
            self.api or os.environ.get("HOCKET_API_KEY"),
            self.admin or os.environ.get("HOCKET_ADMIN_KEY"),
        )

    def check(self, authorization: str, admin_only: bool) -> None:
        """The admin key opens every route."""
        scheme, _, token = authorization.partition(" ")
        shown = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        is_user, is_admin = (
            key is not None and hmac.compare_digest(shown, key.strip().encode())
            for key in (self.api, self.admin)
        )
        if self.api and not (is_user or is_admin):
            raise AuthenticationError("send the API key as `Authorization: Bearer KEY`")
        if admin_only and not is_admin:
            why = "need the admin key" if self.admin else "are off: the server has no admin key"
            raise PermissionError(f"weight updates over HTTP {why}")
