"""A step's second phase, on the last stage: from hidden states to its results.

Rank 0 samples and tells the others, so that ranks can never disagree about a token.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hocket.runtime.comms.collectives import Group
from hocket.runtime.devices.device import Device
from hocket.runtime.devices.rows import Packer, Rows
from hocket.runtime.devices.slots import Slots
from hocket.runtime.execution.launched import Results
from hocket.runtime.execution.loaded_model import LoadedModel
from hocket.runtime.messages import Admission, Scoring, Step
from hocket.runtime.sampling.drafts import verify
from hocket.runtime.sampling.grammars import Grammars, Masks, PendingMasks
from hocket.runtime.sampling.logprobs import Ranking, rank, with_ranks
from hocket.runtime.sampling.pooling import summarise
from hocket.runtime.sampling.sampler import Sampler
from hocket.runtime.settings import Settings

_SCORED_ROWS = 256  # prompt rows whose logits exist at one time
_CPU_LOGITS = 4 << 20  # at one time: a copy of more would be given fresh pages, which is slow


@dataclass(frozen=True, slots=True)
class SampledRows:
    """The rows of a step that get a token: a sequence's last known row, and its drafts."""

    host_slots: np.ndarray
    host_rows: np.ndarray
    slots: Tensor
    rows: Tensor
    depths: Tensor  # how many drafts each follows
    positions: Tensor  # of the new tokens
    masks: PendingMasks | None


