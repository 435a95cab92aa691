"""Readies one rank, and runs its steps: take in new sequences, draft, forward, then sample.

The host waits for a GPU only where a grammar needs the last step's tokens.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from hocket.models.caches import pages_for
from hocket.models.channels import Channels
from hocket.models.partition import partition
from hocket.models.weights.update import Update
from hocket.runtime.cache.sizes import Budget, PoolSizes, Sizing
from hocket.runtime.cache.store import CacheStore
from hocket.runtime.cache.transfer import Buffers, Link, reserved_bytes
from hocket.runtime.comms.groups import Groups
from hocket.runtime.devices.device import Device, read, release_memory
from hocket.runtime.devices.rows import Rows
from hocket.runtime.devices.scopes import within
from hocket.runtime.devices.slots import Slots
from hocket.runtime.execution.changes import ChangeWriter
from hocket.runtime.execution.draft_model import ModelDrafter
from hocket.runtime.execution.graph_shapes import driver_bytes, pool_bytes
from hocket.runtime.execution.images import Images
from hocket.runtime.execution.launched import Launched
from hocket.runtime.execution.loaded_model import LoadedModel
from hocket.runtime.execution.passage import Passage
from hocket.runtime.execution.probe import Probe, wants_probe
from hocket.runtime.execution.sources import encode_sources
from hocket.runtime.execution.step_sampler import StepSampler
from hocket.runtime.execution.timeline import Timeline, TracedCoordinator
from hocket.runtime.execution.warm_up import costliest_in_graphs, costliest_steps
from hocket.runtime.log import ModelLog
from hocket.runtime.messages import Step, Transfer
from hocket.runtime.sampling.drafts import Drafter, DraftPlan, NgramDrafter
from hocket.runtime.settings import Settings

logger = logging.getLogger(__name__)


class Runner:
    _buffers: Buffers  # only where caches are handed off

    def __init__(self, settings: Settings, device: Device, groups: Groups) -> None:
        """Load the weights. This blocks, and may run on any thread."""
        self._settings = settings
        self._device = device
        self._groups = groups
        self._group = groups.tensor
        self._pipe = groups.pipe
        self._sizing = Sizing.of(settings)
        self._timeline: Timeline | None = None
        self._graph_bytes = 0
        self._hands_off = settings.role != "both"
        self._sparse_replies = settings.sparse_replies
        config = settings.config
        self._fuses_prompts = settings.device == "cuda" and not config.enforce_eager
        with device.scope():
            self._slots = Slots(device, config.max_num_seqs, settings.max_model_len)
            self.store = CacheStore(
                device,
                self._sizing.groups,
                config.max_num_seqs,
                settings.max_model_len,
                config.kv_cache_dtype,
            )
            last_stage = not self._pipe.after
            self._writer = ChangeWriter(device, self._slots, self.store, last_stage)
            self.sampler = StepSampler(settings, device, self._group, self._slots, last_stage)
            with device.memory.loading():
                self.model = self._load_target()
            self.models = [self.model]  # and a draft model, which only the first stage has
            self.target_pools = list(self.store.pools)  # A draft model's are never handed off.
            with device.memory.loading(draft=True):
                self._drafter = self._load_drafter()
        tower = self.model.tower
        self._images = (
            Images(settings, device, self.model, tower) if tower and tower.is_held else None
        )

    def _load_target(self) -> LoadedModel:
        settings = self._settings
        groups = self._groups
        part = partition(
            settings.model,
            groups.tensor.rank,
            groups.tensor.size,
            self._pipe.stage,
            settings.config.pipeline_parallel_size,
            groups.exchange.rank,
            groups.exchange.size,
        )
        caches = self.store.add(settings.model, part, settings.max_drafts)
        return LoadedModel(
            settings,
            settings.model,
            settings.weights,
            part,
            self._device,
            groups,
            self._slots,
            caches,
            self._writer,
        )

    def _load_drafter(self) -> Drafter:
        settings = self._settings
        draft = settings.draft
        if not (draft and settings.max_drafts) or self._pipe.before:
            return NgramDrafter(self._device, self._slots, settings.vocab_size)
        part = partition(draft.model, self._group.rank, self._group.size)
        caches = self.store.add(draft.model, part, settings.max_drafts, draft=True)
        model = LoadedModel(
            settings,
            draft.model,
            draft.weights,
            part,
            self._device,
            Groups(self._group),  # Each attention rank drafts by itself.
            self._slots,
            caches,
            writer=None,
        )
        self.models.append(model)
        sequences = min(settings.config.max_num_seqs, settings.max_step_drafts)
        return ModelDrafter(self._device, self._slots, model, self.sampler, sequences)

    async def probe(self) -> None:
        """Raises `CheckpointError` if a model's results depend on how its rows are batched."""
        config = self._settings.config
        for model in self.models:
            if wants_probe(self._settings, model.info):
                name = config.model if model is self.model else str(config.speculative_model)
                probe = Probe(self._settings, self._device, model)
                await within(self._device.scope, probe.check(name))
                del probe
                release_memory()  # Or a GPU would count the probe's caches as taken.

    async def warm_up(self) -> None:
        """Compile the kernels and, on a GPU, reach the peak of memory that steps can need."""
        self._slots.assume_longest = True
        for step in costliest_steps(self._settings):
            await self._run(step)
        self._slots.assume_longest = False
        if self._settings.device == "cuda" and any(each.graph_shapes() for each in self.models):
            self._graph_bytes = await self._estimate_graphs()
        if self._images and self._settings.device == "cuda":
            await within(self._device.scope, self._images.warm_up())

    async def _run(self, step: Step) -> None:
        if launched := await self.launch(step):
            await launched.arrived

    async def _estimate_graphs(self) -> int:
        """In bytes. Their pool is apart from the memory of eager steps."""
        settings = self._settings
        device = self._device
        device.take_peak()
        await self._run(costliest_in_graphs(settings, max(device.mixed_graph_sizes)))
        nbytes = pool_bytes(settings, device.take_peak())
        for model in self.models:
            nbytes += driver_bytes(model.graph_shapes(), model.layers, model.adapters is not None)
        return nbytes

    async def measure_channels(self, text: list[int]) -> dict[int, np.ndarray]:
        """The moments of this shard's queries and keys over a text. Only before `prepare`."""
        sparsity = self.model.implementation.sparsity
        passage = Passage(self.store.groups, text, self._settings.max_step_tokens)
        moments: dict[int, torch.Tensor] = {}
        sparsity.moments = moments
        with self._device.scope():
            self.store.allocate(passage.blocks)
        for step in passage.steps():
            await self.launch(step)
        sparsity.moments = None
        with self._device.scope():
            self.store.assign(passage.no_pages())
        copies = await within(self._device.scope, read(self._device, *moments.values()))
        return {index: copy.numpy() for index, copy in zip(moments, copies, strict=True)}

    def use_channels(self, channels: Channels) -> None:
        with self._device.scope():
            self.model.implementation.sparsity.use(channels)

    def budget(self, neighbours: int, share: float = 1.0) -> Budget:
        """What the pools may take, when `neighbours` shards use this `share` of the memory."""
        longest = self._sizing.longest
        block_bytes = self.store.block_bytes()
        reserved = self._graph_bytes
        if self._hands_off:
            reserved += reserved_bytes(self.target_pools, longest)
        if self._images and self._settings.device == "cuda":  # A CPU's pools leave half its memory.
            reserved += self._images.most_bytes
        least = Budget(0, block_bytes).needs(self._sizing.for_whole_context())
        utilization = self._settings.config.gpu_memory_utilization
        memory = self._device.kv_bytes((least + reserved) * neighbours, utilization, share)
        return Budget(memory // neighbours - reserved, block_bytes)

    def prepare(self, sizes: PoolSizes) -> None:
        """Allocate the pools and capture the graphs. No other task runs meanwhile."""
        settings = self._settings
        with self._device.scope():
            self.store.allocate(sizes.blocks, self._device.memory.caches)
            for model in self.models:
                if model.may_capture:
                    self._capture(model)
        if self._hands_off:
            longest = min(sizes.pages, pages_for(settings.max_model_len))
            self._buffers = Buffers(self._device, self.target_pools, longest)

    def _capture(self, model: LoadedModel) -> None:
        """Its forward, and then its head with the sampler."""
        if not model.implementation.capturable:
            if self._group.rank == 0:
                ModelLog(logger, self._settings.config.name).warning(
                    "Steps run without graphs: %s reads tensors' values on the host",
                    model.info.model_type,
                )
            return
        model.capture(model.graph_shapes())
        if model is not self.model:
            cast(ModelDrafter, self._drafter).capture()
        elif not self._pipe.after:
            self.sampler.capture(model)

    async def time_forward(
        self, model: LoadedModel, step: Step, layers: range, logits: bool = False
    ) -> float:
        """Seconds from an idle device to an idle device. The slots do not advance."""

        async def timed() -> float:
            self._slots.update(step)
            rows = self._rows(model, np.array(step.slots), np.array(step.counts))
            entering = None
            if layers.start:  # Varied rows, since like ones would all go to the same experts.
                generator = torch.Generator(self._device.ops.device).manual_seed(0)
                entering = model.zeros(len(rows)).uniform_(-1, 1, generator=generator)
            await self._sum(np.zeros(1, np.float32))  # All ranks start together.
            began = time.perf_counter()
            hidden = await model.forward(rows, step.split, entering, layers)
            if logits and layers.stop == model.info.num_layers:
                await model.logits(hidden)
            await read(self._device)
            return time.perf_counter() - began

        return await within(self._device.scope, timed())

    async def sum_over_ranks(self, values: np.ndarray) -> list[float]:
        return await within(self._device.scope, self._sum(values))

    def start_timeline(self) -> Timeline:
        """From now on, steps are recorded. A graph's replay shows as one span, its step's."""
        with self._device.scope():
            self._timeline = Timeline(self._settings.device == "cuda")
        self.model.coordinator = TracedCoordinator(self._groups, self._timeline)
        return self._timeline

    def write_weights(self, update: Update) -> None:
        """No step may be running. This blocks, and may run on any thread."""
        with self._device.scope():
            update.write()
            self.model.fit_kv_scales()

    def report_progress(self, report: Callable[[], None]) -> None:
        """`report` is called now and then while a step gets through its work."""
        for model in self.models:
            model.coordinator.on_progress = report

    async def transfer(self, link: Link, transfer: Transfer, moved: Callable[[], None]) -> None:
        await link.move(self._buffers, transfer.peer, transfer.pages, moved)

    async def launch(self, step: Step) -> Launched | None:
        """Of an attention rank's shards, only the first of the last stage has results."""
        work = self._launch_traced(step, self._timeline) if self._timeline else self._launch(step)
        return await within(self._device.scope, work)

    async def _launch_traced(self, step: Step, timeline: Timeline) -> Launched | None:
        began = timeline.now()
        launched = await self._launch(step)
        ended = timeline.now()
        timeline.add("steps", f"step {step.number}", began, ended)
        if launched:
            timeline.add("copies", f"step {step.number}", ended, timeline.end_of(launched.arrived))
        return launched

    async def _sum(self, values: np.ndarray) -> list[float]:
        total = self._device.upload(values.copy())
        await self._groups.sum_over_stage(total)
        (copy,) = await read(self._device, total)
        return copy.tolist()

    async def _launch(self, step: Step) -> Launched | None:
        pipe = self._pipe
        model = self.model
        slots = np.array(step.slots, np.int64)
        counts = np.array(step.counts, np.int64)
        drafts = np.zeros(len(counts), np.int64)
        if step.drafts:
            drafts[[each.run for each in step.drafts]] = [each.count for each in step.drafts]
        self._slots.update(step)
        changes = self._writer.of(step, slots, counts - drafts)
        if step.sources or step.drafts or step.embeds or step.image_rows:
            changes = self._writer.write_now(changes)  # These read them ahead of the forward.
        model.bring_adapters(slots, step.ranks)
        if step.sources:
            await encode_sources(step, model, self._slots, self._device)
        rows = self._rows(model, slots, counts)
        self._slots.expect(slots, counts)
        self.store.copy_blocks(step.restores)
        for admission in step.admissions:
            self.sampler.admit(admission)

        if step.drafts:
            await self._draft(DraftPlan.of(step))
        sampled = None if pipe.after else self.sampler.select_rows(step, slots, counts, drafts)
        real_rows = len(rows)
        exchange = self._groups.exchange
        if step.ranks:
            rows = rows.padded(step.ranks.totals()[exchange.rank], self._slots.padding)
        elif sampled and real_rows > len(slots) and not step.scorings and exchange.size == 1:
            # Not among attention ranks: the others would have to know how many rows are left.
            rows = replace(rows, wanted=sampled.host_rows)

        entering, added = await self._entering(step, rows)
        hidden = await model.forward(
            rows, step.split, entering, ranks=step.ranks, added=added, changes=changes
        )
        self.store.copy_blocks(step.snapshots)

        launched = None
        if sampled is None:
            await pipe.send(hidden)
        else:
            results = await self.sampler.finish(step, model, hidden[:real_rows], sampled)
            if self._group.rank == 0:
                launched = Launched(step.number, results, self._device)
        return launched

    def _rows(self, model: LoadedModel, slots: np.ndarray, counts: np.ndarray) -> Rows:
        """Of the next step's runs, with what the host knows of them."""
        rows = Rows.of(slots, counts)
        if model.info.needs_marks:
            rows = self._slots.marked(rows)
        if self._sparse_replies:
            rows = replace(rows, alone=self._slots.in_reply(rows))
        if self._fuses_prompts and len(rows) > len(slots):
            rows = replace(rows, prompt_positions=self._slots.prompt_positions(rows))
        return rows

    async def _entering(self, step: Step, rows: Rows) -> tuple[Tensor | None, Tensor | None]:
        """`Batch.hidden` and `Batch.added`, for all the rows."""
        images = self._images if step.image_rows else None
        if images and step.images:
            await images.encode(step)
        embeddings = None
        if not self._pipe.before and (step.embeds or images):
            embeddings = await self.model.embed(rows, step.embeds)
        added = images.place(step, len(rows), embeddings) if images else None
        if self._pipe.before:
            return await self._pipe.receive(self.model.zeros(len(rows))), added
        return embeddings, added

    async def _draft(self, plan: DraftPlan) -> None:
        """The first stage needs the drafts as inputs, and the last one to check them."""
        pipe = self._pipe
        tokens = self._slots.tokens
        if not pipe.before:
            await self._drafter.draft(plan)
        if (pipe.before or pipe.after) and plan.counts.any():
            places = plan.places(self._device, self._slots)
            if pipe.before:
                tokens[places] = await pipe.receive(tokens[places])
            if pipe.after:
                await pipe.send(tokens[places])
