"""A shard's caches: pools of blocks for the layers that it holds, and a table for each group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
import torch
from torch import Tensor

from hocket.models.batch import Cache
from hocket.models.caches import CacheSpec, Labels, Paged, pages_for
from hocket.models.kernels.storage import Storage
from hocket.models.model import ModelInfo
from hocket.models.partition import Partition
from hocket.runtime.cache.groups import PADDING_BLOCK, CacheGroup, group_number
from hocket.runtime.devices.device import Device

_FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_TABLE_ALIGN = 4  # entries: Triton compiles a kernel again for a table off a 16-byte boundary
_TOUCHED_BYTES = 512 << 20  # of each pool


@dataclass(eq=False)
class Pool:
    """One model's caches of one group and one shape, in one tensor. Each is a layer of it."""

    group: int
    spec: CacheSpec  # of any of them
    heads: int  # that this rank holds
    caches: dict[int, Cache]  # all of that model's, where the model finds them
    indices: list[int] = field(default_factory=list)  # of these, in `ModelInfo.caches`
    tensor: Tensor = field(init=False)  # [layers, parts, blocks, heads, ...]; state has one part

    @property
    def block_bytes(self) -> int:
        return self.tensor[:, :, PADDING_BLOCK].nbytes


class CacheStore:
    """Until `allocate`, each pool is only its padding block. Every method needs the device's scope.

    A table's entries name the padding block until they are assigned.
    """

    def __init__(
        self,
        device: Device,
        groups: tuple[CacheGroup, ...],
        slots: int,
        max_len: int,
        kv_cache_dtype: str = "auto",
    ) -> None:
        self.groups = groups
        self.pools: list[Pool] = []
        self._device = device
        self._kv_dtype = _FP8.get(kv_cache_dtype, device.ops.kv_dtype)

        # The tables lie in one tensor, so that one upload fills them all.
        rows = slots + 1  # the last is the padding slot's
        widths = [group.ring or pages_for(max_len) for group in groups]
        lengths = [math.ceil(rows * width / _TABLE_ALIGN) * _TABLE_ALIGN for width in widths]
        self._widths = np.array(widths, np.int64)
        self._starts = np.cumsum([0, *lengths])
        self._entries = torch.full(
            [sum(lengths)], PADDING_BLOCK, dtype=torch.int32, device=device.ops.device
        )
        self._tables = [
            table[: rows * width].view(rows, width)
            for table, width in zip(self._entries.split(lengths), widths, strict=True)
        ]

    def add(
        self, info: ModelInfo, part: Partition, drafts: int, draft: bool = False
    ) -> dict[int, Cache]:
        """The caches of this part of a model, as a `Batch` has them. `allocate` updates these."""
        caches: dict[int, Cache] = {}
        pools: dict[tuple[int, CacheSpec], Pool] = {}
        for index, spec in enumerate(info.caches):
            if spec.layer not in part.layers:
                continue
            group = group_number(self.groups, spec, drafts, draft)
            key = group, msgspec.structs.replace(spec, layer=0)
            if key not in pools:
                pools[key] = Pool(group, spec, len(spec.held(part.rank, part.size)), caches)
            pools[key].indices.append(index)
        for pool in pools.values():
            self._resize(pool, 0)
        self.pools += pools.values()
        return caches

    def block_bytes(self) -> tuple[int, ...]:
        """Of each group, on this shard."""
        nbytes = [0] * len(self.groups)
        for pool in self.pools:
            nbytes[pool.group] += pool.block_bytes
        return tuple(nbytes)

    def allocate(self, blocks: Sequence[int], storage: Storage | None = None) -> None:
        """So many blocks for each group, beside its padding block."""
        for pool in self.pools:
            self._resize(pool, blocks[pool.group], storage)
        self.touch()

    def touch(self) -> None:
        """On a host, a page's first use costs more than attending to it. The pools lose all KV."""
        for pool in self.pools:
            if pool.tensor.is_cpu and isinstance(pool.spec, Paged):
                blocks = _TOUCHED_BYTES // max(pool.block_bytes, 1)
                pool.tensor[:, :, :blocks].view(torch.uint8).zero_()

    def assign(self, entries: list[tuple[int, int, int, int]]) -> None:
        """Each is a group, a slot, an index in that slot's table, and the block that goes there."""
        if entries:
            self.write(*self._device.upload(self.located(entries)))

    def located(self, entries: list[tuple[int, int, int, int]]) -> np.ndarray:
        """What `assign` takes -> [2, n]: what `write` takes."""
        groups, slots, indices, blocks = np.array(entries, np.int64).reshape(-1, 4).T
        return np.array([self._starts[groups] + slots * self._widths[groups] + indices, blocks])

    def write(self, places: Tensor, blocks: Tensor) -> None:
        """The half of `assign` that a graph can hold."""
        self._entries[places] = blocks.int()

    def copy_blocks(self, copies: list[tuple[int, int, int]]) -> None:
        """Each is a group, a source and a target. One at a time, they need no memory between."""
        for group, source, target in copies:
            for pool in self.pools:
                if pool.group == group:
                    pool.tensor[:, :, target] = pool.tensor[:, :, source]

    def _resize(self, pool: Pool, blocks: int, storage: Storage | None = None) -> None:
        spec = pool.spec
        sparse = isinstance(spec, Paged) and spec.chosen > 0
        if storage:
            layers, parts, _, *block = pool.tensor.shape
            pool.tensor = storage.zeros((layers, parts, 1 + blocks, *block), pool.tensor.dtype)
        else:
            pool.tensor = self._uninitialised(pool, 1 + blocks)
        # Warm-up and calibration read it as their context.
        pool.tensor[:, :, PADDING_BLOCK].view(torch.uint8).zero_()
        by_layer = pool.tensor if isinstance(spec, Paged) else pool.tensor.squeeze(1)
        for index, layer in zip(pool.indices, by_layer, strict=True):
            pool.caches[index] = Cache(layer, self._tables[pool.group], sparse)

    def _uninitialised(self, pool: Pool, blocks: int) -> Tensor:
        ops = self._device.ops
        spec = pool.spec
        if not isinstance(spec, Paged):
            shape = len(pool.indices), 1, blocks, pool.heads, spec.values
            return torch.empty(shape, dtype=torch.float32, device=ops.device)
        leading = len(pool.indices), spec.parts, blocks, pool.heads
        if isinstance(spec, Labels):
            return ops.label_pool(leading, spec.head_dim)
        return ops.kv_pool(leading, spec.head_dim, self._kv_dtype)
