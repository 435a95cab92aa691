"""The scheduler's view of the caches: which blocks each sequence holds, and which can be shared.

Only numbers are kept here. The blocks themselves are in the shards' stores.
"""

import sys
from collections import Counter

import msgspec

from hocket.models.caches import PAGE_SIZE, pages_for
from hocket.runtime.cache.groups import PADDING_BLOCK, CacheGroup
from hocket.runtime.cache.hits import Hit, HitFinder
from hocket.runtime.cache.pool import BlockPool
from hocket.runtime.cache.tree import Node, PrefixTree, Scope

_UNBOUNDED = sys.maxsize  # the capacity of a model that has only state


class Lease(msgspec.Struct):
    """What one sequence holds."""

    scope: Scope = Scope()
    # For each group: its pages by their number in the sequence, or its ring of states.
    tables: list[list[int]] = []
    first_held: list[int] = []  # a window has left the earlier ones
    capacity: int = 0  # positions below this have a page in every paged group
    path: list[Node] = []
    hit_pages: int = 0  # so much of `path` came from other sequences
    published: list[int] = []  # places in `path` that it gave a block
    has_duplicates: bool = False  # it computed pages that the tree already had
    # As its `Hit` has them.
    likely_hits: frozenset[int] = frozenset()
    snapshot_positions: tuple[int, ...] = ()

    def entries(self, slot: int) -> list[tuple[int, int, int, int]]:
        """All that it holds, as `Step.pages` has it."""
        return [
            (group, slot, index, table[index])
            for group, table in enumerate(self.tables)
            for index in range(self.first_held[group], len(table))
        ]

    def took(self, node: Node, index: int) -> bool:
        """Whether its hit included `node`, which stands for page `index`."""
        return index < self.hit_pages and self.path[index] is node


class StateCopy(msgspec.Struct, frozen=True):
    """A copy between a snapshot and a ring. The snapshot is held until `CacheManager.copied`."""

    group: int
    snapshot: int
    ring_block: int
    likely_hit: bool = True


class Shortfall:
    """The blocks that a waiting sequence would still lack, if some leases were released."""

    def __init__(
        self, pools: list[BlockPool], needs: list[tuple[int, list[int], int]], paged: list[int]
    ) -> None:
        self._pools = pools
        self._paged = paged
        self.blocks_counted = 0
        self._shared = [set(shared) for _, shared, _ in needs]
        self._released: list[Counter[int]] = [Counter() for _ in pools]
        self._lacking = [
            fresh + sum(not pool.holders(block) for block in shared) - pool.available
            for pool, (_, shared, fresh) in zip(pools, needs, strict=True)
        ]

    def exceeds(self, taken: int) -> bool:
        """Whether it lacks any, once others have `taken` so many pages of each paged group."""
        return any(
            lacking + (taken if number in self._paged else 0) > 0
            for number, lacking in enumerate(self._lacking)
        )

    def release(self, lease: Lease) -> None:
        for number, pool in enumerate(self._pools):
            released = self._released[number]
            self.blocks_counted += len(lease.tables[number])
            for block in lease.tables[number][lease.first_held[number] :]:
                released[block] += 1
                if released[block] == pool.holders(block) and block not in self._shared[number]:
                    self._lacking[number] -= 1


