"""Guesses at a sequence's next tokens, written into its slot, and the check of those guesses.

A draft is only an input. What is kept is always what the model itself samples at each position.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hocket.runtime.devices.device import Device
from hocket.runtime.devices.rows import Rows, within_runs
from hocket.runtime.devices.slots import Slots
from hocket.runtime.messages import REJECTED, Step

_LONGEST_MATCH = 6
_NO_TOKEN = -2  # before the text's start; -1 is an embedding


@dataclass(frozen=True)
class DraftPlan:
    """A step's `Drafting`s as arrays."""

    slots: np.ndarray
    counts: np.ndarray  # of drafts
    behind: np.ndarray  # where a draft model starts, before the last token
    rows: np.ndarray  # that it first computes
    longest: int

    @classmethod
    def of(cls, step: Step) -> "DraftPlan":
        table = np.array([(step.slots[d.run], d.count, d.behind, d.rows) for d in step.drafts])
        slots, counts, behind, rows = table.T.copy()
        return cls(slots, counts, behind, rows, step.longest)

    def places(self, device: Device, slots: Slots) -> tuple[Tensor, Tensor]:
        """Where the drafts go in `Slots.tokens`."""
        drafts = Rows(np.repeat(self.slots, self.counts), within_runs(self.counts))
        slot, depth = device.upload(np.stack([drafts.slots, drafts.offsets]))
        return slot, slots.computed[slot] + depth + 1


class Drafter(Protocol):
    async def draft(self, plan: DraftPlan) -> None: ...


class NgramDrafter:
    """Repeats what followed the latest of the best earlier matches of the text's end."""

    def __init__(self, device: Device, slots: Slots, vocab_size: int) -> None:
        self._device = device
        self._slots = slots
        self._vocab = vocab_size
        # A matching token counts for more than all those before it, so the longest match wins.
        self._match_weights = device.upload(1 << np.arange(_LONGEST_MATCH, dtype=np.uint8))

    async def draft(self, plan: DraftPlan) -> None:
        tokens = self._slots.tokens
        slots = self._device.upload(plan.slots.copy())
        drafts = Rows.of(np.arange(len(slots)), plan.counts)
        owner, depth = self._device.upload(np.stack([drafts.slots, drafts.offsets]))
        last = self._slots.computed[slots]
        best = self._match(plan, slots, last)[owner]
        slot = slots[owner]
        last = last[owner]
        # A match that runs into the end of the text is a loop, and goes round again.
        source = best + 1 + depth % (last - best).clamp(min=1)
        tokens[slot, last + 1 + depth] = tokens[slot, source].clamp(0, self._vocab - 1)

    def _match(self, plan: DraftPlan, slots: Tensor, last: Tensor) -> Tensor:
        """For each sequence, the position at which its best match ends."""
        overlap = _LONGEST_MATCH - 1
        history = self._slots.history(plan.slots, plan.longest, overlap)
        text = history.tokens.masked_fill_(history.positions < 0, _NO_TOKEN)
        windows = text.unfold(1, _LONGEST_MATCH, 1)  # [blocks, where each ends, its tokens]
        at = last.unsqueeze(1) + torch.arange(-overlap, 1, device=last.device)
        ending = self._slots.read(slots, at).masked_fill_(at < 0, _NO_TOKEN)
        matches = windows == ending[history.owners].unsqueeze(1)
        ends = history.positions[:, overlap:]
        score = (matches * self._match_weights).sum(2) * plan.longest + ends
        score *= ends < last[history.owners].unsqueeze(1)
        best = torch.zeros_like(last).scatter_reduce_(0, history.owners, score.amax(1), "amax")
        return best % plan.longest


def verify(slots: Slots, slot: Tensor, positions: Tensor, depths: Tensor, tokens: Tensor) -> Tensor:
    """`tokens`, with REJECTED for each that followed a wrong draft. The slots advance to match.

    A row's depth is how many drafts it follows. The slots must still hold those drafts.
    """
    wrong = (tokens != slots.tokens[slot, positions]).long()
    wrong_before = wrong.cumsum(0) - wrong
    first_rows = torch.arange(len(tokens), device=tokens.device) - depths
    accepted = wrong_before == wrong_before[first_rows]
    slots.computed.index_add_(0, slot, (accepted & (depths > 0)).long())
    return torch.where(accepted, tokens, REJECTED)
