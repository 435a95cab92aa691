"""An adapter as it travels from the engine to the shards. Nothing here needs torch."""

from typing import Literal

import msgspec

# What PEFT wrapped: a module, or a parameter, which it takes to be [outputs, inputs].
Kind = Literal["linear", "embedding", "parameter", "experts"]
FloatType = Literal["float32", "float16", "bfloat16"]

EMPTY = -1  # the number of an adapter that changes nothing, with which a shard warms up


class Factor(msgspec.Struct, frozen=True):
    """A matrix, as PEFT stores it."""

    dtype: FloatType
    shape: tuple[int, int]
    data: bytes


class Change(msgspec.Struct, frozen=True, kw_only=True):
    """`scale * b @ a` is added to one of the model's weights."""

    name: str  # of the weight, in the model that was trained
    kind: Kind
    rank: int
    scale: float
    a: Factor  # [rank, inputs], or [experts * rank, inputs]
    b: Factor  # [outputs, rank], or [outputs, rank * experts]


class Adapter(msgspec.Struct, frozen=True):
    digest: str  # of all that decides its results
    changes: tuple[Change, ...]

    def __repr__(self) -> str:
        return f"Adapter({self.digest})"
