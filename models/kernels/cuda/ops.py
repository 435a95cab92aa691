"""`Ops` for CUDA: cuBLAS products and Triton kernels. Nothing here waits for the device.

Launch grids depend on row counts alone, never on context lengths, so a captured graph fits
every later step of its size.
"""

import torch
import triton
from torch import Tensor
from torch.nn.functional import embedding, linear

from hocket.models.batch import Batch
from hocket.models.caches import PAGE_SIZE
from hocket.models.kernels.cuda import attention as triton_attention
from hocket.models.kernels.cuda import experts as triton_experts
from hocket.models.kernels.cuda import latent as triton_latent
from hocket.models.kernels.cuda import rows as triton_rows
from hocket.models.kernels.cuda.cache import guard_cache
from hocket.models.kernels.cuda.cards import Card, lanes_for
from hocket.models.kernels.cuda.recurrences import CudaRecurrences
from hocket.models.kernels.ops import Rotation
from hocket.models.kernels.recurrences import Recurrences

_PROGRAMS = 512  # enough to fill a large GPU: fewer decoding rows share out their contexts
_MAX_SPLITS = 32
_EXPERT_ROWS = 64
_TEAM = 16  # heads that share one reading of a context


def _warps(values: int) -> int:
    """Enough that a thread holds at most 32 of a program's values, as far as 16 warps go."""
    return min(max(4, values // (32 * 32)), 16)


def _merge_splits(partials: Tensor, masses: Tensor, rows: Tensor, out: Tensor, lanes: int) -> None:
    count, heads, splits, dim = partials.shape
    warps = _warps(_MAX_SPLITS * lanes)
    triton_attention.merge_splits[(count, heads)](
        partials, masses, rows, out, splits, dim, lanes, _MAX_SPLITS, num_warps=warps
    )


class DenseMatrix:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def write(self, first: int, rows: Tensor) -> None:
        self._weight[first : first + len(rows)].copy_(rows)

    def rows(self, index: Tensor) -> Tensor:
        return embedding(index, self._weight)

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self._weight, bias)


class DenseStack:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def write(self, expert: int, first: int, rows: Tensor) -> None:
        self._weight[expert, first : first + len(rows)].copy_(rows)

    def multiply(self, x: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
        (count, outputs, inputs), pairs = self._weight.shape, len(order)
        out = x.new_zeros(pairs, outputs)
        if not count:
            return out
        # The host cannot know the experts' shares, so it launches as many tiles as any could need.
        tiles = min(pairs, pairs // _EXPERT_ROWS + count)
        side = 64 if x.dtype == torch.float32 else 128
        triton_experts.grouped_product[(tiles * triton.cdiv(outputs, side),)](
            x, self._weight, out, order, bounds, pairs // len(x), count,
            triton.next_power_of_2(count), outputs, inputs, _EXPERT_ROWS, side, side // 2,
            num_stages=3,
        )  # fmt: skip
        return out


class CudaOps:
    host_reads_are_free = False
    recurrences: Recurrences = CudaRecurrences()

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.card = Card.of(device)
        self._tile_height = 32 if dtype == torch.float32 else 64
        self.tile_rows = range(4, self._tile_height + 1)
        guard_cache()

    def matrix(self, outputs: int, inputs: int) -> DenseMatrix:
        return DenseMatrix(torch.zeros(outputs, inputs, device=self.device, dtype=self.dtype))

    def stack(self, count: int, outputs: int, inputs: int) -> DenseStack:
        return DenseStack(torch.zeros(count, outputs, inputs, device=self.device, dtype=self.dtype))

    def kv_pool(self, leading: tuple[int, int, int, int], dim: int, dtype: torch.dtype) -> Tensor:
        if dtype == torch.float8_e4m3fn and self.card.capability < (8, 9):
            raise ValueError("kv_cache_dtype fp8_e4m3 needs an Ada or newer GPU; use fp8_e5m2")
        return torch.empty(*leading, PAGE_SIZE, dim, device=self.device, dtype=dtype)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows, width = x.shape
        out, block = torch.empty_like(x), triton.next_power_of_2(width)
        triton_rows.add_norm[(rows,)](
            x, residual, weight, out, eps, width, block, num_warps=_warps(2 * block)
        )
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape[0], gate_up.shape[1] // 2
        out = gate_up.new_empty(rows, width)
        triton_rows.silu_mul[(rows, triton.cdiv(width, 1024))](gate_up, out, width, 1024)
        return out

    def attention(
        self,
        qkv: Tensor,
        rotation: Rotation,
        batch: Batch,
        layer: int,
        scales: Tensor | None = None,
    ) -> Tensor:
        keys, values = batch.caches[layer].pool
        _, kv_heads, page_size, dim = keys.shape
        rows, heads = qkv.shape[0], qkv.shape[1] // dim - 2 * kv_heads
        queries, out = qkv.new_empty(rows, heads * dim), qkv.new_empty(rows, heads * dim)
        paging = (keys, values, scales, batch.caches[layer].table, batch.slots, batch.positions)
        lanes = lanes_for(dim)
        shape = {
            "TABLE": batch.caches[layer].table.shape[1],
            "PAGE": page_size,
            "HEADS": heads,
            "KV_HEADS": kv_heads,
            "DIM": dim,
            "LANES": lanes,
        }
        team = min(triton.next_power_of_2(heads // kv_heads), _TEAM)
        triton_attention.rotate_store[(rows, kv_heads)](
            qkv, rotation.cos_sin, rotation.norms, rotation.eps, queries, *paging,
            TEAM=team, num_warps=_warps(2 * team * lanes), **shape,
        )  # fmt: skip
        if tiles := len(batch.tiles):
            tile = self.card.attention_tile(self._tile_height, dim, self.dtype, keys.dtype)
            triton_attention.attend_tiles[(tiles, heads)](
                queries, out, batch.tiles, *paging, ROWS=self._tile_height, **tile, **shape
            )
        if singles := len(batch.singles):
            teams = kv_heads * triton.cdiv(heads // kv_heads, _TEAM)
            splits = min(triton.cdiv(_PROGRAMS, singles * teams), _MAX_SPLITS)
            partials = qkv.new_empty(singles, heads, splits, dim, dtype=torch.float32)
            masses = qkv.new_empty(singles, heads, splits, dtype=torch.float32)
            tile = self.card.attention_tile(_TEAM, dim, self.dtype, keys.dtype)
            triton_attention.attend_singles[(singles, teams, splits)](
                queries, partials, masses, batch.singles, *paging,
                TEAM=_TEAM, **tile, **shape,
            )  # fmt: skip
            _merge_splits(partials, masses, batch.singles, out, lanes)
        return out

    def latent_attention(
        self, queries: Tensor, latents: Tensor, rank: int, scale: float, batch: Batch, layer: int
    ) -> Tensor:
        (rows, heads, dim), pool = queries.shape, batch.caches[layer].pool[0]
        paging = (pool, batch.caches[layer].table, batch.slots, batch.positions)
        shape = {"TABLE": batch.caches[layer].table.shape[1], "PAGE": PAGE_SIZE, "DIM": dim}
        triton_latent.store_latents[(rows,)](
            latents, *paging, LANES=triton.next_power_of_2(dim), **shape
        )
        teams = triton.cdiv(heads, _TEAM)
        splits = min(triton.cdiv(_PROGRAMS, rows * teams), _MAX_SPLITS)
        partials = queries.new_empty(rows, heads, splits, rank, dtype=torch.float32)
        masses = queries.new_empty(rows, heads, splits, dtype=torch.float32)
        lanes = lanes_for(rank)
        tile = self.card.attention_tile(_TEAM, rank, self.dtype, pool.dtype)
        triton_latent.attend_latents[(rows, teams, splits)](
            queries, partials, masses, scale, *paging, HEADS=heads, RANK=rank, LANES=lanes,
            TAIL=lanes_for(dim - rank), TEAM=_TEAM, **tile, **shape,
        )  # fmt: skip
        out, every = queries.new_empty(rows, heads, rank), torch.arange(rows, device=self.device)
        _merge_splits(partials, masses, every, out, lanes)
        return out

    def gumbel_argmax(self, logits: Tensor, streams: Tensor) -> Tensor:
        rows, vocab = logits.shape
        blocks = triton.cdiv(vocab, 2048)
        scores, tokens = logits.new_empty(rows, blocks), streams.new_empty(rows, blocks)
        triton_rows.gumbel_max[(rows, blocks)](logits, streams, scores, tokens, vocab, 2048)
        return tokens.gather(1, scores.argmax(1, keepdim=True)).squeeze(1)
