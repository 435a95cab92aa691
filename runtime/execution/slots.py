"""Each running sequence's tokens, length and pages, kept on the device.

A sampled token is written to its sequence's slot, and the next step reads it from there. So that
step can be launched before the host knows the token, and no placeholder ever stands in for it.
"""

import numpy as np
import torch
from torch import Tensor

from hocket.models.batch import Batch
from hocket.runtime.execution.device import Device
from hocket.runtime.messages import Step
from hocket.runtime.scheduling.pages import PADDING_PAGE
from hocket.runtime.settings import pages_for


class Slots:
    def __init__(self, device: Device, count: int, max_len: int) -> None:
        self._device, on = device, device.ops.device
        self.padding = count  # an extra slot that stays at position 0 of the padding page
        self.tokens = torch.zeros(count + 1, max_len, dtype=torch.int32, device=on)
        self.computed = torch.zeros(count + 1, dtype=torch.int64, device=on)
        shape = (count + 1, pages_for(max_len))
        self._page_table = torch.full(shape, PADDING_PAGE, dtype=torch.int32, device=on)

    def update(self, step: Step) -> None:
        """Take in the step's new sequences, pages and tokens."""
        upload = self._device.upload
        for admission in step.admissions:
            tokens = upload(np.maximum(admission.tokens, -1).astype(np.int32))  # -1: an embedding
            self.tokens[admission.slot, : len(tokens)].copy_(tokens)
        if step.admissions:
            slots, computed = upload(np.array([(a.slot, a.computed) for a in step.admissions])).T
            self.computed[slots] = computed
        if step.pages:
            slots, indices, pages = upload(np.array(step.pages)).T
            self._page_table[slots, indices] = pages.int()
        if step.tokens:
            slots, positions, tokens = upload(np.array(step.tokens)).T
            self.tokens[slots, positions] = tokens.int()
            self.computed.scatter_reduce_(0, slots, positions, "amax")

    def batch(
        self, kv: Tensor, slots: Tensor, offsets: Tensor, singles: Tensor, tiles: Tensor
    ) -> Batch:
        positions = self.computed[slots] + offsets
        ids = self.tokens[slots, positions].long().clamp_(min=0)
        return Batch(ids, positions, slots, singles, tiles.view(-1, 2), self._page_table, kv)
