"""Drafts from a smaller model, which is sampled with each sequence's own settings and noise."""

import numpy as np

from hocket.runtime.devices.device import Device
from hocket.runtime.devices.rows import Rows
from hocket.runtime.devices.slots import Slots
from hocket.runtime.execution.head_graphs import HeadGraphs
from hocket.runtime.execution.loaded_model import LoadedModel
from hocket.runtime.execution.step_sampler import StepSampler
from hocket.runtime.sampling.drafts import DraftPlan


class ModelDrafter:
    """Its caches are computed only for sequences that draft, so it first catches up with them."""

    def __init__(
        self,
        device: Device,
        slots: Slots,
        model: LoadedModel,
        sampler: StepSampler,
        most_sequences: int,
    ) -> None:
        self._device = device
        self._slots = slots
        self._model = model
        self._sampler = sampler
        self._graphs = HeadGraphs(device, slots.padding, most_sequences)

    def capture(self) -> None:
        """Record the head and the sampler as graphs."""
        self._sampler.capture_drafts(self._model, self._graphs)

    async def draft(self, plan: DraftPlan) -> None:
        rows = Rows.of(plan.slots, plan.rows)
        catching_up = Rows(rows.slots, rows.offsets - np.repeat(plan.behind, plan.rows))
        last_rows = np.cumsum(plan.rows) - 1
        await self._draft_one(plan, 0, catching_up, last_rows[plan.counts > 0])
        for depth in range(1, plan.counts.max()):
            slots = plan.slots[plan.counts > depth]
            rows = Rows(slots, np.full_like(slots, depth))
            await self._draft_one(plan, depth, rows, np.arange(len(slots)))

    async def _draft_one(
        self, plan: DraftPlan, depth: int, rows: Rows, sampled: np.ndarray
    ) -> None:
        """Compute the `rows`. The `sampled` ones give the drafts that follow `depth` others."""
        host_slots = rows.slots[sampled]
        table = [host_slots, sampled, np.full_like(sampled, depth + 1)]
        graph = self._sampler.prepare_drafts(self._graphs, table)
        hidden = await self._model.forward(rows)
        if graph:
            await self._graphs.run(graph, hidden)
        elif len(sampled):
            slots = self._device.upload(host_slots)
            if len(sampled) < len(rows):
                hidden = hidden[self._device.upload(sampled)]
            logits = await self._model.logits(hidden)
            positions = self._slots.computed[slots] + depth + 1
            await self._sampler.draft(logits, host_slots, slots, positions, plan.longest)