class StepSampler:
    def __init__(
        self, settings: Settings, device: Device, group: Group, slots: Slots, last_stage: bool
    ) -> None:
        self._device = device
        self._group = group
        self._slots = slots
        processed = settings.config.logprobs_mode == "processed_logprobs"
        self._sampler = Sampler(device, slots, settings.vocab_size, processed)
        self.grammars = Grammars(settings, device, slots) if last_stage and not group.rank else None

    def admit(self, admission: Admission) -> None:
        self._sampler.admit(admission)
        if self.grammars:
            self.grammars.admit(admission)

    def capture(self, model: LoadedModel) -> None:
        """Record the head and the sampler as graphs, where the device gains from that."""

    def select_rows(
        self, step: Step, slots: np.ndarray, counts: np.ndarray, drafts: np.ndarray
    ) -> SampledRows:
        """Given each run's slot, rows and drafts. Call this before the slots advance."""
        sampled = np.array(step.sampled, np.int64)
        selected = Rows.of(sampled, drafts[sampled] + 1)
        runs = selected.slots
        from_end = selected.offsets - drafts[runs]
        host_slots = slots[runs]
        host_rows = counts.cumsum()[runs] - 1 + from_end
        packer = Packer()
        places = packer.add([host_slots, host_rows, selected.offsets, counts[runs] + from_end])
        buffer = self._device.upload(packer.buffer())
        on_device, rows, depths, ahead = [buffer[place] for place in places]
        positions = self._slots.computed[on_device] + ahead
        masks = (
            self.grammars.start_masks(host_slots, on_device, positions) if self.grammars else None
        )
        return SampledRows(host_slots, host_rows, on_device, rows, depths, positions, masks)

    async def finish(
        self, step: Step, model: LoadedModel, hidden: Tensor, sampled: SampledRows
    ) -> Results:
        # The head comes first: on a CPU it sweeps the caches, which the rest then warms only once.
        logits = None
        if step.sampled:
            all_sampled = len(sampled.host_rows) == hidden.shape[0]
            rows = hidden if all_sampled else hidden[sampled.rows]
            logits = await model.logits(rows, sampled.host_slots)
        # Every row is checked, so that bad KV is found by the step that stores it.
        results = Results(torch.empty_like(sampled.slots), _checksums(hidden))
        if model.info.ranks_pairs:
            firsts = self._device.upload(np.array([scoring.row for scoring in step.scorings]))
            slots = np.array([scoring.slot for scoring in step.scorings])
            scores = await model.logits(hidden[firsts], slots)
            results.checksums.index_add_(0, firsts, _checksums(scores))
            results.sums += scores.unbind()
        else:
            for scoring in step.scorings:
                await self._score(model, hidden, scoring, results)
        if logits is None:
            return results
        tokens = results.tokens
        if self._group.rank == 0:
            results.checksums.index_add_(0, sampled.rows, _checksums(logits))
            masks = await sampled.masks(model.coordinator.on_progress) if sampled.masks else None
            tokens, results.sampled = self._sample(logits, sampled, step.longest, masks)
            results.failures = masks.failures if masks else {}
        await self._group.broadcast(tokens)
        results.tokens = tokens
        if step.drafts:
            results.tokens = verify(
                self._slots, sampled.slots, sampled.positions, sampled.depths, tokens
            )
        self._slots.tokens[sampled.slots, sampled.positions] = tokens.int()
        return results

    async def draft(
        self, logits: Tensor, host_slots: np.ndarray, slots: Tensor, positions: Tensor, longest: int
    ) -> Tensor:
        """A draft model's tokens. They know no grammar: one that breaks it is simply rejected."""
        tokens = torch.empty_like(slots)
        if self._group.rank == 0:
            tokens, _ = self._sampler.sample(
                logits, host_slots, slots, positions, longest, drafting=True
            )
        await self._group.broadcast(tokens)
        return tokens

    def _blocks(self, logits: Tensor) -> list[slice]:
        """The rows that are worked on at one time."""
        rows, vocab = logits.shape
        size = max(1, _CPU_LOGITS // vocab) if self._device.ops.host_reads_are_free else rows
        return [slice(first, first + size) for first in range(0, rows, size)]

    def _sample(
        self, logits: Tensor, sampled: SampledRows, longest: int, masks: Masks | None
    ) -> tuple[Tensor, list[Ranking]]:
        blocks = self._blocks(logits)
        if len(blocks) == 1:
            tokens, ranking = self._sampler.sample(
                logits, sampled.host_slots, sampled.slots, sampled.positions, longest, masks
            )
            return tokens, [ranking] if ranking else []
        tokens = torch.empty_like(sampled.slots)
        rankings = []
        for block in blocks:
            tokens[block], ranking = self._sampler.sample(
                logits[block],
                sampled.host_slots[block],
                sampled.slots[block],
                sampled.positions[block],
                longest,
                _masks_within(masks, block) if masks else None,
            )
            if ranking:
                wanted = {block.start + row: count for row, count in ranking.wanted.items()}
                rankings.append(Ranking(ranking.ids, ranking.values, wanted))
            self._device.mark()
        return tokens, rankings

    async def _score(
        self, model: LoadedModel, hidden: Tensor, scoring: Scoring, results: Results
    ) -> None:
        rows = slice(scoring.row, scoring.row + scoring.count)
        hidden = hidden[rows]
        if scoring.top is None:
            results.sums.append(summarise(hidden.float(), scoring.position - 1))
            return
        positions = slice(scoring.position, scoring.position + scoring.count)
        tokens = self._slots.tokens[scoring.slot, positions].long()
        checksums = results.checksums[rows]
        for first in range(0, scoring.count, _SCORED_ROWS):
            block = slice(first, first + _SCORED_ROWS)
            logits = await model.logits(hidden[block], np.full(len(tokens[block]), scoring.slot))
            checksums[block] += _checksums(logits)
            for part in self._blocks(logits):
                logprobs = self._device.ops.log_softmax(logits[part])
                wanted = dict.fromkeys(range(len(logprobs)), scoring.top)
                ranking = rank(self._device.ops, logprobs, tokens[block][part], wanted)
                results.scored.append(with_ranks(ranking, logprobs))
            model.coordinator.on_progress()


def _checksums(x: Tensor) -> Tensor:
    """Each row's sum. Only whether it is finite counts, and `same_bits` lets one with `out` by."""
    return torch.sum(x, 1, dtype=torch.float32, out=x.new_empty(len(x), dtype=torch.float32))


def _masks_within(masks: Masks, block: slice) -> Masks | None:
    inside = (masks.rows >= block.start) & (masks.rows < block.stop)
    if not inside.any():
        return None
    return Masks(masks.rows[inside] - block.start, masks.bits[inside], {})
