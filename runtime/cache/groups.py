"""Caches that keep the same part of a sequence form a group, with one table and one pool size.

A block is a page of a paged group, or one state of a state group. Its number means the same in
every cache of the group, on every shard. Block 0 is for padding, and belongs to no sequence.
"""

from typing import Literal

import msgspec

from hocket.models.caches import PAGE_SIZE, CacheSpec, State
from hocket.models.model import ModelInfo

PADDING_BLOCK = 0


class CacheGroup(msgspec.Struct, frozen=True):
    kind: Literal["full", "window", "chunk", "state"]
    window: int = 0
    ring: int = 0  # blocks of state that a running sequence holds
    draft: bool = False  # only a draft model uses it, so it is never shared or moved

    def first_page(self, position: int) -> int:
        """The earliest page that a token at `position`, or after it, attends to."""
        if self.kind == "window":
            return max(position - self.window + 1, 0) // PAGE_SIZE
        if self.kind == "chunk":
            return (position - position % self.window) // PAGE_SIZE
        return 0


FULL = CacheGroup("full")


def cache_groups(model: ModelInfo, draft: ModelInfo | None, drafts: int) -> tuple[CacheGroup, ...]:
    """The model's come first, so they have the same numbers in a replica that does not draft."""
    groups = tuple(dict.fromkeys(group_of(cache, drafts) for cache in model.caches))
    if draft:
        groups += tuple(_draft_group_of(cache, drafts, groups) for cache in draft.caches)
    return tuple(dict.fromkeys(groups))


def group_number(
    groups: tuple[CacheGroup, ...], cache: CacheSpec, drafts: int, draft: bool = False
) -> int:
    """Which of `groups` has a cache of the model, or with `draft` one of the draft model."""
    if draft:
        return groups.index(_draft_group_of(cache, drafts, groups))
    return groups.index(group_of(cache, drafts))


def group_of(cache: CacheSpec, drafts: int) -> CacheGroup:
    if isinstance(cache, State):
        return CacheGroup("state", ring=1 + drafts)
    if not cache.window:
        return FULL
    return CacheGroup("chunk" if cache.chunked else "window", cache.window)


def _draft_group_of(cache: CacheSpec, drafts: int, groups: tuple[CacheGroup, ...]) -> CacheGroup:
    """A draft model may catch up from any position, so it keeps all its pages."""
    if isinstance(cache, State):
        return CacheGroup("state", ring=1 + drafts, draft=True)
    return FULL if FULL in groups else CacheGroup("full", draft=True)
