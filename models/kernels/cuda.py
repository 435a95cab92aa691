"""`Ops` for CUDA: cuBLAS products and Triton kernels. Nothing here waits for the device.

Launch grids depend on row counts alone, never on context lengths, so a captured graph fits
every later step of its size.
"""

import torch
import triton
from torch import Tensor
from torch.nn.functional import embedding, linear

from hocket.models.batch import Batch
from hocket.models.kernels import triton_attention, triton_experts, triton_latent, triton_rows
from hocket.models.kernels.ops import Rotation
from hocket.models.spec import PAGE_SIZE

_PROGRAMS = 512  # enough to fill a large GPU: fewer decoding rows share out their contexts
_MAX_SPLITS = 32
_EXPERT_ROWS = 64
_LATENT_HEADS = 16  # that share one reading of a context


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

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        # fp32 blocks are smaller, to fit the shared memory of every card since Ampere.
        self._block = 32 if dtype == torch.float32 else 64
        self.tile_rows = range(4, self._block + 1)

    def matrix(self, outputs: int, inputs: int) -> DenseMatrix:
        return DenseMatrix(torch.zeros(outputs, inputs, device=self.device, dtype=self.dtype))

    def stack(self, count: int, outputs: int, inputs: int) -> DenseStack:
        return DenseStack(torch.zeros(count, outputs, inputs, device=self.device, dtype=self.dtype))

    def kv_pool(self, leading: tuple[int, int, int, int], dim: int, dtype: torch.dtype) -> Tensor:
        needs_ada = dtype == torch.float8_e4m3fn and self.device.type == "cuda"
        if needs_ada and torch.cuda.get_device_capability(self.device) < (8, 9):
            raise ValueError("kv_cache_dtype fp8_e4m3 needs an Ada or newer GPU; use fp8_e5m2")
        return torch.empty(*leading, PAGE_SIZE, dim, device=self.device, dtype=dtype)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows, width = x.shape
        out, block = torch.empty_like(x), triton.next_power_of_2(width)
        triton_rows.add_norm[(rows,)](
            x, residual, weight, out, eps, width, block, num_warps=8 if block > 2048 else 4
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
        keys, values = batch.kv[layer]
        _, kv_heads, page_size, dim = keys.shape
        rows, heads = qkv.shape[0], qkv.shape[1] // dim - 2 * kv_heads
        queries, out = qkv.new_empty(rows, heads * dim), qkv.new_empty(rows, heads * dim)
        paging = (keys, values, scales, batch.page_table, batch.slots, batch.positions)
        shape = {
            "TABLE": batch.page_table.shape[1],
            "PAGE": page_size,
            "HEADS": heads,
            "KV_HEADS": kv_heads,
            "DIM": dim,
            "LANES": max(16, triton.next_power_of_2(dim)),
        }
        group = triton.next_power_of_2(heads // kv_heads)
        triton_attention.rotate_store[(rows, kv_heads)](
            qkv, rotation.cos_sin, rotation.norms, rotation.eps, queries, *paging,
            GROUP=group, **shape,
        )  # fmt: skip
        if tiles := len(batch.tiles):
            triton_attention.attend_tiles[(tiles, heads)](
                queries, out, batch.tiles, *paging, BLOCK=self._block, num_stages=2, **shape
            )
        if singles := len(batch.singles):
            splits = min(triton.cdiv(_PROGRAMS, singles * kv_heads), _MAX_SPLITS)
            partials = qkv.new_empty(singles, heads, splits, dim, dtype=torch.float32)
            masses = qkv.new_empty(singles, heads, splits, dtype=torch.float32)
            triton_attention.attend_singles[(singles, kv_heads, splits)](
                queries, partials, masses, batch.singles, *paging,
                GROUP=max(16, group), BLOCK=self._block, num_stages=2, **shape,
            )  # fmt: skip
            triton_attention.merge_splits[(singles, heads)](
                partials, masses, batch.singles, out, splits, dim, shape["LANES"], _MAX_SPLITS
            )
        return out

    def latent_attention(
        self, queries: Tensor, latents: Tensor, rank: int, scale: float, batch: Batch, layer: int
    ) -> Tensor:
        (rows, heads, dim), pool = queries.shape, batch.kv[layer, 0]
        paging = (pool, batch.page_table, batch.slots, batch.positions)
        shape = {"TABLE": batch.page_table.shape[1], "PAGE": PAGE_SIZE, "DIM": dim}
        triton_latent.store_latents[(rows,)](
            latents, *paging, LANES=triton.next_power_of_2(dim), **shape
        )
        teams = triton.cdiv(heads, _LATENT_HEADS)
        splits = min(triton.cdiv(_PROGRAMS, rows * teams), _MAX_SPLITS)
        partials = queries.new_empty(rows, heads, splits, rank, dtype=torch.float32)
        masses = queries.new_empty(rows, heads, splits, dtype=torch.float32)
        lanes, tail = (max(16, triton.next_power_of_2(size)) for size in (rank, dim - rank))
        triton_latent.attend_latents[(rows, teams, splits)](
            queries, partials, masses, scale, *paging, HEADS=heads, RANK=rank, LANES=lanes,
            TAIL=tail, TEAM=_LATENT_HEADS, BLOCK=self._block // 2, num_stages=2, **shape,
        )  # fmt: skip
        out, every = queries.new_empty(rows, heads, rank), torch.arange(rows, device=self.device)
        triton_attention.merge_splits[(rows, heads)](
            partials, masses, every, out, splits, rank, lanes, _MAX_SPLITS
        )
        return out

    def gumbel_argmax(self, logits: Tensor, streams: Tensor) -> Tensor:
        rows, vocab = logits.shape
        blocks = triton.cdiv(vocab, 2048)
        scores, tokens = logits.new_empty(rows, blocks), streams.new_empty(rows, blocks)
        triton_rows.gumbel_max[(rows, blocks)](logits, streams, scores, tokens, vocab, 2048)
        return tokens.gather(1, scores.argmax(1, keepdim=True)).squeeze(1)
