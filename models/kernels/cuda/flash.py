"""Long runs of prompts attend through the FlashAttention that torch ships, on gathered keys.

It is called by its private name, which is used in this file alone and is the same from torch 2.11
to 2.13. `scaled_dot_product_attention` would give no log-sum-exp, and falls back on a back end
whose memory is quadratic. `varlen_attn` wraps this operation, but its arguments differ by version.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from hocket.models.batch import Batch, PromptRun
from hocket.models.kernels.cuda.flash_plan import Call, Plan, plan_calls
from hocket.models.kernels.cuda.gather import gather
from hocket.models.kernels.long_runs import LEAST_ROWS, Expansion, other_rows
from hocket.models.kernels.ops import Attending

_CONTEXT_BYTES = 128 << 20  # that are gathered at one time, beside the rows' own keys
_WIDEST = 256
_ALIGNMENT = 8  # of a head's width

# A call's keys and values, each [call.keys, heads, dim].
KeysOf = Callable[[Call], Sequence[Tensor]]


class Flash:
    def __init__(self, dtype: torch.dtype, batch_invariant: bool) -> None:
        self._dtype = dtype
        self._is_usable = dtype.itemsize == 2 and not batch_invariant
        self._most_bytes = 0

    def takes(self, *widths: int) -> bool:
        return self._is_usable and all(
            width <= _WIDEST and width % _ALIGNMENT == 0 for width in widths
        )

    def attend(
        self, queries: Tensor, batch: Batch, cache: int, attending: Attending, scales: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """As `Ops.attend`, for the runs that it suits. Returns the result, and the tiles left."""
        held = batch.caches[cache]
        parts, _, kv_heads, _, dim = held.pool.shape
        numbers = parts * kv_heads * dim
        planned = None
        if batch.prompt_runs and self.takes(dim) and _is_causal(attending):
            key = Flash, numbers, attending.window
            if key not in batch.memo:
                batch.memo[key] = self._long_runs(batch, numbers, attending.window)
            planned = batch.memo[key]
        if planned is None:
            return torch.empty_like(queries), batch.tiles
        plan, tiles = planned
        self._reach_peak(queries, numbers)
        keys_of = partial(gather, held, scales, self._dtype)
        return _attend(queries, plan, keys_of, attending.scale, attending.window), tiles

    def attend_expanded(
        self,
        queries: Tensor,
        expansion: Expansion,
        runs: Sequence[PromptRun],
        batch: Batch,
        cache: int,
    ) -> Tensor:
        if Expansion not in batch.memo:
            batch.memo[Expansion] = self._plan(runs, batch, expansion.numbers, window=0)

        def keys_of(call: Call) -> Sequence[Tensor]:
            (latents,) = gather(batch.caches[cache], expansion.kv_scales, self._dtype, call)
            return expansion.expand(latents.squeeze(1), _adapters_of_keys(batch, call))

        self._reach_peak(queries, expansion.numbers)
        return _attend(queries, batch.memo[Expansion], keys_of, expansion.scale, window=0)

    def _long_runs(self, batch: Batch, numbers: int, window: int) -> tuple[Plan, Tensor] | None:
        """Their plan, and the batch's tiles with padding in place of theirs."""
        runs = [run for run in batch.prompt_runs if run.count >= LEAST_ROWS]
        plan = self._plan(runs, batch, numbers, window)
        if plan is None:
            return None
        others = other_rows(plan.runs, batch)
        if not len(others):
            return plan, batch.tiles[:0]
        # A reply that is computed again follows its prompt, so a tile's last row decides.
        is_left = torch.zeros_like(batch.positions).index_fill_(0, others, 1)
        return plan, batch.tiles * is_left[batch.tiles.sum(1, keepdim=True) - 1]

    def _plan(
        self, runs: Sequence[PromptRun], batch: Batch, numbers: int, window: int
    ) -> Plan | None:
        rows = len(batch.positions)
        return plan_calls(runs, rows, self._room(rows, numbers), window, batch.positions.device)

    def _room(self, rows: int, numbers: int) -> int:
        """How many keys a call may have, if each takes so many numbers."""
        return rows + _CONTEXT_BYTES // (numbers * self._dtype.itemsize)

    def _reach_peak(self, queries: Tensor, numbers: int) -> None:
        """Take for a moment what so many rows can need: a warm-up's rows have no long contexts.

        That is the gathered keys, the result, its sum in fp32, one call's part, and their lses.
        """
        rows, heads, dim = queries.shape
        most = self._room(rows, numbers) * numbers + rows * heads * (4 * dim + 16)
        if most * queries.itemsize > self._most_bytes:
            self._most_bytes = queries.new_empty(most).nbytes


def _is_causal(attending: Attending) -> bool:
    """With nothing more than a sliding window."""
    extras = attending.sinks, attending.firsts, attending.stops, attending.distance_bias
    return all(each is None for each in extras) and not (attending.soft_cap or attending.chunked)


def _attend(queries: Tensor, plan: Plan, keys_of: KeysOf, scale: float, window: int) -> Tensor:
    def attend(call: Call) -> tuple[Tensor, Tensor]:
        """[rows, heads, dim], and the lse, [rows, heads, 1]."""
        is_causal = call is plan.first  # Its mask ends at each segment's last row and last key.
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            queries[call.rows],
            *keys_of(call),
            call.row_bounds,
            call.key_bounds,
            call.most_rows,
            call.most_keys,
            dropout_p=0.0,
            is_causal=is_causal,
            return_debug_mask=False,
            scale=scale,
            window_size_left=window - 1,  # -1 is no limit
            window_size_right=0 if is_causal else -1,
        )
        return out, lse.T.unsqueeze(2)

    out, lse = attend(plan.first)
    for calls in plan.earlier:
        rows = calls[0].rows
        _merge_into(out[rows], lse[rows], calls, attend)
    return out


def _merge_into(
    out: Tensor, lse: Tensor, calls: list[Call], attend: Callable[[Call], tuple[Tensor, Tensor]]
) -> None:
    """Add these calls' results to `out`, each by its share of the softmax."""
    total = out.float()
    for call in calls:
        part, part_lse = attend(call)
        share = torch.sigmoid(part_lse - lse)
        total.mul_(1 - share).addcmul_(part, share)
        lse = torch.logaddexp(lse, part_lse)
        del part  # Or it would be held during the next call.
    out.copy_(total)


def _adapters_of_keys(batch: Batch, call: Call) -> Tensor | None:
    if batch.adapters is None:
        return None
    by_segment = batch.adapters[call.rows][call.row_bounds[:-1]]
    return by_segment.repeat_interleave(call.key_bounds.diff(), output_size=call.keys)
