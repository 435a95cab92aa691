"""How many blocks each group's pool has, for a given context or within the shards' memory."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import msgspec

from hocket.models.caches import pages_for
from hocket.runtime.cache.groups import CacheGroup, cache_groups
from hocket.runtime.settings import Settings

_USUAL_PAGES = 128  # memory is divided among the groups as if each sequence were this long
_FEW_OTHERS = 7  # sequences that should be able to run beside a longest one
_ENOUGH_SNAPSHOTS = 32  # however few sequences run at once
# Beside a fixed context, state may take as much memory as the pages do, and at least these.
_MODEST_BYTES = 256 << 20
_MODEST_SEQUENCES = 4


class PoolSizes(msgspec.Struct, frozen=True):
    pages: int  # of context: the longest sequence, and in a full group all of them together
    sequences: int  # that have state, and so can run, at once
    blocks: tuple[int, ...]  # of each group, without the padding block


class Budget(msgspec.Struct, frozen=True):
    """One shard's memory for its pools, and the bytes of a block of each group there."""

    nbytes: int
    block_bytes: tuple[int, ...]

    def needs(self, sizes: PoolSizes) -> int:
        pairs = zip(sizes.blocks, self.block_bytes, strict=True)
        return sum(blocks * nbytes for blocks, nbytes in pairs)

    def holds(self, sizes: PoolSizes) -> bool:
        return self.needs(sizes) <= self.nbytes


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """Under any of its results, one sequence of `pages` can run to its end."""

    groups: tuple[CacheGroup, ...]
    longest: int  # pages of `max_model_len`
    slots: int
    tokens_in_flight: int
    prefix_caching: bool = True

    @classmethod
    def of(cls, settings: Settings) -> Self:
        config = settings.config
        draft = settings.draft.model if settings.draft and settings.max_drafts else None
        return cls(
            groups=cache_groups(settings.model, draft, settings.max_drafts),
            longest=pages_for(settings.max_model_len),
            slots=config.max_num_seqs,
            tokens_in_flight=settings.steps_in_flight
            * (settings.max_step_tokens + settings.longest_span),
            prefix_caching=settings.prefix_caching,
        )

    def for_one_sequence(self, pages: int) -> PoolSizes:
        return self._sizes(pages, 0, 0)

    def for_whole_context(self) -> PoolSizes:
        """For one longest sequence, and the windows and states of a few that share its pages."""
        return self._sizes(self.longest, 0, _FEW_OTHERS)

    def for_context(self, pages: int, budgets: list[Budget]) -> PoolSizes:
        """For sequences of any lengths that have `pages` in all. It may exceed the budgets."""

        def is_modest(others: int) -> bool:
            sizes = self._sizes(0, pages, others)
            return all(self._state_is_modest(sizes, budget) for budget in budgets)

        others = _largest(max(self.slots, _ENOUGH_SNAPSHOTS), is_modest)
        return self._sizes(0, pages, max(others, _MODEST_SEQUENCES - 1))

    def for_budgets(self, budgets: list[Budget], promised: int = 0) -> PoolSizes:
        """The most that every shard holds, but no fewer than `promised` pages, which may be 0.

        The whole context comes first. If that cannot fit, it gives way to concurrency.
        """

        def fits(sizes: PoolSizes) -> bool:
            return all(budget.holds(sizes) for budget in budgets)

        first = self.longest if fits(self.for_whole_context()) else promised
        usual = min(self.longest, _USUAL_PAGES)

        def shared_out(pages: int) -> PoolSizes:
            useful = min(pages, self.longest * self.slots)
            return self._sizes(first, max(useful - first, 0), pages // usual)

        most = self.longest * max(self.slots, _ENOUGH_SNAPSHOTS)
        return shared_out(_largest(most, lambda pages: fits(shared_out(pages))))

    def _sizes(self, first: int, spare: int, others: int) -> PoolSizes:
        """One sequence has `first` pages, and any number have `spare` pages among them.

        Beside it, `others` each have a window, a ring of states and a snapshot.
        """
        has_state = any(group.kind == "state" for group in self.groups)
        sequences = min(1 + others, self.slots) if has_state else self.slots
        snapshots = min(others, max(self.slots, _ENOUGH_SNAPSHOTS)) if self.prefix_caching else 0
        blocks = []
        for group in self.groups:
            if group.kind == "full":
                blocks.append(first + spare)
            elif group.kind == "state":
                blocks.append(sequences * group.ring + (0 if group.draft else snapshots))
            else:
                blocks.append(self._window_pages(group, first, spare, others))
        return PoolSizes(first + spare, sequences, tuple(blocks))

    def _window_pages(self, group: CacheGroup, first: int, spare: int, others: int) -> int:
        window = pages_for(group.window) + 2  # Neither end need lie on a page boundary.
        in_flight = pages_for(self.tokens_in_flight)
        most = self.slots * window + in_flight
        if self.prefix_caching:  # As much again keeps the windows of past sequences.
            most *= 2
        for_pages = min(first, window + in_flight) + spare
        for_sequences = window + others * min(window, _USUAL_PAGES)
        return min(max(for_pages, for_sequences), first + spare, most)

    def _state_is_modest(self, sizes: PoolSizes, budget: Budget) -> bool:
        state = sum(
            blocks * budget.block_bytes[number]
            for number, blocks in enumerate(sizes.blocks)
            if self.groups[number].kind == "state"
        )
        paged = budget.needs(sizes) - state
        return state <= min(max(paged, _MODEST_BYTES), max(budget.nbytes - paged, 0))


def _largest(most: int, allowed: Callable[[int], bool]) -> int:
    """The largest number up to `most` that is allowed, as all below it are; 0 if none is."""
    return bisect_left(range(1, most + 1), True, key=lambda number: not allowed(number))
