"""The errors that a request can end with."""


class InvalidRequestError(ValueError):
    """The request can never run as written. The message names the field at fault."""

    @property
    def field(self) -> str | None:
        name, colon, _ = str(self).partition(": ")
        return name if colon and name.isidentifier() else None


class ContextLengthError(InvalidRequestError):
    """The prompt, or the prompt and its reply, cannot fit the context."""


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
