"""What callers get back."""

import json
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import reduce
from typing import Any, ClassVar, Literal, Self

import msgspec
from msgspec import Struct

from hocket.runtime.config import Role
from hocket.runtime.messages import Counters, FinishReason, Logprob

EndReason = Literal[FinishReason, "abort"]  # the last by an update or a sleep in that mode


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


class ToolCall(Struct, kw_only=True):
    """In a stream, only a call's first piece has its id and its name."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""  # as the model wrote them

    @property
    def parsed(self) -> Any:
        """A whole call's arguments. Raises `ValueError` if they are not JSON."""
        return json.loads(self.arguments, strict=False)


class Chunk(Struct, kw_only=True):
    """What is new in one choice."""

    index: int = 0
    text: str = ""  # as the model wrote it
    content: str = ""  # the text without its thought and its calls
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    token_ids: list[int] = []
    logprobs: list[Logprob] | None = None
    finish_reason: EndReason | None = None
    stop_reason: str | int | None = None  # the one of `stop` or `stop_token_ids` that ended it
    weights_version: int = 0  # that made its tokens; of a whole choice, its first ones
    # Of a whole choice: each later version, after the place in `token_ids` at which it took over.
    later_versions: tuple[tuple[int, int], ...] = ()
    # On a choice's first chunk. The first prompt token has no logprob.
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[Logprob | None] | None = None
    # Of the weights, and of the settings that change results. It comes again when it has changed.
    fingerprint: str | None = None
    # On a choice's last chunk.
    usage: Usage | None = None
    parsed: Any = None  # an instance of the class that was its schema
    embedding: list[float] | None = None  # instead of tokens, if that was asked for

    @property
    def token_versions(self) -> list[int]:
        """For each of `token_ids`, the version of the weights that made it."""
        versions: list[int] = []
        current = self.weights_version
        for place, following in (*self.later_versions, (len(self.token_ids), 0)):
            versions += [current] * (place - len(versions))
            current = following
        return versions

    @property
    def message(self) -> dict[str, Any]:
        """A whole choice as the next message of its conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message

    def extend(self, later: "Chunk") -> None:
        """Take in the next chunk of the same choice."""
        self.text += later.text
        self.content += later.content
        self.reasoning += later.reasoning
        for call in later.tool_calls:
            if self.tool_calls and self.tool_calls[-1].index == call.index:
                self.tool_calls[-1].arguments += call.arguments
            else:
                self.tool_calls.append(call)
        last = self.later_versions[-1][1] if self.later_versions else self.weights_version
        if later.weights_version != last and later.token_ids:
            self.later_versions += ((len(self.token_ids), later.weights_version),)
        for place, version in later.later_versions:
            self.later_versions += ((len(self.token_ids) + place, version),)
        self.token_ids += later.token_ids
        if self.logprobs is not None:
            self.logprobs += later.logprobs or []
        self.finish_reason = later.finish_reason
        self.stop_reason = later.stop_reason
        self.usage = later.usage
        self.parsed = later.parsed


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
        # Adding to a string would copy it.
        texts: dict[int, list[tuple[str, str, str]]] = defaultdict(list)
        async with aclosing(stream):
            async for chunk in stream:
                texts[chunk.index].append((chunk.text, chunk.content, chunk.reasoning))
                chunk.text = ""
                chunk.content = ""
                chunk.reasoning = ""
                if choices.setdefault(chunk.index, chunk) is not chunk:
                    choices[chunk.index].extend(chunk)
        for index, choice in choices.items():
            text, content, reasoning = zip(*texts[index], strict=True)
            choice.text = "".join(text)
            choice.content = "".join(content)
            choice.reasoning = "".join(reasoning)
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

    counts: list[int] = []
    total: float = 0.0

    def __post_init__(self) -> None:
        self.counts = self.counts or [0] * (len(self.BOUNDS) + 1)

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.BOUNDS, value)] += 1
        self.total += value

    def __add__(self, other: Self) -> Self:
        counts = [a + b for a, b in zip(self.counts, other.counts, strict=True)]
        return type(self)(counts, self.total + other.total)


class LengthHistogram(Histogram):
    """Tokens."""

    BOUNDS: ClassVar = [m * 10**e for e in range(7) for m in (1, 2, 5)]


class Stats(Counters, _ByName, kw_only=True, tag=False):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token: Histogram = msgspec.field(default_factory=Histogram)
    between_tokens: Histogram = msgspec.field(default_factory=Histogram)
    # These four have a value for each sequence.
    queue: Histogram = msgspec.field(default_factory=Histogram)
    request: Histogram = msgspec.field(default_factory=Histogram)
    prompt_length: LengthHistogram = msgspec.field(default_factory=LengthHistogram)
    completion_length: LengthHistogram = msgspec.field(default_factory=LengthHistogram)
    finished: dict[str, int] = {}  # noqa: RUF012  # sequences: stop, length, abort or error
    requests: dict[str, int] = {}  # noqa: RUF012  # of a server, by HTTP status
    capacity: int = 0  # sequences that can run at once
    weights_version: int = 0
    weights_pause_seconds: float = 0.0  # for which the last update held new requests back
    sleeping: int = 0  # the level
    shards: list[ShardInfo] = msgspec.field(default_factory=list)

    @classmethod
    def total(cls, parts: list["Stats"]) -> "Stats":
        """Of several engines, whose replicas are numbered in turn."""
        added = {
            name: reduce(_add, (part[name] for part in parts)) for name in cls.__struct_fields__
        }
        added["weights_version"] = min(part.weights_version for part in parts)
        added["sleeping"] = max(part.sleeping for part in parts)
        added["weights_pause_seconds"] = max(part.weights_pause_seconds for part in parts)
        numbers: dict[tuple[int, int], int] = {}
        added["shards"] = [
            msgspec.structs.replace(s, replica=numbers.setdefault((i, s.replica), len(numbers)))
            for i, part in enumerate(parts)
            for s in part.shards
        ]
        return cls(**added)


def _add(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return dict(Counter(first) + Counter(second))
    return first + second
