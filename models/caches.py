"""What a layer keeps of a sequence between steps, and which part of it each rank holds.

A model declares its caches, and the runtime pages, shares and moves them without knowing what
they mean. Nothing here needs torch.
"""

import msgspec

PAGE_SIZE = 16  # tokens in a page of KV


class Paged(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """`parts` vectors for each head of each token: a key and a value, or one latent."""

    layer: int
    heads: int
    head_dim: int
    query_heads: int
    parts: int = 2
    window: int = 0  # a token sees so many, itself included; 0 is all
    chunked: bool = False  # it sees only those since the last multiple of `window`
    chosen: int = 0  # if not 0, a token may attend to only so many, which labels pick

    def first_visible(self, position: int) -> int:
        """The earliest position that the token at `position` attends to."""
        if not self.window:
            return 0
        if self.chunked:
            return position - position % self.window
        return max(position - self.window + 1, 0)

    def held(self, rank: int, size: int) -> range:
        """With more ranks than heads, several ranks hold one head."""
        if size <= self.heads:
            return share(self.heads, rank, size)
        head = next(head for head in range(self.heads) if rank in share(size, head, self.heads))
        return range(head, head + 1)

    def queries(self, rank: int, size: int) -> range:
        """All the query heads of the rank's heads, or its share of them where it shares a head.

        Either way each of its heads serves equally many, as the kernels need.
        """
        held = self.held(rank, size)
        group = self.query_heads // self.heads
        if size <= self.heads:
            return range(held.start * group, held.stop * group)
        holders = share(size, held.start, self.heads)
        part = share(group, rank - holders.start, len(holders))
        return range(held.start * group + part.start, held.start * group + part.stop)


class Labels(Paged, frozen=True, kw_only=True):
    """A short vector for each head of each token, by which sparse attention scores the context.

    They have the window of the cache that they label, so both lie in the same pages.
    """

    parts: int = 1


class State(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A recurrence's memory: `values` fp32 numbers for each head, whatever the sequence's length.

    A head is the least that a rank can compute alone, such as a key head with its value heads.
    """

    layer: int
    heads: int
    values: int

    def held(self, rank: int, size: int) -> range:
        """With more ranks than heads, every rank holds them all."""
        return share(self.heads, rank, size) if size <= self.heads else range(self.heads)


CacheSpec = Paged | Labels | State


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def whole_pages(tokens: int) -> int:
    """Rounded up to the end of a page."""
    return pages_for(tokens) * PAGE_SIZE


def share(total: int, index: int, parts: int) -> range:
    """One of `parts` nearly equal runs of `range(total)`."""
    return range(total * index // parts, total * (index + 1) // parts)


def scaled(run: range, factor: int) -> range:
    """The members of a run of groups, each of which has `factor`."""
    return range(run.start * factor, run.stop * factor)
