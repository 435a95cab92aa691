"""The client of a running server. It loads neither torch nor Ray."""

from hocket.client.client import Client

__all__ = ["Client"]
