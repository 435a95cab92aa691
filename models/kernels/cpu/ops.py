"""`Ops` for the CPU, compiled by Numba on first use and cached on disk. Activations are fp32."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hocket.models.batch import Batch
from hocket.models.caches import PAGE_SIZE
from hocket.models.kernels.cpu import attention as cpu_attention
from hocket.models.kernels.cpu import rows as cpu_rows
from hocket.models.kernels.cpu.matmul import PackedMatrix, PackedStack
from hocket.models.kernels.cpu.recurrences import CpuRecurrences
from hocket.models.kernels.ops import Rotation
from hocket.models.kernels.recurrences import Recurrences

_LANES = 32  # the widest panel, so that a page is laid out alike on every processor
_TOUCHED_BYTES = 512 << 20
_NO_NORMS = np.zeros((2, 0), np.float32)
_NO_SCALES = np.zeros((0, 0, 0), np.float32)
_POOLS: dict[torch.dtype, tuple[torch.dtype, cpu_attention.Format]] = {
    torch.float32: (torch.float32, (0, 0, 0.0, 0)),
    torch.float8_e4m3fn: (torch.uint8, (3, 7, 448.0, 128)),
    torch.float8_e5m2: (torch.int8, (2, 15, 57344.0, -128)),
}


class CpuOps:
    device = torch.device("cpu")
    dtype = torch.float32
    tile_rows = range(2, 17)
    host_reads_are_free = True
    recurrences: Recurrences = CpuRecurrences()

    def __init__(self, weights: torch.dtype) -> None:
        self._weights = weights

    def matrix(self, outputs: int, inputs: int) -> PackedMatrix:
        return PackedMatrix(outputs, inputs, self._weights)

    def stack(self, count: int, outputs: int, inputs: int) -> PackedStack:
        return PackedStack(count, outputs, inputs, self._weights)

    def kv_pool(self, leading: tuple[int, int, int, int], dim: int, dtype: torch.dtype) -> Tensor:
        row_bytes = -(-dim // _LANES) * _LANES * dtype.itemsize
        pool = np.empty((*leading, PAGE_SIZE, row_bytes), np.uint8)  # NumPy asks for huge pages.
        # A page's first use costs more than attending to it. A large pool's rest stays untouched.
        pool[:, :, : _TOUCHED_BYTES // pool[:, :, 0].nbytes] = 0
        return torch.from_numpy(pool).view(dtype)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return torch.from_numpy(cpu_rows.add_norm(x.numpy(), residual.numpy(), weight.numpy(), eps))

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return torch.from_numpy(cpu_rows.silu_mul(gate_up.numpy()))

    def attention(
        self,
        qkv: Tensor,
        rotation: Rotation,
        batch: Batch,
        layer: int,
        scales: Tensor | None = None,
    ) -> Tensor:
        fp8, kv, *paging = _views(batch, layer)
        norms = _NO_NORMS if rotation.norms is None else rotation.norms.numpy()
        rotating = rotation.cos_sin.numpy(), norms, rotation.eps
        threads = torch.get_num_threads()
        pool = fp8, _NO_SCALES if scales is None else scales.numpy(), kv
        out = cpu_attention.attention(qkv.numpy(), *rotating, *pool, *paging, threads)
        return torch.from_numpy(out)

    def latent_attention(
        self, queries: Tensor, latents: Tensor, rank: int, scale: float, batch: Batch, layer: int
    ) -> Tensor:
        fp8, kv, *paging, _ = _views(batch, layer)
        given = queries.numpy(), latents.numpy(), rank, scale
        return torch.from_numpy(cpu_attention.latent_attention(*given, fp8, kv, *paging))

    def gumbel_argmax(self, logits: Tensor, streams: Tensor) -> Tensor:
        return torch.from_numpy(cpu_rows.gumbel_argmax(logits.numpy(), streams.numpy()))


def _views(batch: Batch, layer: int) -> list[Any]:
    """The pool's format, the batch as arrays, and its runs of rows: made once for all layers."""
    if "runs" not in batch.memo:
        tiles, singles = batch.tiles.numpy(), batch.singles.numpy()
        runs = np.concatenate([tiles, np.stack([singles, np.ones_like(singles)], axis=1)])
        batch.memo["runs"] = batch.slots.numpy(), batch.positions.numpy(), runs
    cache = batch.caches[layer]
    bits, fp8 = _POOLS[cache.pool.dtype]
    return [fp8, cache.pool.view(bits).numpy(), cache.table.numpy(), *batch.memo["runs"]]
