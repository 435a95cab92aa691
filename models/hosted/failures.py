"""Turns what transformers' code raises, which is of every kind, into a reason for a refusal."""

from collections.abc import Iterator
from contextlib import contextmanager

from hocket.models.weights.checkpoint import CheckpointError


class UnusableError(ValueError):
    """The checkpoint is at fault, where `NotImplementedError` says that Hocket lacks something."""


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """An error that is not yet a refusal becomes one that begins with `failure`."""
    try:
        yield
    except (NotImplementedError, UnusableError, CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise UnusableError(f"{failure} ({type(error).__name__}: {error})") from error
