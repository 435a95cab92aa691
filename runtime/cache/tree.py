"""The radix tree in which a prefix finds its blocks again. One edge is one full page of tokens."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import msgspec

from hocket.models.caches import PAGE_SIZE
from hocket.runtime.messages import Request


class Node(msgspec.Struct, eq=False):
    """A prefix. A paged group may have its last page, and a state group the state after it.

    Each group evicts by itself, so any of them may lack a block here, also above a node that
    has one. A node stays as long as it has a block, a child or a pin.
    """

    parent: "Node | None"
    key: Hashable
    blocks: dict[int, int] = {}  # by group
    children: dict[Hashable, "Node"] = {}
    pins: int = 0  # sequences whose path ends here
    snapshot_step: int = -1  # the step that writes its state

    def detach(self) -> None:
        """Nobody finds this prefix again, or any longer one. Their holders keep their blocks."""
        parent = self.parent
        if parent is not None:
            del parent.children[self.key]
            self.parent = None
            parent.prune()

    def prune(self) -> None:
        """Remove this node if nothing keeps it, and then those above that only it kept."""
        node = self
        while node.parent is not None and not (node.blocks or node.children or node.pins):
            parent = node.parent
            del parent.children[node.key]
            node.parent = None
            node = parent


class Scope(NamedTuple):
    """What a sequence's pages may depend on, beside its tokens."""

    salt: str | None = None
    prompt_len: int = 0
    # By page: the start and the digest of each encoder input that begins there.
    inputs: Mapping[int, tuple[tuple[int, bytes], ...]] = {}

    @classmethod
    def of(cls, request: Request) -> "Scope":
        inputs: dict[int, tuple[tuple[int, bytes], ...]] = {}
        for each in request.encoder_inputs:
            page = each.start // PAGE_SIZE
            inputs[page] = (*inputs.get(page, ()), (each.start, each.digest))
        return cls(request.cache_salt, len(request.prompt), inputs)


class PrefixTree:
    """A path is the nodes of a sequence's first pages, in order."""

    def __init__(self, sparse_replies: bool = False) -> None:
        """With `sparse_replies`, a token's KV in a reply is not what it would be in a prompt."""
        self.root = Node(None, None)
        self._sparse_replies = sparse_replies

    def find(self, scope: Scope, tokens: list[int], pages: int) -> list[Node]:
        """The path of as many of the first `pages` pages as the tree has."""
        path = []
        node = self.root
        for index in range(pages):
            child = node.children.get(self._key(scope, tokens, index))
            if child is None:
                break
            path.append(child)
            node = child
        return path

    def extend(self, path: list[Node], scope: Scope, tokens: list[int]) -> Node:
        """Add the next page to a pinned path. The pin moves along."""
        parent = path[-1] if path else self.root
        key = self._key(scope, tokens, len(path))
        node = parent.children.get(key)
        if node is None:
            node = parent.children[key] = Node(parent, key)
        if path:
            parent.pins -= 1
        node.pins += 1
        path.append(node)
        return node

    def pin(self, path: list[Node]) -> None:
        if path:
            path[-1].pins += 1

    def unpin(self, path: list[Node]) -> None:
        if path:
            path[-1].pins -= 1
            path[-1].prune()

    def _key(self, scope: Scope, tokens: list[int], index: int) -> Hashable:
        end = (index + 1) * PAGE_SIZE
        key: Hashable = tuple(tokens[end - PAGE_SIZE : end])
        if self._sparse_replies and end > scope.prompt_len:
            key = scope.prompt_len, key
        if index in scope.inputs:
            key = scope.inputs[index], key
        return key if index else (scope.salt, key)
