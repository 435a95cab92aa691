"""What callers get back."""

from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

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

    def extend(self, later: "Chunk") -> None:
        """Take in the next chunk of the same choice."""
        self.text += later.text
        self.token_ids += later.token_ids
        if self.logprobs is not None:
            self.logprobs += later.logprobs or []
        self.finish_reason, self.usage = later.finish_reason, later.usage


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


class ShardInfo(Struct, _ByName):
    role: Literal["both", "prefill", "decode"]
    replica: int
    rank: int
    pid: int


class Stats(Counters, _ByName, kw_only=True):
    shards: list[ShardInfo]
