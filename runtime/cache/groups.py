"""Caches that keep the same part of a sequence form a group, with one table and one pool size.

A block is a page of a paged group, or one state of a state group. Its number means the same in
every cache of the group, on every shard. Block 0 is for padding, and belongs to no sequence.
"""

from typing import Literal

import msgspec

from hocket.models.caches import CacheSpec, State
from hocket.models.model import ModelInfo

PADDING_BLOCK = 0


class CacheGroup(msgspec.Struct, frozen=True):
    kind: Literal["full", "window", "chunk", "state"]
    window: int = 0
    ring: int = 0  # blocks of state that a running sequence holds
    draft: bool = False  # a draft model's state, which is never shared or moved


def group_of(cache: CacheSpec, drafts: int, draft: bool = False) -> CacheGroup:
    """A draft model may catch up from any position, so it keeps all its pages."""
    if isinstance(cache, State):
        return CacheGroup("state", ring=1 + drafts, draft=draft)
    if draft or not cache.window:
        return CacheGroup("full")
    return CacheGroup("chunk" if cache.chunked else "window", cache.window)


def cache_groups(model: ModelInfo, draft: ModelInfo | None, drafts: int) -> tuple[CacheGroup, ...]:
    """The model's come first, so they have the same numbers in a replica that does not draft."""
    groups = [group_of(cache, drafts) for cache in model.caches]
    if draft:
        groups += [group_of(cache, drafts, draft=True) for cache in draft.caches]
    return tuple(dict.fromkeys(groups))
