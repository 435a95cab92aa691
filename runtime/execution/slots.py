"""Each running sequence's tokens, length and pages, kept on the device.

A sampled token is written to its sequence's slot, and the next step reads it from there. So that
step can be launched before the host knows the token, and no placeholder ever stands in for it.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hocket.models.batch import Batch, Cache
from hocket.models.caches import PAGE_SIZE, pages_for
from hocket.runtime.cache.pages import PADDING_PAGE
from hocket.runtime.execution.device import Device
from hocket.runtime.execution.layout import Rows
from hocket.runtime.messages import Step

_BLOCK = 128


@dataclass(frozen=True)
class History:
    """Several sequences' tokens, cut into blocks so that none is padded to another's length.

    A sequence's last block may run past its end, into whatever its slot held before.
    """

    owners: Tensor  # [blocks]: which of the sequences
    positions: Tensor  # [blocks, width]
    tokens: Tensor  # [blocks, width]


class Slots:
    def __init__(self, device: Device, count: int, max_len: int) -> None:
        self._device, on = device, device.ops.device
        self.padding = count  # an extra slot that stays at position 0 of the padding page
        self.tokens = torch.zeros(count + 1, max_len, dtype=torch.int32, device=on)
        self.computed = torch.zeros(count + 1, dtype=torch.int64, device=on)
        shape = (count + 1, pages_for(max_len))
        self.page_table = torch.full(shape, PADDING_PAGE, dtype=torch.int32, device=on)
        # Only the device knows a sequence's length. The host knows that its pages hold it.
        self._most_tokens = np.zeros(count + 1, np.int64)

    def update(self, step: Step) -> None:
        """Take in the step's new sequences, pages and tokens."""
        upload = self._device.upload
        for admission in step.admissions:
            tokens = upload(np.maximum(admission.tokens, -1).astype(np.int32))  # -1: an embedding
            self.tokens[admission.slot, : len(tokens)].copy_(tokens)
            self._most_tokens[admission.slot] = len(tokens)
        if step.admissions:
            slots, computed = upload(np.array([(a.slot, a.computed) for a in step.admissions])).T
            self.computed[slots] = computed
        if step.pages:
            table = np.array(step.pages)[:, 1:]
            np.maximum.at(self._most_tokens, table[:, 0], (table[:, 1] + 1) * PAGE_SIZE)
            slots, indices, pages = upload(table).T
            self.page_table[slots, indices] = pages.int()
        if step.tokens:
            slots, positions, tokens = upload(np.array(step.tokens)).T
            self.tokens[slots, positions] = tokens.int()
            self.computed.scatter_reduce_(0, slots, positions, "amax")

    def history(self, which: np.ndarray, longest: int, overlap: int = 0) -> History:
        """Of the slots `which`. A block begins with the `overlap` tokens that come before it."""
        lengths = np.minimum(self._most_tokens[which], longest)
        blocks = Rows.of(np.arange(len(which)), -(-lengths // _BLOCK))
        table = np.stack([blocks.slots, which[blocks.slots], blocks.offsets * _BLOCK])
        owners, slots, starts = self._device.upload(table)
        positions = starts.unsqueeze(1) + torch.arange(-overlap, _BLOCK, device=starts.device)
        return History(owners, positions, self.read(slots, positions))

    def read(self, slots: Tensor, positions: Tensor) -> Tensor:
        """[n], [n, width] -> [n, width]. A position outside its slot reads the nearest end."""
        return self.tokens[slots.unsqueeze(1), positions.clamp(0, self.tokens.shape[1] - 1)]

    def batch(
        self,
        caches: dict[int, Cache],
        slots: Tensor,
        offsets: Tensor,
        singles: Tensor,
        tiles: Tensor,
    ) -> Batch:
        positions = self.computed[slots] + offsets
        ids = self.tokens[slots, positions].long().clamp_(min=0)
        return Batch(ids, positions, positions, slots, singles, tiles.view(-1, 2), caches)
