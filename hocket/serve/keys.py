"""Who may call what. Keys are kept as digests, so none passes through Ray, or shows in an error."""

import hashlib
import hmac
import os
from pathlib import Path

from hocket.api.errors import AuthenticationError


class Keys:
    def __init__(self, api: bytes | None = None, admin: bytes | None = None) -> None:
        """Each is a `digest`."""
        if admin and admin == api:
            raise ValueError("admin_key must differ from api_key")
        self._api = api
        self._admin = admin

    def check(self, authorization: str, admin_only: bool) -> None:
        """The admin key opens every route."""
        scheme, _, token = authorization.partition(" ")
        shown = _hash(token.encode("latin-1") if scheme.lower() == "bearer" else b"")
        is_user = hmac.compare_digest(shown, self._api or b"")
        is_admin = hmac.compare_digest(shown, self._admin or b"")
        if self._api and not (is_user or is_admin):
            raise AuthenticationError("send the API key as `Authorization: Bearer KEY`")
        if admin_only and not is_admin:
            why = "need the admin key" if self._admin else "are off: the server has no admin key"
            raise PermissionError(f"weight updates over HTTP {why}")


class KeySource:
    """Where a replica finds a key: in a file, else from whoever deployed it, else on its node."""

    def __init__(self, name: str, *, key: str | None = None, file: object = None) -> None:
        if not isinstance(file, str | os.PathLike | None):
            raise ValueError(f"{name}_file must be a path")
        self._name = name
        self._file = file
        self._given = self._from_environment() if key is None else digest(name, key)

    def read(self) -> bytes | None:
        if self._file is None:
            return self._given or self._from_environment()
        try:
            return digest(self._name, Path(self._file).read_text("utf-8-sig"))
        except OSError as error:  # The path is left out: it may be a key in the wrong place.
            raise ValueError(f"{self._name}_file cannot be read: {error.strerror}") from None
        except UnicodeError:
            raise ValueError(f"{self._name}_file is not UTF-8") from None

    def _from_environment(self) -> bytes | None:
        key = os.environ.get(f"HOCKET_{self._name.upper()}")
        return None if key is None else digest(self._name, key)


KeySources = tuple[KeySource, KeySource]  # of the API key and the admin key


def read_keys(sources: KeySources) -> Keys:
    return Keys(*(source.read() for source in sources))


def digest(name: str, key: str) -> bytes:
    # An empty key is nearly always a variable that was not set. It must not open the server.
    if not key.strip():
        raise ValueError(f"{name} must not be empty")
    return _hash(os.fsencode(key))


def _hash(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()
