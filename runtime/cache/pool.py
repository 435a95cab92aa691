"""One group's blocks. Each is free, held, or idle: unheld but in the tree, until it is needed."""

from collections import OrderedDict
from collections.abc import Iterable

from hocket.runtime.cache.groups import PADDING_BLOCK
from hocket.runtime.cache.tree import Node

_UNLIKELY_SHARE = 0.25  # of the idle blocks


class BlockPool:
    def __init__(self, group: int, size: int) -> None:
        self._group = group
        self._size = size
        self._free = list(range(size, PADDING_BLOCK, -1))
        self._holders = [0] * (size + 1)
        self._nodes: dict[int, Node] = {}  # of the blocks that are in the tree
        # Idle blocks, least recently used first. A long prompt leaves many that are unlikely to
        # be hit. Beyond their share those are evicted first, or they would flush all the others.
        self._likely: OrderedDict[int, None] = OrderedDict()
        self._unlikely: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._likely) + len(self._unlikely)

    @property
    def held(self) -> int:
        return self._size - self.available

    def holders(self, block: int) -> int:
        return self._holders[block]

    def can_give(self, shared: list[int], fresh: int) -> bool:
        """Whether one can `hold` the blocks `shared`, and `take` so many others."""
        return fresh + sum(not self._holders[block] for block in shared) <= self.available

    def take(self) -> int:
        """Hold one of the `available` blocks, whose content is then void."""
        if self._free:
            block = self._free.pop()
        else:
            crowded = len(self._unlikely) > _UNLIKELY_SHARE * self.available
            idle = self._unlikely if crowded else self._likely
            block, _ = idle.popitem(last=False)
            node = self._nodes.pop(block)
            del node.blocks[self._group]
            node.prune()
        self._holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        """Share a block that is in the tree."""
        self._holders[block] += 1
        self._likely.pop(block, None)
        self._unlikely.pop(block, None)

    def publish(self, block: int, node: Node) -> None:
        """Put a held block in the tree."""
        node.blocks[self._group] = block
        self._nodes[block] = node

    def release(self, blocks: Iterable[int], likely_hit: bool = True) -> None:
        """Those that become idle will be evicted in this order."""
        holders = self._holders
        idle = self._likely if likely_hit else self._unlikely
        for block in blocks:
            holders[block] -= 1
            if holders[block]:
                continue
            if block in self._nodes:
                idle[block] = None
            else:
                self._free.append(block)

    def touch(self, node: Node) -> None:
        """Count the node's block, if it has one, as just used."""
        block = node.blocks.get(self._group, PADDING_BLOCK)
        if block in self._likely:
            self._likely.move_to_end(block)
