"""One model on one rank: its weights, its KV pool, and its forward over a step's rows."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hocket.models.batch import Cache
from hocket.models.caches import Paged
from hocket.models.loader import load_model
from hocket.models.model import ModelInfo
from hocket.models.partition import Partition
from hocket.models.weights.bindings import Weights
from hocket.models.weights.checkpoint import Checkpoint
from hocket.runtime.comms.collectives import Group
from hocket.runtime.execution.coordinator import Alone, Coordinator
from hocket.runtime.execution.device import Device
from hocket.runtime.execution.graphs import MAX_ROWS, Graphs
from hocket.runtime.execution.layout import Rows, pack
from hocket.runtime.execution.slots import Slots
from hocket.runtime.execution.timeline import Timeline, TracedCoordinator
from hocket.runtime.settings import Settings

_FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class Forward:
    """Every method needs the device's scope."""

    kv: Tensor

    def __init__(
        self,
        settings: Settings,
        info: ModelInfo,
        source: Checkpoint | None,
        part: Partition,
        device: Device,
        group: Group,
        slots: Slots,
    ) -> None:
        self.info, self.layers, self.weights = info, part.layers, Weights(device.ops)
        self.split_layers = range(*settings.config.micro_batching_layers or [info.num_layers])
        self._part, self._device, self._group, self._slots = part, device, group, slots
        self._model = load_model(self.weights, info, part, settings.max_model_len, source)
        self._kv_dtype = _FP8.get(settings.config.kv_cache_dtype, device.ops.dtype)
        self.coordinator = Coordinator(self._model.forward, group)
        self.graphs = Graphs(device, slots.padding, settings.max_drafts)
        self.allocate(0)
        self.fit_kv_scales()

    def fit_kv_scales(self) -> None:
        """Must follow every change of the weights."""
        if self._kv_dtype in _FP8.values():
            self._model.fit_kv_scales(self.layers)

    def allocate(self, pages: int) -> None:
        """A pool of so many pages, and the one for padding."""
        cache = self.info.caches[0]
        assert isinstance(cache, Paged)
        heads = cache.held(self._part.rank, self._part.size)
        leading = len(self.layers), cache.parts, pages + 1, len(heads)
        self.kv = self._device.ops.kv_pool(leading, cache.head_dim, self._kv_dtype)
        self._caches = {
            layer: Cache(pool, self._slots.page_table)
            for layer, pool in zip(self.layers, self.kv, strict=True)
        }

    def capture(self, whole: int, split: int) -> None:
        """Graphs for up to `whole` rows, and for up to `split` as two halves."""
        entering = self.blank(MAX_ROWS) if self.layers.start else None
        split = split if self.splits(self.layers) else 0
        merged = self.splits(self.layers) != self.layers
        self.graphs.capture(self._run, whole, split, entering, merged)

    def trace(self, timeline: Timeline) -> None:
        self.coordinator = TracedCoordinator(self._model.forward, self._group, timeline)

    def blank(self, rows: int) -> Tensor:
        return self.weights.zeros(rows, self.info.hidden_size)

    async def embed(self, rows: Rows, given: list[tuple[int, bytes]]) -> Tensor:
        """The tokens' embeddings, but for runs of rows that are `given` in fp32."""
        hidden = await self.hidden(rows, layers=range(0))
        for first, data in given:
            array = np.frombuffer(bytearray(data), np.float32).reshape(-1, self.info.hidden_size)
            hidden[first : first + len(array)] = self._device.upload(array)
        return hidden

    async def hidden(
        self,
        rows: Rows,
        split: int = 0,
        entering: Tensor | None = None,
        layers: range | None = None,
    ) -> Tensor:
        """What leaves `layers`, which are by default all of this stage's."""
        layers, device = self.layers if layers is None else layers, self._device
        parts = rows.halves(split if self.splits(layers) else 0)
        if self.graphs and layers == self.layers:
            hidden = await self.graphs.replay(parts, entering)
            if hidden is not None:
                return hidden
        if len(parts) == 2 and self.splits(layers) != layers:
            parts.append(rows)
        buffer, places = pack([a for part in parts for a in part.arrays(device.ops.tile_rows)])
        return await self._run(device.upload(buffer), places, entering, layers, device.patience)

    async def logits(self, hidden: Tensor) -> Tensor:
        return await self._model.logits(hidden, Alone(self._group))

    def splits(self, layers: range) -> range:
        """Those of `layers` that a split step runs in halves."""
        split = self.split_layers
        return range(max(layers.start, split.start), min(layers.stop, split.stop))

    async def _run(
        self,
        buffer: Tensor,
        places: list[slice],
        hidden: Tensor | None,
        layers: range | None = None,
        patience: float = math.inf,
    ) -> Tensor:
        """`places` has four arrays each for: the whole, two halves, or two halves and the whole."""
        layers, arrays = self.layers if layers is None else layers, [buffer[p] for p in places]
        batches = [
            self._slots.batch(self._caches, *arrays[i : i + 4]) for i in range(0, len(arrays), 4)
        ]
        legs = [(batches, layers)]
        if len(batches) == 3:
            split = self.splits(layers)
            before, after = range(layers.start, split.start), range(split.stop, layers.stop)
            legs = [(batches[2:], before), (batches[:2], split), (batches[2:], after)]
            legs = [(parts, span) for parts, span in legs if span]
        for parts, span in legs:
            sizes = [len(part.ids) for part in parts]
            inputs = [None] * len(parts) if hidden is None else hidden.split(sizes)
            given = [replace(p, layers=span, hidden=x) for p, x in zip(parts, inputs, strict=True)]
            outputs = await self.coordinator.run(given, patience)
            hidden = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        assert hidden is not None
        return hidden
