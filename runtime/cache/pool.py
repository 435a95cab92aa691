"""One group's blocks. Each is free, held, or idle: unheld but in the tree, until it is needed."""

from collections import OrderedDict
from collections.abc import Iterable

from hocket.runtime.cache.groups import PADDING_BLOCK
from hocket.runtime.cache.tree import Node


class BlockPool:
    def __init__(self, group: int, size: int) -> None:
        self._group = group
        self._size = size
        self._free = list(range(size, PADDING_BLOCK, -1))
        self._holders = [0] * (size + 1)
        self._nodes: dict[int, Node] = {}  # of the blocks that are in the tree
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def held(self) -> int:
        return self._size - self.available

    def can_give(self, shared: list[int], fresh: int) -> bool:
        """Whether one can `hold` the blocks `shared`, and `take` so many others."""
        return fresh + sum(block in self._idle for block in shared) <= self.available

    def take(self) -> int:
        """Hold one of the `available` blocks, whose content is then void."""
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            node = self._nodes.pop(block)
            del node.blocks[self._group]
            node.prune()
        self._holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        """Share a block that is in the tree."""
        self._holders[block] += 1
        self._idle.pop(block, None)

    def publish(self, block: int, node: Node) -> None:
        """Put a held block in the tree."""
        node.blocks[self._group] = block
        self._nodes[block] = node

    def release(self, blocks: Iterable[int]) -> None:
        """Those that become idle will be evicted in this order."""
        holders = self._holders
        for block in blocks:
            holders[block] -= 1
            if holders[block]:
                continue
            if block in self._nodes:
                self._idle[block] = None
            else:
                self._free.append(block)

    def touch(self, node: Node) -> None:
        """Count the node's block, if it has one, as just used."""
        block = node.blocks.get(self._group, PADDING_BLOCK)
        if block in self._idle:
            self._idle.move_to_end(block)

    def evict_first(self, block: int) -> None:
        if block in self._idle:
            self._idle.move_to_end(block, last=False)
