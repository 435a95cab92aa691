"""Errors as HTTP statuses and OpenAI's error body, and back."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hocket.runtime.errors import (
    ContextLengthError,
    EngineError,
    FatalRequestError,
    InvalidRequestError,
    OverloadedError,
    WeightsChangedError,
)

MODEL_NOT_FOUND = "model_not_found"
_PLACE = re.compile(r"(?<=\(in )[\w.\[\]]+(?=\)$)")


class NotFoundError(InvalidRequestError):
    """No such model or route."""


class TooLargeError(InvalidRequestError):
    """The body is past its limit."""


class StalledError(EngineError):
    """The body stopped arriving."""


class AuthenticationError(PermissionError):
    """The key is missing or wrong."""


# The more specific come first.
_KINDS: list[tuple[type[Exception], int, str, str]] = [
    (NotFoundError, 404, "invalid_request_error", "not_found"),
    (TooLargeError, 413, "invalid_request_error", "request_too_large"),
    (ContextLengthError, 400, "invalid_request_error", "context_length_exceeded"),
    (InvalidRequestError, 400, "invalid_request_error", "invalid_request"),
    (AuthenticationError, 401, "invalid_request_error", "invalid_api_key"),
    (PermissionError, 403, "invalid_request_error", "permission_denied"),
    (OverloadedError, 429, "rate_limit_error", "overloaded"),
    (StalledError, 408, "invalid_request_error", "request_timeout"),
    (WeightsChangedError, 412, "invalid_request_error", "weights_changed"),
    # Clients and gateways send a request again after any 5xx.
    (FatalRequestError, 422, "invalid_request_error", "request_failed"),
    (EngineError, 503, "server_error", "engine_error"),
]
STATUSES = tuple(status for _, status, *_ in _KINDS)
EXPECTED = tuple(kind for kind, *_ in _KINDS)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the `error` object of one of `EXPECTED`."""
    _, status, kind, code = next(row for row in _KINDS if isinstance(error, row[0]))
    field = error.field if isinstance(error, InvalidRequestError) else None
    # A message may quote what the caller sent, which need not be valid Unicode.
    message = str(error)[:2000].encode(errors="backslashreplace").decode()
    code = MODEL_NOT_FOUND if status == 404 and field == "model" else code
    return status, {"message": message, "type": kind, "param": field, "code": code}


@contextmanager
def blaming(names: Mapping[str, str]) -> Iterator[None]:
    """A refusal then names its field, and the place in it, as its caller's body does."""
    try:
        yield
    except InvalidRequestError as error:
        field = error.field or ""
        message = names.get(field, field) + str(error).removeprefix(field)
        error.args = (_PLACE.sub(lambda place: names.get(place[0], place[0]), message),)
        raise


def from_status(status: int, message: str, code: str | None = None) -> Exception:
    """Of several kinds with that status, the one with that code, or else the most general."""
    kinds = {known: kind for kind, own, _, known in _KINDS if own == status}
    general = next(reversed(kinds.values()), EngineError)
    return kinds.get(code or "", general)(message)
