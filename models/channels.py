"""Which of a model's caches double sparsity labels, and with which of their keys' channels.

The scheduler imports this, so it loads neither torch nor NumPy.
"""

from enum import IntEnum
from typing import TypeGuard

from msgspec.structs import asdict, replace

from hocket.models.caches import CacheSpec, Labels, Paged
from hocket.models.model import ModelInfo

# By the index of a cache, and then by KV head: all of a key's channels, the most telling first.
Channels = dict[int, list[list[int]]]


class Moments(IntEnum):
    """The first axis of a cache's moments, [2, 3, kv_heads, dim]: sums of powers 0, 1 and 2."""

    QUERIES = 0
    KEYS = 1


def has_keys(cache: CacheSpec) -> TypeGuard[Paged]:
    return isinstance(cache, Paged) and cache.parts == 2


def with_labels(info: ModelInfo, channels: int, tokens: int, context: int) -> ModelInfo:
    """A layer that never sees more than `tokens` has nothing to choose, and stays as it is."""
    caches = list(info.caches)
    for index, cache in enumerate(info.caches):
        if has_keys(cache) and tokens < min(cache.window or context, context):
            caches[index] = replace(cache, chosen=tokens)
            fields = asdict(cache)
            fields.update(head_dim=min(channels, cache.head_dim), parts=1)
            caches.append(Labels(**fields))
    return replace(info, caches=tuple(caches))


def labelled(info: ModelInfo) -> dict[int, int]:
    """For each cache that `with_labels` has made sparse, the index of its labels."""
    sparse = [index for index, cache in enumerate(info.caches) if has_keys(cache) and cache.chosen]
    return {index: len(info.caches) - len(sparse) + place for place, index in enumerate(sparse)}
