"""Bounds what a caller sent before anything walks, copies or prints all of it."""

from collections.abc import Mapping
from typing import Any

from hocket.runtime.errors import InvalidRequestError

MAX_DEPTH = 100  # printed with indents, a value costs the square of its depth
_SCALARS = (str, int, float, type(None))  # ruled out first, since asking `Mapping` is slow
# A JSON value that is shown takes a token or more. The rest is room for those that are not shown.
_VALUES_PER_TOKEN = 2
_SPARE_VALUES = 1 << 14


def max_chat_values(max_tokens: int) -> int:
    return _VALUES_PER_TOKEN * max_tokens + _SPARE_VALUES


def check_bulk(field: str, value: Any, max_values: int, max_depth: int = MAX_DEPTH) -> None:
    if excess := find_excess(value, max_values, max_depth):
        raise InvalidRequestError(f"{field}: {excess}")


def find_excess(value: Any, max_values: int, max_depth: int = MAX_DEPTH) -> str | None:
    """A container counts by its length before it is entered, so this costs `max_values` at most."""
    level = [value]
    count = 0
    for _ in range(max_depth + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, _SCALARS) or not isinstance(item, (dict, list, tuple, Mapping)):
                continue
            count += len(item)
            if count > max_values:
                return f"is too large; {max_values} JSON values fit"
            below += item if isinstance(item, (list, tuple)) else item.values()
        if not below:
            return None
        level = below
    return f"is nested more than {max_depth} deep"
