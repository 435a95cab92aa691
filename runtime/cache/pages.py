"""KV pages, and the radix tree that finds a prefix's pages again. One edge is one full page."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from hocket.models.caches import PAGE_SIZE

PADDING_PAGE = 0  # never handed out: rows that pad a graph write here


@dataclass(eq=False, slots=True)
class Node:
    page: int
    key: Hashable
    siblings: dict[Hashable, "Node"]
    children: dict[Hashable, "Node"] = field(default_factory=dict)
    holders: int = 0


@dataclass(slots=True)
class Lease:
    """A sequence's pages in order. The first `len(nodes)` are in the tree; the rest are private."""

    salt: str | None
    pages: list[int] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


class PagePool:
    """A page is free, held by leases, or idle: unheld but still in the tree, until it is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(range(size, PADDING_PAGE, -1))
        self._roots: dict[Hashable, Node] = {}
        # Oldest first. Whoever holds a node holds its parent too, and lets go of the child first,
        # so the oldest is always a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def lease(self, salt: str | None, tokens: list[int], reuse: int, pages: int) -> Lease | None:
        """`pages` pages, starting with any that hold part of `tokens[:reuse]`; None if too few."""
        lease = Lease(salt)
        while (len(lease.nodes) + 1) * PAGE_SIZE <= reuse:
            children, key = self._next_edge(lease, tokens)
            if key not in children:
                break
            lease.nodes.append(children[key])
        if pages - sum(node.holders > 0 for node in lease.nodes) > self.available:
            return None
        for node in lease.nodes:
            node.holders += 1
            self._idle.pop(node, None)
            lease.pages.append(node.page)
        while len(lease.pages) < pages:
            self.extend(lease)
        return lease

    def extend(self, lease: Lease) -> None:
        """Add one of the `available` pages."""
        if self._free:
            lease.pages.append(self._free.pop())
        else:
            node, _ = self._idle.popitem(last=False)
            del node.siblings[node.key]
            lease.pages.append(node.page)

    def publish(self, lease: Lease, tokens: list[int], length: int) -> None:
        """Offer the full pages of `tokens[:length]` for reuse.

        It stops at a page that the tree already has. Holding that twin as well would let one
        sequence pin more pages than its length, and so more than the pool has.
        """
        while (len(lease.nodes) + 1) * PAGE_SIZE <= length:
            children, key = self._next_edge(lease, tokens)
            if key in children:
                return
            children[key] = Node(lease.pages[len(lease.nodes)], key, children, holders=1)
            lease.nodes.append(children[key])

    def withdraw(self, node: Node) -> None:
        """Nobody finds this page again, or any that follow it. Their holders keep them."""
        del node.siblings[node.key]
        node.siblings = {node.key: node}

    def release(self, lease: Lease) -> None:
        self._free += lease.pages[len(lease.nodes) :]
        for node in reversed(lease.nodes):
            node.holders -= 1
            if not node.holders:
                self._idle[node] = None
        lease.pages, lease.nodes = [], []

    def _next_edge(self, lease: Lease, tokens: list[int]) -> tuple[dict[Hashable, Node], Hashable]:
        start = len(lease.nodes) * PAGE_SIZE
        page = tuple(tokens[start : start + PAGE_SIZE])
        if lease.nodes:
            return lease.nodes[-1].children, page
        return self._roots, (lease.salt, page)
