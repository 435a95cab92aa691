"""How much of a path in the prefix tree a sequence can skip: what every group accepts."""

import msgspec

from hocket.models.caches import PAGE_SIZE
from hocket.runtime.cache.groups import CacheGroup
from hocket.runtime.cache.tree import Node


class Hit(msgspec.Struct, frozen=True):
    path: list[Node]  # of the pages that need be neither computed nor received
    position: int  # from which the sequence computes
    snapshot: int | None = None  # the block with the state at `position`
    likely_hits: frozenset[int] = frozenset()  # positions at which later hits are likely to end
    # Where its prefill may end a chunk, so that later sequences find the state there.
    snapshot_positions: tuple[int, ...] = ()
    grows_next_step: bool = False  # the step being planned writes a later snapshot of this path


class HitFinder:
    def __init__(self, groups: tuple[CacheGroup, ...]) -> None:
        shared = {number: group for number, group in enumerate(groups) if not group.draft}
        self._paged = {number: group for number, group in shared.items() if group.kind != "state"}
        # A model's rings are all of one size, so it has at most one such group.
        self.state_group = next((number for number in shared if number not in self._paged), None)

    def for_prefill(self, path: list[Node], length: int, reusable: int, step: int) -> Hit:
        """For a sequence of `length` tokens that starts in `step`, and may skip `reusable`."""
        most = min(len(path), reusable // PAGE_SIZE)
        pages = self._accepted_by_all(path, most, step)
        position = pages * PAGE_SIZE
        likely_hits = _likely_hits(path, length, position)
        if self.state_group is None:
            return Hit(path[:pages], position, likely_hits=likely_hits)
        return Hit(
            path[:pages],
            position,
            snapshot=path[pages - 1].blocks[self.state_group] if pages else None,
            likely_hits=likely_hits,
            snapshot_positions=self._snapshot_positions(path, length, likely_hits),
            grows_next_step=any(node.snapshot_step == step for node in path[pages:most]),
        )

    def for_transfer(self, path: list[Node], position: int) -> Hit:
        """For a sequence whose state at `position`, and later pages, come from another replica."""
        pages = len(path)
        for number, group in self._paged.items():
            pages = _first_gap(path, number, group.first_page(position), pages)
        return Hit(path[:pages], position)

    def _accepted_by_all(self, path: list[Node], pages: int, step: int) -> int:
        """The least of the groups' own hits is no hit: a shorter one needs another window."""
        for number, group in self._paged.items():
            if group.kind == "full":  # It also accepts every shorter hit, so it is asked once.
                pages = _first_gap(path, number, 0, pages)
        while True:
            before = pages
            if self.state_group is not None:
                while pages and not self._has_snapshot(path[pages - 1], step):
                    pages -= 1
            for number, group in self._paged.items():
                if group.window:
                    pages = _first_gap(path, number, group.first_page(pages * PAGE_SIZE), pages)
            if pages == before:
                return pages

    def _has_snapshot(self, node: Node, step: int) -> bool:
        """A step restores state before its forward, and takes snapshots after it."""
        return self.state_group in node.blocks and node.snapshot_step < step

    def _snapshot_positions(
        self, path: list[Node], length: int, likely_hits: frozenset[int]
    ) -> tuple[int, ...]:
        """A new text also gets one half way, since nothing shows where a system prompt ends."""
        positions = set(likely_hits)
        half_way = length // 2 // PAGE_SIZE
        if half_way > len(path) + 1:
            positions.add(half_way * PAGE_SIZE)
        if path and self.state_group in path[-1].blocks:
            positions.discard(len(path) * PAGE_SIZE)
        return tuple(sorted(positions))


def _likely_hits(path: list[Node], length: int, own_hit: int) -> frozenset[int]:
    """Its own, its last page boundary, and where the tree branches, as after a system prompt."""
    positions = {own_hit, (length - 1) // PAGE_SIZE * PAGE_SIZE}
    if path and path[-1].children:
        positions.add(len(path) * PAGE_SIZE)
    return frozenset(positions)


def _first_gap(path: list[Node], group: int, start: int, stop: int) -> int:
    """The first of these pages that the group lacks, or else `stop`."""
    return next((index for index in range(start, stop) if group not in path[index].blocks), stop)
