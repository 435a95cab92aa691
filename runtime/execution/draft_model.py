"""Drafts from a smaller model, which is sampled with each sequence's own settings and noise."""

import numpy as np

from hocket.runtime.devices.device import Device
from hocket.runtime.devices.rows import Rows
from hocket.runtime.devices.slots import Slots
from hocket.runtime.execution.loaded_model import LoadedModel
from hocket.runtime.execution.step_sampler import StepSampler
from hocket.runtime.sampling.drafts import DraftPlan


class ModelDrafter:
    """Its caches are computed only for sequences that draft, so it first catches up with them."""

    def __init__(
        self, device: Device, slots: Slots, model: LoadedModel, sampler: StepSampler
    ) -> None:
        self._device = device
        self._slots = slots
        self._model = model
        self._sampler = sampler

    async def draft(self, plan: DraftPlan) -> None:
        upload = self._device.upload
        rows = Rows.of(plan.slots, plan.rows)
        offsets = rows.offsets - np.repeat(plan.behind, plan.rows)
        hidden = await self._model.forward(Rows(rows.slots, offsets))
        last_rows = np.cumsum(plan.rows) - 1
        hidden = hidden[upload(last_rows[plan.counts > 0])]
        for depth in range(plan.counts.max()):
            host_slots = plan.slots[plan.counts > depth]
            if depth:
                hidden = await self._model.forward(
                    Rows(host_slots, np.full_like(host_slots, depth))
                )
            logits = await self._model.logits(hidden)
            slots = upload(host_slots.copy())
            positions = self._slots.computed[slots] + depth + 1
            tokens = await self._sampler.draft(logits, host_slots, slots, positions, plan.longest)
            self._slots.tokens[slots, positions] = tokens.int()