class CacheManager:
    def __init__(
        self,
        groups: tuple[CacheGroup, ...],
        blocks: tuple[int, ...],
        prefix_caching: bool = True,
        sparse_replies: bool = False,
    ) -> None:
        self._groups = groups
        self._pools = [BlockPool(number, size) for number, size in enumerate(blocks)]
        self._tree = PrefixTree(sparse_replies)
        self._hits = HitFinder(groups)
        self._prefix_caching = prefix_caching
        self._paged = [number for number, group in enumerate(groups) if group.kind != "state"]
        self._shared_paged = [number for number in self._paged if not groups[number].draft]
        self._windows = [number for number, group in enumerate(groups) if group.window]
        self.has_windows = bool(self._windows)
        self.takes_snapshots = prefix_caching and self._hits.state_group is not None

    @property
    def tokens_held(self) -> int:
        """In the model's fullest paged group. If it has none, a page stands for each ring."""
        if self._shared_paged:
            return max(self._pools[number].held for number in self._shared_paged) * PAGE_SIZE
        return self._pools[0].held // self._groups[0].ring * PAGE_SIZE

    # Admission

    def find_hit(self, scope: Scope, tokens: list[int], reusable: int, step: int) -> Hit:
        """For a sequence that starts in `step`, and may skip up to `reusable` of its tokens."""
        path = self._tree.find(scope, tokens, (len(tokens) - 1) // PAGE_SIZE)
        return self._hits.for_prefill(path, len(tokens), reusable, step)

    def find_transfer_hit(self, scope: Scope, tokens: list[int]) -> Hit:
        """For a sequence that receives what it lacks of all its tokens but the last."""
        position = len(tokens) - 1
        path = self._tree.find(scope, tokens, position // PAGE_SIZE)
        return self._hits.for_transfer(path, position)

    def lease(self, scope: Scope, hit: Hit, length: int) -> Lease | None:
        """Blocks for a sequence of `length` tokens, or None if a pool has too few.

        A full group gives all its pages at once, so that no prefill stalls half way. A window
        group gives one window's, and the rest as the window moves. `restore` must follow.
        """
        needs = [self._needs(number, hit, length) for number in range(len(self._groups))]
        for pool, (_, shared, fresh) in zip(self._pools, needs, strict=True):
            if not pool.can_give(shared, fresh):
                return None
        lease = Lease(scope, path=hit.path, hit_pages=len(hit.path))
        lease.likely_hits = hit.likely_hits
        lease.snapshot_positions = hit.snapshot_positions
        self._tree.pin(lease.path)
        for number, (first, shared, fresh) in enumerate(needs):
            pool = self._pools[number]
            for block in shared:
                pool.hold(block)
            table = [PADDING_BLOCK] * first
            if number in self._paged:
                table += shared
            table += [pool.take() for _ in range(fresh)]
            lease.tables.append(table)
            lease.first_held.append(first)
        capacities = (len(lease.tables[number]) * PAGE_SIZE for number in self._paged)
        lease.capacity = min(capacities, default=_UNBOUNDED)
        return lease

    def shortfall(self, hit: Hit, length: int) -> Shortfall:
        """Of the blocks that `lease` would take."""
        needs = [self._needs(number, hit, length) for number in range(len(self._groups))]
        return Shortfall(self._pools, needs, self._paged)

    def restore(self, lease: Lease, hit: Hit) -> StateCopy | None:
        """The copy that brings the hit's state into the lease's ring, if the hit has one."""
        group = self._hits.state_group
        if group is None or hit.snapshot is None:
            return None
        return StateCopy(group, hit.snapshot, _state_at(lease.tables[group], hit.position))

    def _needs(self, number: int, hit: Hit, length: int) -> tuple[int, list[int], int]:
        """A group's first index, its blocks from the tree, and how many fresh ones follow."""
        group = self._groups[number]
        if group.kind == "state":
            restores = hit.snapshot is not None and not group.draft
            return 0, [hit.path[-1].blocks[number]] if restores else [], group.ring
        first = group.first_page(hit.position)
        shared = [] if group.draft else [node.blocks[number] for node in hit.path[first:]]
        stop = pages_for(length)
        if group.window:
            stop = min(stop, first + pages_for(group.window) + 1)
        return first, shared, stop - first - len(shared)

    # Growing and sliding

    def reach(self, lease: Lease) -> int:
        """The capacity that the lease would have with all the available pages."""
        reach = _UNBOUNDED
        for number in self._paged:
            reach = min(reach, self._reach(lease, number))
        return reach

    def lacking(self, lease: Lease, position: int) -> list[int]:
        """The groups that have no page for `position`, and none available."""
        return [number for number in self._paged if self._reach(lease, number) <= position]

    def grow(self, lease: Lease, end: int, slot: int) -> list[tuple[int, int, int, int]]:
        """Take pages for the positions before `end`, within `reach`. Returns the new entries."""
        entries = []
        pages = pages_for(end)
        for number in self._paged:
            table = lease.tables[number]
            while len(table) < pages:
                block = self._pools[number].take()
                entries.append((number, slot, len(table), block))
                table.append(block)
        lease.capacity = max(lease.capacity, pages * PAGE_SIZE)
        return entries

    def slide(self, lease: Lease, position: int) -> None:
        """Release the pages behind the windows. No row before `position` may be yet to run."""
        for number in self._windows:
            group = self._groups[number]
            first = group.first_page(position)
            while (index := lease.first_held[number]) < first:
                likely_hit = any(
                    group.first_page(end) <= index < end // PAGE_SIZE for end in lease.likely_hits
                )
                self._pools[number].release([lease.tables[number][index]], likely_hit)
                lease.first_held[number] += 1

    def would_slide(self, lease: Lease, number: int, position: int) -> bool:
        """Whether `slide` would release a page of this group."""
        return self._groups[number].first_page(position) > lease.first_held[number]

    def _reach(self, lease: Lease, number: int) -> int:
        return (len(lease.tables[number]) + self._pools[number].available) * PAGE_SIZE

    # Sharing

    def publish(self, lease: Lease, tokens: list[int], length: int) -> None:
        """Offer the full pages of `tokens[:length]` for reuse.

        Where the tree has a page already, the sequence's own stays private. Holding the tree's
        as well would let one sequence hold more pages than its length, and so than the pool has.
        """
        if not self._prefix_caching:
            return
        for index in range(len(lease.path), length // PAGE_SIZE):
            node = self._tree.extend(lease.path, lease.scope, tokens)
            for number in self._shared_paged:
                if number in node.blocks:
                    lease.has_duplicates = True
                elif index >= lease.first_held[number]:
                    self._pools[number].publish(lease.tables[number][index], node)
                    lease.published.append(index)

    def end_of_chunk(self, lease: Lease, start: int, end: int, length: int) -> int:
        """Where a prefill chunk that could run from `start` to `end` should stop for a snapshot."""
        group = self._hits.state_group
        if group is None or not self._pools[group].available:
            return end
        for position in lease.snapshot_positions:
            # A cut costs a step. For a mere guess, that is spent only until the pool has filled.
            wanted = position in lease.likely_hits or self._pools[group].free
            if wanted and start < position <= end:
                return position
        boundary = end - end % PAGE_SIZE
        return boundary if start < boundary and end < length else end

    def snapshot(self, lease: Lease, position: int, step: int) -> StateCopy | None:
        """Publish the state at a page boundary, where a published chunk of `step` ends."""
        group = self._hits.state_group
        assert group is not None
        index = position // PAGE_SIZE - 1
        node = lease.path[index]
        pool = self._pools[group]
        if group in node.blocks or not pool.available:
            return None
        block = pool.take()
        pool.publish(block, node)
        node.snapshot_step = step
        lease.published.append(index)
        ring_block = _state_at(lease.tables[group], position)
        return StateCopy(group, block, ring_block, likely_hit=position in lease.likely_hits)

    def copied(self, copy: StateCopy) -> None:
        self._pools[copy.group].release([copy.snapshot], copy.likely_hit)

    def withdraw(self, lease: Lease, position: int) -> tuple[Node, int] | None:
        """Hide what it published from `position` on. Returns the first such node and page."""
        indices = (index for index in lease.published if index >= position // PAGE_SIZE)
        first = min(indices, default=None)
        if first is None:
            return None
        lease.path[first].detach()
        return lease.path[first], first

    # Leaving

    def blocks_to_move(self, lease: Lease, first_page: int, position: int) -> list[list[int]]:
        """What a sequence needs to go on from `position`, apart from pages before `first_page`."""
        blocks = []
        for group, table in zip(self._groups, lease.tables, strict=True):
            if group.draft:
                continue
            if group.kind == "state":
                blocks.append([_state_at(table, position)])
            else:
                first = max(first_page, group.first_page(position))
                blocks.append(table[first : pages_for(position)])
        return blocks

    def release(self, lease: Lease) -> None:
        """Last pages first, so that a prefix outlives what follows it."""
        for pool, table, first in zip(self._pools, lease.tables, lease.first_held, strict=True):
            pool.release(reversed(table[first:]))
        if lease.has_duplicates:  # Its later pages are of no use without the tree's earlier ones.
            for number in self._shared_paged:
                for node in reversed(lease.path[lease.first_held[number] :]):
                    self._pools[number].touch(node)
        self._tree.unpin(lease.path)


def _state_at(ring: list[int], position: int) -> int:
    """The block with the state after `position` tokens."""
    return ring[position % len(ring)]
