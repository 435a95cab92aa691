"""What callers get back."""

import operator
from bisect import bisect_left
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import reduce
from typing import Any, ClassVar, Self

import msgspec
from msgspec import Struct

from hocket.runtime.config import Role
from hocket.runtime.messages import Counters, FinishReason, Logprob


class _ByName:
    """Lets counters be read as `stats["steps"]` too, as they are in JSON."""

    __slots__ = ()

    def __getitem__(self, name: str) -> Any:
        if name not in getattr(self, "__struct_fields__", ()):
            raise KeyError(name)
        return getattr(self, name)


class Usage(Struct, _ByName):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Chunk(Struct, kw_only=True):
    """What is new in one choice."""

    index: int = 0
    text: str = ""
    token_ids: list[int] = []
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    weights_version: int = 0
    # On a choice's first chunk. The first prompt token has no logprob.
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[Logprob | None] | None = None
    usage: Usage | None = None  # on a choice's last chunk
    embedding: list[float] | None = None  # instead of tokens, if that was asked for

    def extend(self, later: "Chunk") -> None:
        """Take in the next chunk of the same choice."""
        self.text += later.text
        self.token_ids += later.token_ids
        if self.logprobs is not None:
            self.logprobs += later.logprobs or []
        self.finish_reason = later.finish_reason
        self.usage = later.usage


class Result(Chunk, kw_only=True):
    """A whole reply: the first choice's fields, and every choice in `choices`."""

    choices: list[Chunk]

    @classmethod
    def of(cls, chunks: list[Chunk]) -> Self:
        """Joins a whole stream's chunks, and uses them up."""
        choices: dict[int, Chunk] = {}
        for chunk in chunks:
            if choices.setdefault(chunk.index, chunk) is not chunk:
                choices[chunk.index].extend(chunk)
        ordered = [choices[index] for index in sorted(choices)]
        return cls(**msgspec.structs.asdict(ordered[0]), choices=ordered)

    @classmethod
    async def collect(cls, stream: AsyncGenerator[Chunk, None]) -> Self:
        """Joins chunks as they come, so that none is kept."""
        choices: dict[int, Chunk] = {}
        texts: dict[int, list[str]] = defaultdict(list)  # Adding to a string would copy it.
        async with aclosing(stream):
            async for chunk in stream:
                texts[chunk.index].append(chunk.text)
                chunk.text = ""
                if choices.setdefault(chunk.index, chunk) is not chunk:
                    choices[chunk.index].extend(chunk)
        for index, choice in choices.items():
            choice.text = "".join(texts[index])
        return cls.of(list(choices.values()))


class Segment(Struct):
    """A phrase or a window of audio, from `start` to `end` in seconds."""

    start: float
    end: float
    text: str
    token_ids: list[int] = msgspec.field(name="tokens")


class Transcription(Struct, kw_only=True):
    text: str = ""
    language: str
    duration: float
    segments: list[Segment] = []
    weights_version: int = 0

    def add(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.text = "".join(each.text for each in self.segments).strip()

    @classmethod
    async def collect(cls, stages: AsyncGenerator[Self, None]) -> Self:
        """The last of them, which is whole."""
        async with aclosing(stages):
            *_, whole = [stage async for stage in stages]
        return whole


class ShardInfo(Struct, _ByName):
    role: Role
    replica: int
    rank: int
    pid: int
    scheduler_pid: int


class Histogram(Struct):
    """Seconds. `counts[i]` fell between `BOUNDS[i - 1]` and `BOUNDS[i]`."""

    BOUNDS: ClassVar = [round(m * 10.0**e, 4) for e in range(-3, 3) for m in (1, 1.5, 2.5, 4, 6)]

    counts: list[int] = msgspec.field(default_factory=lambda: [0] * (len(Histogram.BOUNDS) + 1))
    total: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.BOUNDS, seconds)] += 1
        self.total += seconds

    def __add__(self, other: "Histogram") -> "Histogram":
        counts = [a + b for a, b in zip(self.counts, other.counts, strict=True)]
        return Histogram(counts, self.total + other.total)


class Stats(Counters, _ByName, kw_only=True, tag=False):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token: Histogram = msgspec.field(default_factory=Histogram)
    between_tokens: Histogram = msgspec.field(default_factory=Histogram)
    queue: Histogram = msgspec.field(default_factory=Histogram)
    weights_version: int = 0
    weights_pause_seconds: float = 0.0  # for which the last update held new requests back
    shards: list[ShardInfo] = msgspec.field(default_factory=list)

    @classmethod
    def total(cls, parts: list["Stats"]) -> "Stats":
        """Of several engines, whose replicas are numbered in turn."""
        added = {
            name: reduce(operator.add, (part[name] for part in parts))
            for name in cls.__struct_fields__
        }
        added["weights_version"] = min(part.weights_version for part in parts)
        added["weights_pause_seconds"] = max(part.weights_pause_seconds for part in parts)
        numbers: dict[tuple[int, int], int] = {}
        added["shards"] = [
            msgspec.structs.replace(s, replica=numbers.setdefault((i, s.replica), len(numbers)))
            for i, part in enumerate(parts)
            for s in part.shards
        ]
        return cls(**added)
