"""One model on one rank: its weights, and its forward over a step's rows."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from hocket.models.adapters.store import AdapterStore
from hocket.models.batch import Cache
from hocket.models.loader import load_model
from hocket.models.model import EncoderDecoder, ModelInfo
from hocket.models.partition import Partition
from hocket.models.weights.bindings import AdapterRoom, Weights
from hocket.models.weights.checkpoint import Checkpoint
from hocket.runtime.comms.groups import Groups
from hocket.runtime.devices.device import Device
from hocket.runtime.devices.rows import Rows
from hocket.runtime.devices.slots import Slots
from hocket.runtime.execution.changes import NO_CHANGES, Changes, ChangeWriter
from hocket.runtime.execution.coordinator import Coordinator
from hocket.runtime.execution.graph_shapes import Shape, shapes_for
from hocket.runtime.execution.graphs import Graphs
from hocket.runtime.execution.layout import Packing, lay_out, overlap
from hocket.runtime.messages import RankRows
from hocket.runtime.settings import Settings


class LoadedModel:
    """Every method needs the device's scope."""

    def __init__(
        self,
        settings: Settings,
        info: ModelInfo,
        source: Checkpoint | None,
        part: Partition,
        device: Device,
        groups: Groups,
        slots: Slots,
        caches: Mapping[int, Cache],
        writer: ChangeWriter | None,
    ) -> None:
        """A draft model has no `writer`: its forwards change no slot and no table."""
        config = settings.config
        self.info = info
        self.part = part
        self.layers = part.layers
        self.split_layers = range(*config.micro_batching_layers or [info.num_layers])
        self.weights = Weights(device.ops, fp8_kv=config.kv_cache_dtype != "auto")
        if config.enable_lora and writer:  # A draft model guesses without them.
            # Experts see the rows of all attention ranks.
            places = config.max_loras * part.attention_ranks
            self.weights.adapter_room = AdapterRoom(places, config.max_lora_rank)
        max_len = settings.max_model_len
        loaded = load_model(self.weights, info, part, max_len, source, config.enforce_eager)
        self.adapters = AdapterStore(self.weights) if self.weights.adapter_room else None
        self.implementation = loaded.model
        self.tower = loaded.tower
        self.groups = groups
        self.coordinator = Coordinator(groups)
        self.may_capture = groups.capturable and not (config.enforce_eager or info.encoder_only)
        self.graphs: Graphs | None = None
        self._settings = settings
        self._device = device
        self._slots = slots
        self._caches = caches
        self._writer = writer
        self.fit_kv_scales()

    def fit_kv_scales(self) -> None:
        """Must follow every change of the weights."""
        if self._settings.config.kv_cache_dtype != "auto":
            self.implementation.fit_kv_scales(self.layers)

    def graph_shapes(self) -> list[Shape]:
        """The largest first. A draft model's steps are never split."""
        if not (self.may_capture and self.implementation.capturable):
            return []
        splits = self._writer and self._settings.may_split and self.splits(self.layers)
        return shapes_for(self._settings, self._device, bool(splits))

    def capture(self, shapes: list[Shape]) -> None:
        """The largest must come first."""
        self.graphs = Graphs(
            self._settings.max_drafts,
            self._device,
            self._slots.padding,
            self._writer,
            self.layers,
            self.split_layers,
            self.zeros(shapes[0].rows) if self.layers.start else None,
            self.info.needs_marks,
        )
        self.graphs.capture(self._run, shapes, self.adapters is not None)

    def splits(self, layers: range) -> range:
        """Those of `layers` that a split step runs in halves."""
        return overlap(layers, self.split_layers)

    def zeros(self, rows: int) -> Tensor:
        """[rows, hidden]"""
        return self.weights.zeros(rows, self.info.hidden_size)

    def bring_adapters(self, slots: np.ndarray, ranks: RankRows | None) -> None:
        """Once in each step, before anything is computed for its `slots`."""
        if self.adapters:
            numbers = ranks.adapters if ranks else {*self._slots.adapters[slots].tolist()} - {0}
            self.adapters.bring(sorted(numbers))

    async def embed(self, rows: Rows, given: list[tuple[int, bytes]]) -> Tensor:
        """The tokens' embeddings, [rows, hidden], but for runs of rows that are `given` in fp32."""
        arrays = [self._device.upload(array.copy()) for array in self._adapted(rows).arrays(None)]
        batch = self._slots.batch(arrays, self._caches, self.layers, None)
        (hidden,) = await self.coordinator.run(self.implementation.embed, [batch])
        for first, data in given:
            array = np.frombuffer(bytearray(data), np.float32).reshape(-1, self.info.hidden_size)
            hidden[first : first + len(array)] = self._device.upload(array)
        return hidden

    async def forward(
        self,
        rows: Rows,
        split: int = 0,
        entering: Tensor | None = None,
        layers: range | None = None,
        ranks: RankRows | None = None,
        added: Tensor | None = None,
        changes: Changes = NO_CHANGES,
    ) -> Tensor:
        """What leaves `layers`, [rows, hidden]. They are by default all of this stage's."""
        device = self._device
        layers = layers or self.layers
        rows = self._adapted(rows, ranks)
        if self.graphs and layers == self.layers and added is None:
            cut = split if self.splits(layers) else 0
            hidden = await self.graphs.replay(rows, cut, entering, ranks, changes)
            if hidden is not None:
                return hidden
        packed, packing = lay_out(
            rows, split, layers, self.split_layers, device.ops.tile_rows, ranks, changes
        )
        return await self._run(device.upload(packed), packing, entering, device.patience, added)

    async def encode(self, rows: Rows, split: int, audio: list[Tensor]) -> None:
        """The rows are whole sources, and so are its halves. Each half may have its `audio`."""
        device = self._device
        rows = self._adapted(rows)
        packed, packing = lay_out(rows, split, self.layers, self.layers, device.ops.tile_rows)
        (span,) = packing.spans
        batches = span.batches(device.upload(packed), self._slots, self._caches, None)
        if audio:
            batches = [replace(batch, audio=own) for batch, own in zip(batches, audio, strict=True)]
        encode = cast(EncoderDecoder, self.implementation).encode
        await self.coordinator.run(encode, batches, device.patience)

    async def logits(self, hidden: Tensor, slots: np.ndarray | None = None) -> Tensor:
        """[rows, hidden] -> [rows, vocab], under the adapters of the rows' `slots`."""
        head = self.implementation.logits
        if slots is not None and (places := self._places(slots)) is not None:
            head = partial(head, adapters=self._device.upload(places))
        (logits,) = await self.coordinator.run(head, [hidden])
        return logits

    def _adapted(self, rows: Rows, ranks: RankRows | None = None) -> Rows:
        places = self._places(rows.slots, ranks)
        return rows if places is None else replace(rows, adapters=places)

    def _places(self, slots: np.ndarray, ranks: RankRows | None = None) -> np.ndarray | None:
        """Of these rows' adapters. None if they have none, and nor have other ranks' rows."""
        if self.adapters is None:
            return None
        numbers = self._slots.adapters[slots]
        is_needed = ranks.adapters if ranks else numbers.any()
        return self.adapters.places_of(numbers) if is_needed else None

    async def _run(
        self,
        buffer: Tensor,
        packing: Packing,
        hidden: Tensor | None,
        patience: float = math.inf,
        added: Tensor | None = None,
    ) -> Tensor:
        pages, tokens, advances = packing.changes
        if self._writer:
            self._writer.before(buffer[pages], buffer[tokens])
        for span in packing.spans:
            batches = span.batches(buffer, self._slots, self._caches, hidden, added)
            outputs = await self.coordinator.run(self.implementation.forward, batches, patience)
            hidden = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        if self._writer:
            self._writer.after(buffer[advances])
        assert hidden is not None
        return hidden
