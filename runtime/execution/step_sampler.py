"""A step's second phase, on the last stage: from hidden states to its results.

Rank 0 samples and tells the others, so that ranks can never disagree about a token. On a GPU a
graph does all that, unless a sampled row needs the host or has an adapter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hocket.runtime.comms.collectives import Group
from hocket.runtime.devices.device import Device
from hocket.runtime.devices.rows import Packer, Rows
from hocket.runtime.devices.slots import Slots
from hocket.runtime.execution.head_graphs import HeadGraph, HeadGraphs
from hocket.runtime.execution.launched import Results, checksums_of
from hocket.runtime.execution.loaded_model import LoadedModel
from hocket.runtime.execution.scoring import Scorer
from hocket.runtime.messages import Admission, Step
from hocket.runtime.sampling.drafts import verify
from hocket.runtime.sampling.grammars import Grammars, Masks, PendingMasks
from hocket.runtime.sampling.logprobs import Ranking, blocks_of
from hocket.runtime.sampling.sampler import Sampler
from hocket.runtime.settings import Settings


@dataclass(frozen=True, slots=True)
class SampledRows:
    """The rows of a step that get a token: a sequence's last known row, and its drafts."""

    host_slots: np.ndarray
    host_rows: np.ndarray
    graph: HeadGraph | None = None
    # With no graph: the slots and rows on the device, and how many drafts each row follows.
    on_device: Sequence[Tensor] = ()
    masks: PendingMasks | None = None


