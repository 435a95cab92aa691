"""Hocket: an LLM inference runtime of asyncio actors on Ray."""

from hocket.client import Client
from hocket.engine import Engine
from hocket.models.weights.checkpoint import CheckpointError
from hocket.outputs import Chunk, Result, ShardInfo, Stats, Usage
from hocket.params import SamplingParams
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import (
    EngineError,
    FatalRequestError,
    InvalidRequestError,
    OverloadedError,
)
from hocket.runtime.messages import Logprob

__all__ = [
    "CheckpointError",
    "Chunk",
    "Client",
    "Engine",
    "EngineConfig",
    "EngineError",
    "FatalRequestError",
    "InvalidRequestError",
    "Logprob",
    "OverloadedError",
    "Result",
    "SamplingParams",
    "ShardInfo",
    "Stats",
    "Usage",
]
