"""Errors as HTTP statuses and OpenAI's error body, and back."""

from collections.abc import Mapping
from typing import Any

from hocket.runtime.errors import (
    EngineError,
    FatalRequestError,
    InvalidRequestError,
    OverloadedError,
    WeightsChangedError,
)

MODEL_NOT_FOUND = "model_not_found"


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


def as_sent(error: InvalidRequestError, names: Mapping[str, str]) -> InvalidRequestError:
    """The same error, blaming the field by the name that its caller used."""
    if error.field is None or error.field not in names:
        return error
    return type(error)(names[error.field] + str(error).removeprefix(error.field))


def from_status(status: int, message: str) -> Exception:
    return next((kind for kind, known, *_ in _KINDS if known == status), EngineError)(message)
