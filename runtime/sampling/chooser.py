"""A step's second phase, on the last stage: from hidden states to its results.

Rank 0 samples and tells the others, so that ranks can never disagree about a token.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hocket.runtime.comms.collectives import Group
from hocket.runtime.execution.device import Device
from hocket.runtime.execution.forward import Forward
from hocket.runtime.execution.launched import Results
from hocket.runtime.execution.layout import Rows, pack
from hocket.runtime.execution.slots import Slots
from hocket.runtime.messages import Admission, Scoring, Step
from hocket.runtime.sampling.drafts import verify
from hocket.runtime.sampling.grammars import Asked, Grammars, Masks
from hocket.runtime.sampling.logprobs import Ranking, rank
from hocket.runtime.sampling.sampler import Sampler
from hocket.runtime.settings import Settings

_SCORED_ROWS = 256  # prompt rows whose logits exist at one time
_CPU_LOGITS = 4 << 20  # sampled at one time: sorting a large step's takes seconds, and a gigabyte


@dataclass(frozen=True, slots=True)
class Picks:
    """The rows of a step that get a token: a sequence's last known row, and its drafts."""

    which: np.ndarray  # `slots`, on the host
    slots: Tensor
    rows: Tensor
    depths: Tensor
    positions: Tensor
    masks: Asked | None


class Chooser:
    def __init__(
        self, settings: Settings, device: Device, group: Group, slots: Slots, last_stage: bool
    ) -> None:
        self._device, self._group, self._slots = device, group, slots
        processed = settings.config.logprobs_mode == "processed_logprobs"
        self._sampler = Sampler(device, slots, settings.vocab_size, processed)
        self.grammars = Grammars(settings, device, slots) if last_stage and not group.rank else None

    def admit(self, admission: Admission) -> None:
        self._sampler.admit(admission)
        if self.grammars:
            self.grammars.admit(admission)

    def pick(self, step: Step, slots: np.ndarray, counts: np.ndarray, drafts: np.ndarray) -> Picks:
        """Call this before the forward, and so before the slots advance."""
        sampled = np.array(step.sampled, np.int64)
        picked = Rows.of(sampled, drafts[sampled] + 1)
        runs, depths = picked.slots, picked.offsets
        from_end = depths - drafts[runs]
        rows, ahead = np.cumsum(counts)[runs] - 1 + from_end, counts[runs] + from_end
        buffer, places = pack([which := slots[runs], rows, depths, ahead])
        uploaded = self._device.upload(buffer)
        on_device = [uploaded[place] for place in places]
        positions = self._slots.computed[on_device[0]] + on_device[3]
        masks = self.grammars.ask(which, on_device[0], positions) if self.grammars else None
        return Picks(which, on_device[0], on_device[1], on_device[2], positions, masks)

    async def finish(self, step: Step, model: Forward, hidden: Tensor, picks: Picks) -> Results:
        # Every row is checked, so that bad KV is found by the step that stores it.
        results = Results(torch.empty_like(picks.slots), hidden.sum(1, dtype=torch.float32))
        for scoring in step.scorings:
            await self._score(model, hidden[scoring.row :][: scoring.count], scoring, results)
        if not step.sampled:
            return results
        logits, tokens = await model.logits(hidden[picks.rows]), results.tokens
        if self._group.rank == 0:
            results.checksums.index_add_(0, picks.rows, logits.sum(1))
            masks = await picks.masks(model.coordinator.on_progress) if picks.masks else None
            tokens, results.sampled = self._sample(logits, picks, step.longest, masks)
            results.failures = masks.failures if masks else {}
        await self._group.broadcast(tokens)
        results.tokens = tokens
        if step.drafts:
            results.tokens = verify(self._slots, picks.slots, picks.positions, picks.depths, tokens)
        self._slots.tokens[picks.slots, picks.positions] = tokens.int()
        return results

    async def draft(
        self, logits: Tensor, which: np.ndarray, slots: Tensor, positions: Tensor, longest: int
    ) -> Tensor:
        """A draft model's tokens. They know no grammar: one that breaks it is simply rejected."""
        tokens = torch.empty_like(slots)
        if self._group.rank == 0:
            tokens, _ = self._sampler.sample(logits, which, slots, positions, longest, None, True)
        await self._group.broadcast(tokens)
        return tokens

    def _sample(
        self, logits: Tensor, picks: Picks, longest: int, masks: Masks | None
    ) -> tuple[Tensor, list[Ranking]]:
        if logits.numel() <= _CPU_LOGITS or not self._device.ops.host_reads_are_free:
            rows = picks.which, picks.slots, picks.positions
            tokens, ranking = self._sampler.sample(logits, *rows, longest, masks)
            return tokens, [ranking] if ranking else []
        tokens = torch.empty_like(picks.slots)
        rankings = []
        size = max(1, _CPU_LOGITS // logits.shape[1])
        for first in range(0, len(logits), size):
            block = slice(first, first + size)
            rows = picks.which[block], picks.slots[block], picks.positions[block]
            ours = _masks_within(masks, block) if masks else None
            tokens[block], ranking = self._sampler.sample(logits[block], *rows, longest, ours)
            if ranking:
                wanted = {first + row: count for row, count in ranking.wanted.items()}
                rankings.append(Ranking(ranking.ids, ranking.values, wanted))
            self._device.mark()
        return tokens, rankings

    async def _score(
        self, model: Forward, rows: Tensor, scoring: Scoring, results: Results
    ) -> None:
        if scoring.top is None:
            results.sums.append(summarise(rows.float(), scoring.position - 1))
            return
        tokens = self._slots.tokens[scoring.slot, scoring.position :][: scoring.count].long()
        checksums = results.checksums[scoring.row :][: scoring.count]
        for first in range(0, scoring.count, _SCORED_ROWS):
            block = slice(first, first + _SCORED_ROWS)
            logits = await model.logits(rows[block])
            checksums[block] += logits.sum(1)
            wanted = dict.fromkeys(range(len(logits)), scoring.top)
            results.scored.append(rank(logits.log_softmax(1), tokens[block], wanted))
            model.coordinator.on_progress()


def _masks_within(masks: Masks, block: slice) -> Masks:
    inside = (masks.rows >= block.start) & (masks.rows < block.stop)
    return Masks(masks.rows[inside] - block.start, masks.bits[inside], {})


def summarise(rows: Tensor, first: int) -> Tensor:
    """What any pooling needs of hidden states [rows, hidden] that start at position `first`.

    [5, hidden]: the sum, the sum weighted by position from 1, the maximum, the first and the last.
    """
    weights = torch.arange(first + 1, first + 1 + len(rows), dtype=rows.dtype, device=rows.device)
    weighted = (weights.unsqueeze(1) * rows).sum(0)
    return torch.stack([rows.sum(0), weighted, rows.amax(0), rows[0], rows[-1]])
