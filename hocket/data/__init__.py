"""Hocket as a stage of a Ray Data pipeline."""

from hocket.data.connection import connected
from hocket.data.processor import Processor, build_processor

__all__ = ["Processor", "build_processor", "connected"]
