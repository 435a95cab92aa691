"""Runs steps on one rank: update the slots, forward, then sample, never waiting for a GPU."""

import math
import time
from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hocket.models.loader import load_model
from hocket.models.partition import partition
from hocket.models.update import Update
from hocket.models.weights import Weights
from hocket.runtime.execution.collectives import Group
from hocket.runtime.execution.coordinator import Coordinator, within
from hocket.runtime.execution.device import Device
from hocket.runtime.execution.graphs import Graphs
from hocket.runtime.execution.launched import Launched, Results
from hocket.runtime.execution.layout import Rows, pack
from hocket.runtime.execution.logprobs import rank
from hocket.runtime.execution.sampler import Sampler
from hocket.runtime.execution.slots import Slots
from hocket.runtime.execution.timeline import Timeline, TracedCoordinator
from hocket.runtime.execution.transfer import Link
from hocket.runtime.execution.warm_up import costliest_step
from hocket.runtime.messages import Scoring, Step
from hocket.runtime.settings import Settings, pages_for

_ALL = slice(None)
_SCORED_ROWS = 256  # prompt rows whose logits exist at one time


class Runner:
    """Rank 0 samples and tells the others, so that ranks can never disagree about a token."""

    def __init__(self, settings: Settings, device: Device, group: Group) -> None:
        """Load the weights. This blocks, and may run on any thread."""
        self._settings, self._device, self._group = settings, device, group
        config, spec = settings.config, settings.spec
        self._part = partition(spec, group.rank, group.size)
        source = settings.weights
        with device.scope():
            weights = self.weights = Weights(device.ops)
            self._model = load_model(weights, spec, self._part, settings.max_model_len, source)
            self._slots = Slots(device, config.max_num_seqs, settings.max_model_len)
            self._kv = self._new_pool(0)
        self._coordinator = Coordinator(self._model.forward, group)
        self._timeline: Timeline | None = None
        self._graphs = Graphs(device, self._slots.padding)
        processed = config.logprobs_mode == "processed_logprobs"
        self._sampler = Sampler(device, self._slots, settings.vocab_size, processed)

    async def warm_up(self) -> None:
        """Compile the kernels and, on a GPU, reach the peak of memory that steps can need."""
        if launched := await self.launch(costliest_step(self._settings)):
            await launched.arrived

    def affordable_pages(self, neighbours: int) -> int:
        """How large a pool fits, when `neighbours` shards share this memory."""
        config, longest = self._settings.config, pages_for(self._settings.max_model_len)
        page = self._kv.nbytes
        memory = self._device.kv_bytes(longest * page * neighbours, config.gpu_memory_utilization)
        return memory // neighbours // page

    def prepare(self, pages: int) -> None:
        """Allocate the pool and capture the graphs. No other task runs meanwhile."""
        config = self._settings.config
        with self._device.scope():
            self._kv = self._new_pool(pages)
            if self._device.graphs_pay and self._group.capturable and not config.enforce_eager:
                rows = min(config.max_num_seqs, self._settings.max_step_tokens)
                whole, split = config.micro_batching != "on", self._settings.may_split
                self._graphs.capture(self._forward, rows, whole, split)

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs)

    async def time_forward(self, step: Step, layers: slice) -> float:
        """Seconds from an idle device to an idle device. The slots do not advance."""

        async def timed() -> float:
            self._slots.update(step)
            await self._sum(np.zeros(1, np.float32))  # All ranks start together.
            began = time.perf_counter()
            await self._hidden(
                Rows.of(np.array(step.slots), np.array(step.counts)), step.split, layers
            )
            await self._device.download([])[1]
            return time.perf_counter() - began

        return await within(self._device.scope, timed())

    async def sum_over_ranks(self, values: np.ndarray) -> list[float]:
        return await within(self._device.scope, self._sum(values))

    def start_timeline(self) -> Timeline:
        """From now on, steps are recorded. A graph's replay shows as one span, its step's."""
        with self._device.scope():
            self._timeline = Timeline(self._settings.device == "cuda")
        self._coordinator = TracedCoordinator(self._model.forward, self._group, self._timeline)
        return self._timeline

    def write_weights(self, update: Update) -> None:
        """No step may be running. This blocks, and may run on any thread."""
        with self._device.scope():
            update.write()

    def report_progress(self, report: Callable[[], None]) -> None:
        """`report` is called now and then while a step gets through its work."""
        self._coordinator.on_progress = report

    def start_transfer(self, link: Link, pages: list[int]) -> Coroutine[Any, Any, None]:
        return link.start(self._device, self._kv, pages)

    async def launch(self, step: Step) -> Launched | None:
        """Only rank 0 has results."""
        work = self._launch_traced(step, self._timeline) if self._timeline else self._launch(step)
        return await within(self._device.scope, work)

    async def _launch_traced(self, step: Step, timeline: Timeline) -> Launched | None:
        began, launched, ended = timeline.now(), await self._launch(step), timeline.now()
        timeline.add("steps", f"step {step.number}", began, ended)
        if launched:
            timeline.add("copies", f"step {step.number}", ended, timeline.end_of(launched.arrived))
        return launched

    async def _sum(self, values: np.ndarray) -> list[float]:
        total = self._device.upload(values.copy())
        await self._group.all_reduce(total)
        (copy,), arrived = self._device.download([total])
        await arrived
        return copy.tolist()

    async def _launch(self, step: Step) -> Launched | None:
        self._slots.update(step)
        for admission in step.admissions:
            self._sampler.admit(admission)
        slots, counts = np.array(step.slots), np.array(step.counts)
        hidden = await self._hidden(Rows.of(slots, counts), step.split)

        sampled = np.array(step.sampled, np.int64)
        buffer, places = pack([slots, counts, slots[sampled], np.cumsum(counts)[sampled] - 1])
        uploaded = self._device.upload(buffer)
        advanced, by, sampled_slots, last_rows = (uploaded[place] for place in places)
        self._slots.computed.index_add_(0, advanced, by)
        results = Results(torch.empty_like(sampled_slots))
        for scoring in step.scorings:
            await self._score(hidden[scoring.row :][: scoring.count], scoring, results)
        if step.sampled:
            logits = await self._logits(hidden[last_rows])
            positions = self._slots.computed[sampled_slots]
            if self._group.rank == 0:
                results.tokens, ranking = self._sampler.sample(
                    logits, slots[sampled], sampled_slots, positions, step.longest
                )
                results.sampled = [ranking] if ranking else []
            await self._group.broadcast(results.tokens)
            self._slots.tokens[sampled_slots, positions] = results.tokens.int()
        return None if self._group.rank else Launched(step.number, results, self._device)

    async def _hidden(self, rows: Rows, split: int, layers: slice = _ALL) -> Tensor:
        halves, device = rows.halves(split), self._device
        if (hidden := await self._graphs.replay(halves)) is not None:
            return hidden
        buffer, places = pack([a for half in halves for a in half.arrays(device.ops.tile_rows)])
        return await self._forward(device.upload(buffer), places, layers, device.patience)

    async def _forward(
        self, buffer: Tensor, places: list[slice], layers: slice = _ALL, patience: float = math.inf
    ) -> Tensor:
        """`places` holds the four arrays of each micro-batch."""
        parts = [buffer[place] for place in places]
        firsts = range(0, len(parts), 4)
        batches = [self._slots.batch(self._kv, layers, *parts[i : i + 4]) for i in firsts]
        hidden = await self._coordinator.run(batches, patience)
        return torch.cat(hidden) if len(hidden) > 1 else hidden[0]

    async def _logits(self, hidden: Tensor) -> Tensor:
        logits = await self._group.gather_columns(self._model.head.logits(hidden))
        return logits[:, : self._settings.spec.vocab_size].float()

    async def _score(self, rows: Tensor, scoring: Scoring, results: Results) -> None:
        if scoring.top is None:
            results.sums.append(rows.sum(0, dtype=torch.float32))
            return
        tokens = self._slots.tokens[scoring.slot, scoring.position :][: scoring.count].long()
        for block, ids in zip(rows.split(_SCORED_ROWS), tokens.split(_SCORED_ROWS), strict=True):
            logprobs = (await self._logits(block)).log_softmax(1)
            results.scored.append(rank(logprobs, ids, [scoring.top] * len(block)))
            self._coordinator.on_progress()

    def _new_pool(self, pages: int) -> Tensor:
        spec, kv_heads = self._settings.spec, len(self._part.kv_heads)
        return self._device.ops.kv_pool(spec.num_hidden_layers, pages + 1, kv_heads, spec.head_dim)
