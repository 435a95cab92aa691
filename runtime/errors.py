"""The errors that a request can end with."""


class InvalidRequestError(ValueError):
    """The request can never run as written. The message names the field at fault."""


class OverloadedError(RuntimeError):
    """The engine has no room for the request now. Trying later may work."""


class EngineError(RuntimeError):
    """The engine could not start, has failed, or is closed."""
