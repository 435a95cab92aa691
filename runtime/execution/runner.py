"""Runs steps on one rank: update the slots, draft, forward, then sample.

The host waits for a GPU only where a grammar needs the last step's tokens.
"""

import time
from collections.abc import Callable

import numpy as np

from hocket.models.caches import pages_for
from hocket.models.partition import partition
from hocket.models.weights.update import Update
from hocket.runtime.cache.transfer import Buffers, Link, reserved_bytes
from hocket.runtime.comms.collectives import Group
from hocket.runtime.comms.pipe import Pipe
from hocket.runtime.execution.coordinator import within
from hocket.runtime.execution.device import Device
from hocket.runtime.execution.forward import Forward
from hocket.runtime.execution.launched import Launched
from hocket.runtime.execution.layout import Rows
from hocket.runtime.execution.slots import Slots
from hocket.runtime.execution.timeline import Timeline
from hocket.runtime.execution.warm_up import costliest_steps
from hocket.runtime.messages import Step
from hocket.runtime.sampling.chooser import Chooser
from hocket.runtime.sampling.drafts import Drafter, ModelDrafter, NgramDrafter, Wanted
from hocket.runtime.settings import Settings


class Runner:
    _buffers: Buffers  # only where KV is handed off

    def __init__(
        self, settings: Settings, device: Device, group: Group, pipe: Pipe | None = None
    ) -> None:
        """Load the weights. This blocks, and may run on any thread."""
        self._settings, self._device, self._group = settings, device, group
        self._pipe = pipe = pipe or Pipe()
        self._timeline: Timeline | None = None
        self._hands_off = settings.role != "both"
        config, info = settings.config, settings.model
        part = partition(info, group.rank, group.size, pipe.stage, config.pipeline_parallel_size)
        with device.scope():
            slots = self._slots = Slots(device, config.max_num_seqs, settings.max_model_len)
            self.chooser = Chooser(settings, device, group, slots, last_stage=not pipe.after)
            self.model = Forward(settings, info, settings.weights, part, device, group, slots)
            self.models = [self.model]  # and a draft model, which only the first stage has
            self._drafter: Drafter = NgramDrafter(device, slots, settings.vocab_size)
            if (draft := settings.draft) and settings.max_drafts and not pipe.before:
                part = partition(draft.model, group.rank, group.size)
                small = Forward(settings, draft.model, draft.weights, part, device, group, slots)
                self.models.append(small)
                self._drafter = ModelDrafter(device, slots, small, self.chooser.draft)

    async def warm_up(self) -> None:
        """Compile the kernels and, on a GPU, reach the peak of memory that steps can need."""
        for step in costliest_steps(self._settings):
            if launched := await self.launch(step):
                await launched.arrived

    def affordable_pages(self, neighbours: int) -> int:
        """How large a pool fits, when `neighbours` shards share this memory."""
        config, longest = self._settings.config, pages_for(self._settings.max_model_len)
        page = sum(model.kv.nbytes for model in self.models)
        reserved = reserved_bytes(self.model.kv, longest) if self._hands_off else 0
        needed = (longest * page + reserved) * neighbours
        memory = self._device.kv_bytes(needed, config.gpu_memory_utilization)
        return (memory // neighbours - reserved) // page

    def prepare(self, pages: int) -> None:
        """Allocate the pool and capture the graphs. No other task runs meanwhile."""
        settings, config = self._settings, self._settings.config
        graphs = self._device.graphs_pay and self._group.capturable and not config.enforce_eager
        with self._device.scope():
            for model in self.models:
                model.allocate(pages)
                if graphs:
                    rows, may_split = settings.max_decode_rows, model is self.model
                    always = may_split and config.micro_batching == "on"
                    whole = 1 if always and model.splits(model.layers) else rows
                    model.capture(whole, rows if may_split and settings.may_split else 0)
        if self._hands_off:
            longest = min(pages, pages_for(settings.max_model_len))
            self._buffers = Buffers(self._device, self.model.kv, longest)

    async def time_forward(
        self, model: Forward, step: Step, layers: range, logits: bool = False
    ) -> float:
        """Seconds from an idle device to an idle device. The slots do not advance."""

        async def timed() -> float:
            self._slots.update(step)
            rows = Rows.of(np.array(step.slots), np.array(step.counts))
            entering = model.blank(len(rows)) if model.layers.start else None
            await self._sum(np.zeros(1, np.float32))  # All ranks start together.
            began = time.perf_counter()
            hidden = await model.hidden(rows, step.split, entering, layers)
            if logits and layers.stop == model.info.num_layers:
                await model.logits(hidden)
            await self._device.download([])[1]
            return time.perf_counter() - began

        return await within(self._device.scope, timed())

    async def sum_over_ranks(self, values: np.ndarray) -> list[float]:
        return await within(self._device.scope, self._sum(values))

    def start_timeline(self) -> Timeline:
        """From now on, steps are recorded. A graph's replay shows as one span, its step's."""
        with self._device.scope():
            self._timeline = Timeline(self._settings.device == "cuda")
        self.model.trace(self._timeline)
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

    async def transfer(self, link: Link, pages: list[int], moved: Callable[[], None]) -> None:
        await link.start(self._buffers, pages, moved)

    async def launch(self, step: Step) -> Launched | None:
        """Only rank 0 of the last stage has results."""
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
        pipe, model = self._pipe, self.model
        self._slots.update(step)
        for admission in step.admissions:
            self.chooser.admit(admission)
        slots, counts = np.array(step.slots), np.array(step.counts)
        rows, drafts = Rows.of(slots, counts), np.zeros_like(counts)
        if step.drafts:
            drafts[[d.run for d in step.drafts]] = [d.count for d in step.drafts]
            await self._draft(Wanted.of(step))
        picks = None if pipe.after else self.chooser.pick(step, slots, counts, drafts)

        entering = None
        if pipe.before:
            entering = await pipe.receive(model.blank(len(rows)))
        elif step.embeds:
            entering = await model.embed(rows, step.embeds)
        hidden = await model.hidden(rows, step.split, entering)
        self._slots.computed.index_add_(0, *self._device.upload(np.stack([slots, counts - drafts])))

        if picks is None:
            await pipe.send(hidden)
            return None
        results = await self.chooser.finish(step, model, hidden, picks)
        return None if self._group.rank else Launched(step.number, results, self._device)

    async def _draft(self, wanted: Wanted) -> None:
        """The first stage needs the drafts as inputs, and the last one to check them."""
        pipe, tokens = self._pipe, self._slots.tokens
        if not pipe.before:
            await self._drafter.draft(wanted)
        if (pipe.before or pipe.after) and wanted.counts.any():
            places = wanted.places(self._device, self._slots)
            if pipe.before:
                tokens[places] = await pipe.receive(tokens[places])
            if pipe.after:
                await pipe.send(tokens[places])
