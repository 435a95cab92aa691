"""Hocket as a stage of a Ray Data pipeline."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hocket.data.connection import connected
    from hocket.data.processor import Processor, build_processor

__all__ = ["Processor", "build_processor", "connected"]


def __getattr__(name: str) -> Any:
    """Every worker of a pipeline imports this package, and few of them need the engine."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "connection" if name == "connected" else "processor"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
