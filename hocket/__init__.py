"""Hocket: an LLM inference runtime of asyncio actors on Ray.

Each name is imported when it is first used, since every actor's process imports this package.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hocket.client import Client
    from hocket.engine import Engine
    from hocket.llm import LLM
    from hocket.models.weights.checkpoint import CheckpointError
    from hocket.outputs import (
        Chunk,
        Result,
        Segment,
        ShardInfo,
        Stats,
        ToolCall,
        Transcription,
        Usage,
    )
    from hocket.params import SamplingParams, TranscriptionParams
    from hocket.runtime.config import EngineConfig
    from hocket.runtime.errors import (
        ContextLengthError,
        EngineError,
        FatalRequestError,
        InvalidRequestError,
        OverloadedError,
        RequestTimeoutError,
        WeightsChangedError,
    )
    from hocket.runtime.messages import Logprob

__all__ = [
    "LLM",
    "CheckpointError",
    "Chunk",
    "Client",
    "ContextLengthError",
    "Engine",
    "EngineConfig",
    "EngineError",
    "FatalRequestError",
    "InvalidRequestError",
    "Logprob",
    "OverloadedError",
    "RequestTimeoutError",
    "Result",
    "SamplingParams",
    "Segment",
    "ShardInfo",
    "Stats",
    "ToolCall",
    "Transcription",
    "TranscriptionParams",
    "Usage",
    "WeightsChangedError",
]

# The lightest come first.
_MODULES = (
    "runtime.errors",
    "runtime.config",
    "runtime.messages",
    "params",
    "outputs",
    "models.weights.checkpoint",
    "engine",
    "llm",
    "client",
)


def __getattr__(name: str) -> Any:
    if name in ("data", "serve", "trl"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        for path in _MODULES:
            module = importlib.import_module(f"{__name__}.{path}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
