"""The errors that a request can end with."""

import re
from typing import Self


class InvalidRequestError(ValueError):
    """The request can never run as written. The message names the field at fault."""

    @property
    def field(self) -> str | None:
        name, colon, _ = str(self).partition(": ")
        return name if colon and name.isidentifier() else None


class ContextLengthError(InvalidRequestError):
    """The prompt, or the prompt and its reply, cannot fit the context.

    Gateways know this error by OpenAI's wording. Its sizes, in tokens, are read from that too, so
    they reach a client. One that is not known is None.
    """

    @classmethod
    def of_prompt(cls, field: str, limit: int, tokens: int | None, note: str = "") -> Self:
        """`tokens` is None if the prompt was refused before it was tokenised."""
        count = f"more than {limit}" if tokens is None else tokens
        return cls._worded(field, limit, f"your {field} resulted in {count} tokens", field, note)

    @classmethod
    def of_reply(cls, field: str, limit: int, prompt: int, reply: int, note: str = "") -> Self:
        parts = f"{prompt} in the messages, {reply} in the completion"
        asked = f"you requested {prompt + reply} tokens ({parts})"
        return cls._worded(field, limit, asked, "messages or completion", note)

    @classmethod
    def _worded(cls, field: str, limit: int, excess: str, culprit: str, note: str) -> Self:
        return cls(
            f"{field}: This model's maximum context length is {limit} tokens. However, {excess}. "
            f"Please reduce the length of the {culprit}." + (f" ({note})" if note else "")
        )

    @property
    def context(self) -> int | None:
        return self._size(r"context length is (\d+) tokens")

    @property
    def prompt_tokens(self) -> int | None:
        return self._size(r"(?:resulted in |tokens \()(\d+)")

    @property
    def max_tokens(self) -> int | None:
        return self._size(r"(\d+) in the completion")

    def _size(self, pattern: str) -> int | None:
        found = re.search(pattern, str(self))
        return int(found[1]) if found else None


class OverloadedError(RuntimeError):
    """The engine has no room for the request now. Trying later may work."""


class EngineError(RuntimeError):
    """The engine could not start, has failed, or is closed."""


class RequestTimeoutError(EngineError, TimeoutError):
    """A server did not answer within the client's `timeout`."""


class WeightsChangedError(EngineError):
    """The request was bound to other weights, or other settings, than those that serve."""


class FatalRequestError(EngineError):
    """The request fails when it runs, or takes its replica down. It must not be sent again."""
