"""What a step gives for the rows of prompts: logprobs, summaries to pool, and pairs' scores."""

import numpy as np
from torch import Tensor

from hocket.runtime.devices.device import Device
from hocket.runtime.devices.slots import Slots
from hocket.runtime.execution.launched import Results, checksums_of
from hocket.runtime.execution.loaded_model import LoadedModel
from hocket.runtime.messages import Scoring
from hocket.runtime.sampling.logprobs import blocks_of, rank, with_ranks
from hocket.runtime.sampling.pooling import summarise

_MOST_ROWS = 256  # whose logits exist at one time


class Scorer:
    def __init__(self, device: Device, slots: Slots) -> None:
        self._device = device
        self._slots = slots

    async def score(
        self, model: LoadedModel, hidden: Tensor, scorings: list[Scoring], results: Results
    ) -> None:
        """`hidden` has all the step's rows."""
        if model.info.ranks_pairs:
            await self._score_pairs(model, hidden, scorings, results)
            return
        for scoring in scorings:
            rows = hidden[scoring.row : scoring.row + scoring.count]
            if scoring.top is None:
                results.sums.append(summarise(rows.float(), scoring.position - 1))
            else:
                await self._rank_tokens(model, rows, scoring, scoring.top, results)

    async def _score_pairs(
        self, model: LoadedModel, hidden: Tensor, scorings: list[Scoring], results: Results
    ) -> None:
        firsts = self._device.upload(np.array([scoring.row for scoring in scorings]))
        slots = np.array([scoring.slot for scoring in scorings])
        scores = await model.logits(hidden[firsts], slots)
        results.checksums.index_add_(0, firsts, checksums_of(scores))
        results.sums += scores.unbind()

    async def _rank_tokens(
        self, model: LoadedModel, hidden: Tensor, scoring: Scoring, top: int, results: Results
    ) -> None:
        ops = self._device.ops
        positions = slice(scoring.position, scoring.position + scoring.count)
        tokens = self._slots.tokens[scoring.slot, positions].long()
        checksums = results.checksums[scoring.row : scoring.row + scoring.count]
        for first in range(0, scoring.count, _MOST_ROWS):
            block = slice(first, first + _MOST_ROWS)
            logits = await model.logits(hidden[block], np.full(len(tokens[block]), scoring.slot))
            checksums[block] += checksums_of(logits)
            for part in blocks_of(ops, logits):
                logprobs = ops.log_softmax(logits[part])
                wanted = dict.fromkeys(range(len(logprobs)), top)
                ranking = rank(ops, logprobs, tokens[block][part], wanted)
                results.scored.append(with_ranks(ranking, logprobs))
            model.coordinator.on_progress()
