"""Tests a loaded model before it serves: a prompt's results must not depend on how it is batched.

Code that mixes rows anywhere but through its declared caches gives wrong numbers and no error.
So each stage runs one prompt whole, and then in every other way in which a step may bring it.
Under `batch_invariant` not one bit may change.
"""

import math
from collections.abc import AsyncIterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from hocket.models.batch import Cache
from hocket.models.caches import pages_for
from hocket.models.model import ModelInfo
from hocket.models.weights.checkpoint import CheckpointError
from hocket.runtime.cache.groups import cache_groups
from hocket.runtime.cache.store import CacheStore
from hocket.runtime.devices.device import Device, read
from hocket.runtime.devices.rows import Rows
from hocket.runtime.devices.slots import Slots
from hocket.runtime.execution.layout import lay_out
from hocket.runtime.execution.loaded_model import LoadedModel
from hocket.runtime.messages import Admission, Sampling, Step
from hocket.runtime.settings import Settings

_TOKENS = 40
_CHUNK_EDGES = (3, 4, 5, 6, 19)  # a short chunk, single rows, and one that crosses a page's edge
_SINGLE_ROWS = slice(3, 6)
_OTHER_TOKENS = 7
_PROMPT = 0  # slots
_OTHER = 1
# A fault shows on every prompt. Rounding that sends a row to another expert shows on few.
_PROMPTS = 3

# Of a row's distance from its reference, relative to its length.
_FP32_TOLERANCE = 1e-4  # times the root of the count of layers
_ROUNDED_TOLERANCE = 0.15
# In 16 bits, rounding moves a few rows far, and with experts many.
_DENSE_QUANTILE = 0.9
_EXPERTS_QUANTILE = 0.5


def wants_probe(settings: Settings, info: ModelInfo) -> bool:
    """The same bits rest on torch and the device too, so then our own decoders are tested."""
    is_decoder = not (info.source or info.encoder_only)
    return info.needs_probe or (is_decoder and _owes_same_bits(settings, info))


def _owes_same_bits(settings: Settings, info: ModelInfo) -> bool:
    """A draft model's decide no logprob."""
    return settings.config.batch_invariant and info is settings.model