class StepSampler:
    def __init__(
        self, settings: Settings, device: Device, group: Group, slots: Slots, last_stage: bool
    ) -> None:
        self._device = device
        self._group = group
        self._slots = slots
        self._verifies = settings.max_drafts > 0
        self._graphs = HeadGraphs(device, slots.padding, settings.max_decode_rows)
        self._scorer = Scorer(device, slots)
        processed = settings.config.logprobs_mode == "processed_logprobs"
        self._sampler = Sampler(device, slots, settings.vocab_size, processed)
        self.grammars = Grammars(settings, device, slots) if last_stage and not group.rank else None

    def admit(self, admission: Admission) -> None:
        self._sampler.admit(admission)
        if self.grammars:
            self.grammars.admit(admission)

    def capture(self, model: LoadedModel) -> None:
        """Record the head and the sampler as graphs."""
        if self._gains_from_graphs:
            self._graphs.capture(partial(self._head, model, verifies=self._verifies), model.zeros)

    @property
    def _gains_from_graphs(self) -> bool:
        """On a CPU they are a few calls in any case."""
        return not self._device.ops.host_reads_are_free

    def select_rows(
        self, step: Step, slots: np.ndarray, counts: np.ndarray, drafts: np.ndarray
    ) -> SampledRows:
        """Given each run's slot, rows and drafts. Call this before the slots advance."""
        sampled = np.array(step.sampled, np.int64)
        selected = Rows.of(sampled, drafts[sampled] + 1)
        runs = selected.slots
        depths = selected.offsets
        from_end = depths - drafts[runs]
        host_slots = slots[runs]
        host_rows = counts.cumsum()[runs] - 1 + from_end
        table = [host_slots, host_rows, depths]
        if self._fits(self._graphs, host_slots) and not self._slots.adapters[host_slots].any():
            graph = self._graphs.prepare(table, self._sampler.narrows(host_slots))
            return SampledRows(host_slots, host_rows, graph)
        packer = Packer()
        places = packer.add(table)
        buffer = self._device.upload(packer.buffer())
        on_device = [buffer[place] for place in places]
        ahead = counts[runs] + from_end
        masks = self.grammars.start_masks(host_slots, ahead) if self.grammars else None
        return SampledRows(host_slots, host_rows, None, on_device, masks)

    def _fits(self, graphs: HeadGraphs, host_slots: np.ndarray) -> bool:
        """The same on all ranks, whose heads must have the same rows."""
        return 0 < len(host_slots) <= graphs.most_rows and not self._sampler.needs_host(host_slots)

    async def finish(
        self, step: Step, model: LoadedModel, hidden: Tensor, sampled: SampledRows
    ) -> Results:
        """The slots have advanced by all the step's rows but its drafts."""
        # The head comes first: on a CPU it sweeps the caches, which the rest then warms only once.
        logits = None
        if step.sampled and not sampled.graph:
            _, rows, _ = sampled.on_device
            all_sampled = len(sampled.host_rows) == hidden.shape[0]
            logits = await model.logits(hidden if all_sampled else hidden[rows], sampled.host_slots)
        # Every row is checked, so that bad KV is found by the step that stores it.
        results = Results(hidden.new_empty(0, dtype=torch.int64), checksums_of(hidden))
        if step.scorings:
            await self._scorer.score(model, hidden, step.scorings, results)
        if sampled.graph:  # Last, since a replay overwrites what the forward's graph gave.
            count = len(sampled.host_rows)
            results.tokens = await self._graphs.replay(
                sampled.graph, hidden, results.checksums, count
            )
        elif logits is not None:
            await self._sample_eagerly(step, model, logits, sampled, results)
        return results

    async def _head(
        self,
        model: LoadedModel,
        hidden: Tensor,
        slots: Tensor,
        depths: Tensor,
        narrows: bool,
        verifies: bool,
    ) -> tuple[Tensor, Tensor]:
        """What a graph holds."""
        logits = await model.logits(hidden)
        checksums = checksums_of(logits)
        positions = self._slots.computed[slots] + depths
        if self._group.rank == 0:
            tokens = self._sampler.draw(logits, slots, positions, narrows)
        else:
            tokens = torch.empty_like(slots)
        return await self._keep(tokens, slots, positions, depths if verifies else None), checksums

    async def _sample_eagerly(
        self, step: Step, model: LoadedModel, logits: Tensor, sampled: SampledRows, results: Results
    ) -> None:
        slots, rows, depths = sampled.on_device
        positions = self._slots.computed[slots] + depths
        if self._group.rank == 0:
            results.checksums.index_add_(0, rows, checksums_of(logits))
            masks = await sampled.masks(model.coordinator.on_progress) if sampled.masks else None
            tokens, results.sampled = self._sample(
                logits, sampled.host_slots, slots, positions, step.longest, masks
            )
            results.failures = masks.failures if masks else {}
        else:
            tokens = torch.empty_like(slots)
        results.tokens = await self._keep(tokens, slots, positions, depths if step.drafts else None)

    async def _keep(
        self, tokens: Tensor, slots: Tensor, positions: Tensor, depths: Tensor | None = None
    ) -> Tensor:
        """Puts rank 0's tokens in every rank's slots. With `depths`, it verifies the drafts."""
        await self._group.broadcast(tokens)
        kept = tokens if depths is None else verify(self._slots, slots, positions, depths, tokens)
        self._slots.tokens[slots, positions] = tokens.int()
        return kept

    def capture_drafts(self, model: LoadedModel, graphs: HeadGraphs) -> None:
        """A draft model's graphs. There a row's depth counts its own draft too."""
        if self._gains_from_graphs:
            graphs.capture(partial(self._head, model, verifies=False), model.zeros)

    def prepare_drafts(self, graphs: HeadGraphs, table: list[np.ndarray]) -> HeadGraph | None:
        """As `HeadGraphs.prepare`, or None if these rows need `draft`."""
        host_slots = table[0]
        if not self._fits(graphs, host_slots):
            return None
        return graphs.prepare(table, self._sampler.narrows(host_slots))

    async def draft(
        self, logits: Tensor, host_slots: np.ndarray, slots: Tensor, positions: Tensor, longest: int
    ) -> None:
        """Keeps a draft model's tokens. One that breaks a grammar is simply rejected later."""
        tokens = torch.empty_like(slots)
        if self._group.rank == 0:
            tokens, _ = self._sampler.sample(
                logits, host_slots, slots, positions, longest, drafting=True
            )
        await self._keep(tokens, slots, positions)

    def _sample(
        self,
        logits: Tensor,
        host_slots: np.ndarray,
        slots: Tensor,
        positions: Tensor,
        longest: int,
        masks: Masks | None,
    ) -> tuple[Tensor, list[Ranking]]:
        sample = self._sampler.sample
        blocks = blocks_of(self._device.ops, logits)
        if len(blocks) == 1:
            tokens, ranking = sample(logits, host_slots, slots, positions, longest, masks)
            return tokens, [ranking] if ranking else []
        tokens = torch.empty_like(slots)
        rankings = []
        for block in blocks:
            within = _masks_within(masks, block) if masks else None
            tokens[block], ranking = sample(
                logits[block], host_slots[block], slots[block], positions[block], longest, within
            )
            if ranking:
                wanted = {block.start + row: count for row, count in ranking.wanted.items()}
                rankings.append(Ranking(ranking.ids, ranking.values, wanted))
            self._device.mark()
        return tokens, rankings


def _masks_within(masks: Masks, block: slice) -> Masks | None:
    inside = (masks.rows >= block.start) & (masks.rows < block.stop)
    if not inside.any():
        return None
    return Masks(masks.rows[inside] - block.start, masks.bits[inside], {})
