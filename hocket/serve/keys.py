"""Who may call what. Keys are kept as digests, so none passes through Ray, or shows in an error."""

import hashlib
import hmac
import os
from collections.abc import Mapping, Sequence
from itertools import product, starmap
from pathlib import Path

from hocket.api.errors import AuthenticationError


def shown_keys(headers: Mapping[str, str]) -> list[bytes]:
    """In OpenAI's header and in Anthropic's. A client may fill both from its environment."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    shown = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [key.encode("latin-1") for key in shown if key]


class Keys:
    def __init__(self, api: Sequence[bytes] = (), admin: Sequence[bytes] = ()) -> None:
        """Each is a `digest`."""
        if set(api) & set(admin):
            raise ValueError("admin_key must differ from api_key")
        self._api = api
        self._admin = admin

    def check(self, shown: Sequence[bytes], admin_only: bool) -> None:
        """The admin key opens every route."""
        digests = list(map(_hash, shown))
        is_user = any(starmap(hmac.compare_digest, product(digests, self._api)))
        is_admin = any(starmap(hmac.compare_digest, product(digests, self._admin)))
        if self._api and not (is_user or is_admin):
            missing = "send the API key as `Authorization: Bearer KEY` or `X-Api-Key`"
            raise AuthenticationError("the API key is wrong" if shown else missing)
        if admin_only and not is_admin:
            why = "need the admin key" if self._admin else "are off: the server has no admin key"
            raise PermissionError(f"weight updates, adapters and sleep over HTTP {why}")


class KeySource:
    """Where a replica finds a key: in a file, else from whoever deployed it, else on its node."""

    def __init__(
        self, name: str, *, key: str | Sequence[str] | None = None, file: object = None
    ) -> None:
        if not isinstance(file, str | os.PathLike | None):
            raise ValueError(f"{name}_file must be a path")
        self._name = name
        self._file = file
        keys = [key] if isinstance(key, str) else key or ()
        self._given = [digest(name, each) for each in keys] or self._from_environment()

    def read(self) -> list[bytes]:
        if self._file is None:
            return self._given or self._from_environment()
        try:
            return [digest(self._name, Path(self._file).read_text("utf-8-sig"))]
        except OSError as error:  # The path is left out: it may be a key in the wrong place.
            raise ValueError(f"{self._name}_file cannot be read: {error.strerror}") from None
        except UnicodeError:
            raise ValueError(f"{self._name}_file is not UTF-8") from None

    def _from_environment(self) -> list[bytes]:
        key = os.environ.get(f"HOCKET_{self._name.upper()}")
        return [] if key is None else [digest(self._name, key)]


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