class Probe:
    """It has slots and caches of its own. All ranks of a stage run it, and reach one verdict."""

    _slots: Slots
    _store: CacheStore
    _caches: dict[int, Cache]
    _hidden: Tensor | None  # [2, tokens, hidden]: what enters a later stage, by slot

    def __init__(self, settings: Settings, device: Device, model: LoadedModel) -> None:
        self._settings = settings
        self._device = device
        self._groups = model.groups
        self._model = model
        self._tokens = min(_TOKENS, settings.max_model_len)
        self._in_fp32 = settings.dtype == "float32" and settings.config.kv_cache_dtype == "auto"
        self._has_experts = model.info.has_experts
        self._same_bits = _owes_same_bits(settings, model.info)

    async def check(self, name: str) -> None:
        """Needs the device's scope."""
        self._open_caches()
        for seed in range(1 if self._same_bits else _PROMPTS):
            try:
                fault = await self._find_fault(seed)
            except (CheckpointError, OSError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise CheckpointError(f"cannot run {name}: it fails with {error!r}") from error
            if fault is None:
                return
        raise CheckpointError(f"cannot run {name}: {fault}")

    def _open_caches(self) -> None:
        info = self._model.info
        drafts = self._settings.max_drafts
        groups = cache_groups(info, None, drafts)
        dtype = self._settings.config.kv_cache_dtype
        self._slots = Slots(self._device, 2, self._tokens)
        self._store = CacheStore(self._device, groups, 2, self._tokens, dtype)
        self._caches = self._store.add(info, self._model.part, drafts)
        widths = [group.ring or pages_for(self._tokens) for group in groups]
        self._store.allocate([2 * width for width in widths])
        entries = [
            (group, slot, index, 1 + 2 * index + slot)
            for group, width in enumerate(widths)
            for slot in (_PROMPT, _OTHER)
            for index in range(width)
        ]
        self._store.assign(entries)

    async def _find_fault(self, seed: int) -> str | None:
        self._draw_prompts(seed)
        reference = await self._forward({_PROMPT: range(self._tokens)})
        (broken,) = await self._on_all_ranks(reference.isfinite().logical_not().sum().view(1))
        if broken:
            return f"in {self._settings.dtype}, its hidden states are NaN or infinite"
        if self._groups.stage_size > 1:
            mean = await self._mean_of_ranks(reference)
            way = "from one shard to another"
            if fault := await self._compare_closely(mean, reference, way, self._in_fp32):
                return fault
        async for way, hidden in self._other_ways():
            if fault := await self._compare(hidden, reference, way, self._in_fp32):
                return fault
        if fault := await self._find_fault_in_chunks(reference):
            return fault
        if self._same_bits:
            return await self._find_fault_in_head(reference)
        if self._in_fp32 or self._has_experts or not self._model.implementation.capturable:
            return None
        # Steps of one shape round alike, unless the rows' values choose the shapes of products.
        # So in any dtype, even a slight leak from one sequence to the next can be told.
        packed = await self._after_other()
        self._slots.tokens[_OTHER] = self._slots.tokens[_PROMPT]
        if self._hidden is not None:
            self._hidden[_OTHER] = self._hidden[_PROMPT]
        way = "with the tokens of another prompt in the step"
        return await self._compare(await self._after_other(), packed, way, exact=True)

    async def _other_ways(self) -> AsyncIterator[tuple[str, Tensor]]:
        layers = self._model.layers
        prompt = range(self._tokens)

        self._clear_caches()
        yield "when a prompt shares its step with another", await self._after_other()

        if self._settings.may_split:
            self._clear_caches()
            halves = await self._forward({_PROMPT: prompt}, split=self._tokens // 2)
            yield "when a step runs as two micro-batches", halves

        if cuts := [cut for cut in self._model.info.cuts if layers.start < cut < layers.stop]:
            self._clear_caches()
            pieces = [range(*piece) for piece in pairwise([layers.start, *cuts, layers.stop])]
            hidden = await self._forward({_PROMPT: prompt}, pieces=pieces)
            yield "when its layers run one at a time", hidden

    async def _find_fault_in_chunks(self, reference: Tensor) -> str | None:
        self._clear_caches()
        edges = [0, *(edge for edge in _CHUNK_EDGES if edge < self._tokens), self._tokens]
        chunks = [await self._forward({_PROMPT: range(*chunk)}) for chunk in pairwise(edges)]
        hidden = torch.cat(chunks)
        way = "when a prompt is computed in chunks"
        fault = await self._compare(hidden, reference, way, self._in_fp32)
        if fault or self._tokens < _SINGLE_ROWS.stop:
            return fault
        # Among all rows these would pass for rounding, yet each generated token is such a row.
        way = "when a token is computed alone"
        return await self._compare(
            hidden[_SINGLE_ROWS], reference[_SINGLE_ROWS], way, self._in_fp32
        )

    async def _find_fault_in_head(self, reference: Tensor) -> str | None:
        model = self._model
        if model.layers.stop < model.info.num_layers or model.info.headless:
            return None
        ops = self._device.ops
        hidden = reference.to(ops.dtype)
        together = ops.log_softmax(await model.logits(hidden))
        alone = ops.log_softmax(await model.logits(hidden[-1:]))
        return await self._compare_bits(alone, together[-1:], "logprobs", "with the count of rows")

    async def _after_other(self) -> Tensor:
        """The prompt's rows, in a step that has another sequence's before them."""
        other = min(_OTHER_TOKENS, self._tokens)
        hidden = await self._forward({_OTHER: range(other), _PROMPT: range(self._tokens)})
        return hidden[other:]

    def _draw_prompts(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        texts = random.integers(self._settings.vocab_size, size=(2, self._tokens)).tolist()
        admissions = [
            Admission(slot, ids, 0, len(ids), Sampling()) for slot, ids in enumerate(texts)
        ]
        self._slots.update(Step(-1, admissions))
        self._hidden = None
        if self._model.layers.start:
            shape = 2, self._tokens, self._model.info.hidden_size
            drawn = self._device.upload(random.standard_normal(shape, np.float32))
            self._hidden = drawn.to(self._device.ops.dtype)

    def _clear_caches(self) -> None:
        """Or a run that failed to write its caches could read what an earlier one wrote."""
        for pool in self._store.pools:
            pool.tensor.view(torch.uint8).zero_()

    async def _forward(
        self, runs: dict[int, range], split: int = 0, pieces: list[range] | None = None
    ) -> Tensor:
        """These positions of each slot -> [rows, hidden]. The slots' lengths stay at 0."""
        model = self._model
        device = self._device
        slots = np.concatenate([np.full(len(run), slot) for slot, run in runs.items()])
        rows = Rows(slots, np.concatenate([np.array(run) for run in runs.values()]))
        hidden = None
        if self._hidden is not None:
            hidden = self._hidden[device.upload(rows.slots), device.upload(rows.offsets)]
        for layers in pieces or [model.layers]:
            packed, packing = lay_out(rows, split, layers, layers, device.ops.tile_rows)
            (span,) = packing.spans
            batches = span.batches(device.upload(packed), self._slots, self._caches, hidden)
            forward = model.implementation.forward
            hidden = torch.cat(await model.coordinator.run(forward, batches, device.patience))
        assert hidden is not None
        return hidden.float()

    async def _compare(
        self, hidden: Tensor, reference: Tensor, way: str, exact: bool
    ) -> str | None:
        fault = await self._compare_closely(hidden, reference, way, exact)
        if fault or not self._same_bits:
            return fault
        return await self._compare_bits(hidden, reference, "hidden states", way)

    async def _compare_bits(self, x: Tensor, reference: Tensor, name: str, way: str) -> str | None:
        (changed,) = await self._on_all_ranks((x != reference).sum().view(1))
        if not changed:
            return None
        return f"batch_invariant cannot be kept, since the last bits of its {name} change {way}"

    async def _compare_closely(
        self, hidden: Tensor, reference: Tensor, way: str, exact: bool
    ) -> str | None:
        """The fault, if rounding cannot explain the difference."""
        lengths = reference.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
        errors = await self._on_all_ranks((hidden - reference).norm(dim=1) / lengths)
        if exact:
            error = errors.max()
            tolerance = _FP32_TOLERANCE * math.sqrt(len(self._model.layers))
        else:
            error = np.quantile(errors, _EXPERTS_QUANTILE if self._has_experts else _DENSE_QUANTILE)
            tolerance = _ROUNDED_TOLERANCE
        return None if error <= tolerance else f"its hidden states change by {error:.2%} {way}"

    async def _mean_of_ranks(self, values: Tensor) -> Tensor:
        total = values.to(torch.float32, copy=True)
        await self._groups.sum_over_stage(total)
        return total / self._groups.stage_size

    async def _on_all_ranks(self, values: Tensor) -> np.ndarray:
        """Their mean on the host, so that every rank goes by the same numbers."""
        (mean,) = await read(self._device, await self._mean_of_ranks(values))
        return mean.numpy()
