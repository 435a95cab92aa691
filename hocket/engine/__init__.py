"""The engine: its life, its checks of a request, its streams and its updates."""

from hocket.engine.engine import Engine

__all__ = ["Engine"]
