"""The half of `CudaOps` that keeps paged caches and attends to them: it launches their kernels.

A prompt's long runs go through `flash.py`, other runs in tiles, and singles in the shares of
`shares.py`. With `batch_invariant`, `fixed_attention.py` takes the place of all three.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hocket.models.batch import Batch, PromptRun
from hocket.models.caches import PAGE_SIZE
from hocket.models.kernels.cuda.attention import attend_singles, attend_tiles
from hocket.models.kernels.cuda.cards import (
    ALL_REGISTERS,
    MAX_HEAD_DIM,
    MAX_LATENT_DIM,
    Card,
    label_tile,
    lanes_for,
    rows_for,
    warps_for,
)
from hocket.models.kernels.cuda.fixed_attention import SPLITS, attend_fixed, most_at_once
from hocket.models.kernels.cuda.flash import Flash
from hocket.models.kernels.cuda.labels import choose_best, score_labels
from hocket.models.kernels.cuda.latent import attend_latents
from hocket.models.kernels.cuda.shares import share_out
from hocket.models.kernels.cuda.store import (
    paging,
    rotate_store,
    store,
    store_vectors,
    vector_paging,
)
from hocket.models.kernels.long_runs import Expansion
from hocket.models.kernels.ops import Attending, Choosing, Rotation
from hocket.models.weights.checkpoint import UnsupportedError

_TEAM = 16  # heads that share one reading of a context
_ALL_REGISTERS = {"maxnreg": ALL_REGISTERS}
_CHOICE_BLOCK = 2048
_SCORES = 64 << 20  # that exist at one time, in four bytes each


class AttentionOps:
    def __init__(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> None:
        self.device = device
        self.batch_invariant = batch_invariant
        self.dtype = dtype
        self.kv_dtype = dtype
        self.card = Card.of(device)
        self._tile_height = 32 if dtype == torch.float32 else 64
        self.tile_rows = range(4, self._tile_height + 1)
        self._flash = Flash(dtype, batch_invariant)

    def kv_pool(self, leading: tuple[int, int, int, int], dim: int, dtype: torch.dtype) -> Tensor:
        if dtype == torch.float8_e4m3fn and self.card.capability < (8, 9):
            raise ValueError("kv_cache_dtype fp8_e4m3 needs an Ada or newer GPU; use fp8_e5m2")
        _, parts, _, _ = leading
        widest = MAX_LATENT_DIM if parts == 1 else MAX_HEAD_DIM
        if dim > widest:
            raise UnsupportedError(
                f"this model's head size is {dim}, and the GPU's attention takes at most {widest}; "
                'set device="cpu"'
            )
        return torch.empty(*leading, PAGE_SIZE, dim, device=self.device, dtype=dtype)

    def label_pool(self, leading: tuple[int, int, int, int], dim: int) -> Tensor:
        return torch.empty(*leading, PAGE_SIZE, dim, device=self.device, dtype=self.kv_dtype)

    def store(
        self, keys: Tensor, values: Tensor, batch: Batch, cache: int, scales: Tensor | None = None
    ) -> None:
        rows, kv_heads, _ = keys.shape
        pages = paging(batch, cache, scales)
        store[(rows, kv_heads)](keys.contiguous(), values.contiguous(), **pages)

    def rotate_store(
        self,
        qkv: Tensor,
        rotation: Rotation,
        batch: Batch,
        cache: int,
        scales: Tensor | None = None,
    ) -> Tensor:
        _, _, kv_heads, _, dim = batch.caches[cache].pool.shape
        rows, width = qkv.shape
        heads = width // dim - 2 * kv_heads
        queries = qkv.new_empty(rows, heads, dim)
        team = min(triton.next_power_of_2(heads // kv_heads), _TEAM)
        rotate_store[(rows, kv_heads)](
            qkv,
            rotation.cos_sin,
            rotation.norms,
            float(rotation.eps),
            batch.rope_positions,
            queries,
            HEADS=heads,
            TEAM=team,
            num_warps=warps_for(2 * team * lanes_for(dim)),
            **paging(batch, cache, scales),
        )
        return queries

    def store_labels(self, labels: Tensor, batch: Batch, cache: int) -> None:
        _store_vectors(labels.contiguous(), batch, cache)

    def choose(
        self, queries: Tensor, gates: Tensor | None, batch: Batch, cache: int, choosing: Choosing
    ) -> Tensor:
        queries = queries.contiguous()
        held = batch.caches[cache]
        heads = held.pool.shape[2]
        group = queries.shape[1] // heads
        width = held.table.shape[1] * PAGE_SIZE
        replies_only = choosing.replies_only
        rows = len(batch.singles if replies_only else queries)
        chosen = queries.new_empty(rows, heads, choosing.count, dtype=torch.int32)
        at_once = 4 * max(1, _SCORES // (4 * heads * width))  # Slices must keep their alignment.
        keys = chosen.new_empty(min(rows, at_once), heads, width)
        common = {
            "prompt_lengths": batch.prompt_lengths if replies_only else None,
            "COUNT": choosing.count,
            "WINDOW": choosing.window,
            "CHUNKED": choosing.chunked,
        }
        for turn in _turns(rows, at_once):
            shares = share_out(batch, turn, heads, choosing.window, of_singles=replies_only)
            score_labels[(len(shares), heads)](
                queries,
                gates,
                keys,
                shares.shares,
                FIRST=choosing.first,
                LAST=choosing.last,
                GROUP=group,
                **label_tile(group, queries.shape[2], self.dtype),
                **vector_paging(batch, cache),
                **common,
            )
            choose_best[(len(turn), heads)](
                keys,
                chosen[turn.start :],
                shares.rows,
                slots=batch.slots,
                positions=batch.positions,
                WIDTH=width,
                BLOCK=_CHOICE_BLOCK,
                num_warps=8,
                **common,
            )
        return chosen

    def attend(
        self,
        queries: Tensor,
        batch: Batch,
        cache: int,
        attending: Attending,
        scales: Tensor | None = None,
        chosen: Tensor | None = None,
    ) -> Tensor:
        queries = queries.contiguous()
        _, heads, dim = queries.shape
        pool = batch.caches[cache].pool
        kv_heads = pool.shape[2]
        out, tiles = self._flash.attend(queries, batch, cache, attending, scales)
        bias = attending.distance_bias
        common = paging(batch, cache, scales) | {
            "firsts": attending.firsts,
            "stops": attending.stops,
            "bias": bias,
            "FAR": 0 if bias is None else bias.shape[1] // 2,
            "scale": float(attending.scale),
            "WINDOW": attending.window,
            "CHUNKED": attending.chunked,
            "SOFT_CAP": float(attending.soft_cap),
            "HEADS": heads,
        }
        if self.batch_invariant:
            if chosen is not None:
                raise UnsupportedError("double_sparsity does not work with batch_invariant")
            common |= self._tile_options(dim, pool.dtype, attending) | _ALL_REGISTERS
            for runs, height in (tiles, self._tile_height), (batch.singles, 1):
                if len(runs):
                    attend_fixed(queries, out, runs, height, attending.sinks, common)
            return out
        if len(tiles):
            options = self._tile_options(dim, pool.dtype, attending)
            attend_tiles[(len(tiles), heads, self._tile_height // options["ROWS"])](
                queries, out, tiles, sinks=attending.sinks, **options, **common
            )
        if len(batch.singles):
            longest = attending.window if chosen is None else chosen.shape[2]
            teams = kv_heads * triton.cdiv(heads // kv_heads, _TEAM)
            shares = share_out(batch, range(len(batch.singles)), teams, longest, of_singles=True)
            partials, lses = shares.room(heads, dim)
            options = self.card.attention_tile(_TEAM, dim, self.dtype, pool.dtype)
            options |= _listing(chosen)
            if self.dtype == torch.float32:
                options |= _ALL_REGISTERS
            attend_singles[(len(shares), teams)](
                queries, partials, lses, shares.shares, TEAM=_TEAM, **options, **common
            )
            shares.merge(partials, lses, attending.sinks, out)
        return out

    def _tile_options(self, dim: int, pool: torch.dtype, attending: Attending) -> dict[str, int]:
        rows = rows_for(self._tile_height, dim)
        has_bias = attending.distance_bias is not None
        is_bounded = has_bias or attending.stops is not None
        plain = not (attending.window or attending.soft_cap or is_bounded)
        options = self.card.attention_tile(rows, dim, self.dtype, pool, plain) | {"ROWS": rows}
        if has_bias and self.batch_invariant:  # Each row has its own head's, in more registers.
            options["BLOCK"] = min(options["BLOCK"], 32)
        return options | _ALL_REGISTERS if has_bias else options

    def attend_whole(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        if self.batch_invariant and len(queries) > 1:  # torch splits the keys of few inputs.
            inputs = zip(queries.split(1), keys.split(1), values.split(1), strict=True)
            return torch.cat([self.attend_whole(*each, scale) for each in inputs])
        queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
        return scaled_dot_product_attention(queries, keys, values, scale=scale).transpose(1, 2)

    def store_latents(self, latents: Tensor, batch: Batch, cache: int) -> None:
        _store_vectors(latents.unsqueeze(1), batch, cache)

    def can_expand(self, *widths: int) -> bool:
        return self._flash.takes(*widths)

    def attend_expanded(
        self,
        queries: Tensor,
        expansion: Expansion,
        runs: Sequence[PromptRun],
        batch: Batch,
        cache: int,
    ) -> Tensor:
        return self._flash.attend_expanded(queries, expansion, runs, batch, cache)

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        rank: int,
        scale: float,
        batch: Batch,
        cache: int,
        chosen: Tensor | None = None,
    ) -> Tensor:
        rows, heads, dim = queries.shape
        held = batch.caches[cache]
        self.store_latents(latents, batch, cache)
        teams = triton.cdiv(heads, _TEAM)
        splits = SPLITS if self.batch_invariant else 0
        longest = 0 if chosen is None else chosen.shape[2]
        out = queries.new_empty(rows, heads, rank)
        for turn in _turns(rows, most_at_once(heads * max(splits, 1) * rank)):
            shares = share_out(batch, turn, teams, longest, splits)
            partials, lses = shares.room(heads, rank)
            attend_latents[(len(shares), teams)](
                queries,
                partials,
                lses,
                shares.shares,
                scale=scale,
                HEADS=heads,
                RANK=rank,
                LANES=lanes_for(rank),
                TAIL=lanes_for(dim - rank),
                TEAM=_TEAM,
                **self.card.attention_tile(_TEAM, rank, self.dtype, held.pool.dtype),
                **_listing(chosen),
                **vector_paging(batch, cache),
            )
            shares.merge(partials, lses, None, out)
            del partials  # Or two turns' would exist at once.
        return out


def _store_vectors(vectors: Tensor, batch: Batch, cache: int) -> None:
    rows, heads, dim = vectors.shape
    lanes = triton.next_power_of_2(dim)
    store_vectors[(rows, heads)](vectors, LANES=lanes, **vector_paging(batch, cache))


def _listing(chosen: Tensor | None) -> dict[str, Any]:
    if chosen is None:
        return {"chosen": None, "CHOSEN": 0}
    return {"chosen": chosen, "CHOSEN": chosen.shape[2]} | _ALL_REGISTERS


def _turns(count: int, at_once: int) -> list[range]:
    return [range(first, min(first + at_once, count)) for first in range(0, count, at_once)]
