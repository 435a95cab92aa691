"""Shares out the contexts of rows that attend one at a time, and merges the shares' results.

Few rows, or one long context among short ones, would leave most of a GPU idle. So the device cuts
each context into splits of about one length. A launch has a program for each share, and how many
those can be follows from the count of rows alone, as a graph needs.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from hocket.models.batch import Batch
from hocket.models.kernels.cuda.cards import lanes_for, warps_for

LOG2_E = tl.constexpr(1.4426950408889634)
_PROGRAMS = 512  # enough to fill a large GPU
_MAX_SPLITS = 32
_MERGING_REGISTERS = 128  # all that 16 warps can have: see `cards.ALL_REGISTERS`
_LEAST_SPAN = 64  # positions of a split
_ROWS = 128  # that are shared out at a time


@dataclass(frozen=True)
class Shares:
    """All in int32. A padding row is -1 and has no share; so is the row of an unused share."""

    rows: Tensor  # [n]
    bounds: Tensor  # [n + 1]: where each row's shares begin
    shares: Tensor  # [m, 4]: a row, its index in `rows`, which of its splits, and how many it has

    def __len__(self) -> int:
        return len(self.shares)

    def room(self, heads: int, dim: int) -> tuple[Tensor, Tensor]:
        """For each share's result, [m, heads, dim], and its lse, [m, heads]."""
        lses = self.shares.new_empty(len(self), heads, dtype=torch.float32)
        return lses.new_empty(*lses.shape, dim), lses

    def merge(self, partials: Tensor, lses: Tensor, sinks: Tensor | None, out: Tensor) -> None:
        """Fill these rows of `out`."""
        _, heads, dim = partials.shape
        lanes = lanes_for(dim)
        merge_splits[(len(self.rows), heads)](
            partials,
            lses,
            self.rows,
            self.bounds,
            sinks,
            out,
            DIM=dim,
            LANES=lanes,
            MAX_SPLITS=_MAX_SPLITS,
            num_warps=warps_for(_MAX_SPLITS * lanes),
            maxnreg=_MERGING_REGISTERS,
        )


def share_out(
    batch: Batch,
    which: range,
    programs: int,
    longest: int = 0,
    splits: int = 0,
    of_singles: bool = False,
) -> Shares:
    """For these of a batch's rows, or of its singles, where each share takes so many programs.

    If they are not 0, no row reads more than `longest` positions, and each has just these `splits`.
    """
    key = Shares, which, of_singles, programs, longest, splits
    if key not in batch.memo:
        spare = triton.cdiv(_PROGRAMS, programs)
        rows = batch.positions.new_empty(len(which), dtype=torch.int32)
        count = len(rows) * splits if splits else min(len(rows) + spare, len(rows) * _MAX_SPLITS)
        made = Shares(rows, rows.new_empty(len(rows) + 1), rows.new_empty(count, 4))
        share_contexts[(1,)](
            batch.singles if of_singles else None,
            batch.positions,
            made.rows,
            made.bounds,
            made.shares,
            first=which.start,
            count=len(which),
            room=len(made),
            spare=spare,
            longest=longest or 2**31 - 1,
            LEAST_SPAN=_LEAST_SPAN,
            LEAST_SPLITS=splits or 1,
            MOST_SPLITS=splits or _MAX_SPLITS,
            ROWS=_ROWS,
        )
        batch.memo[key] = made
    shares: Shares = batch.memo[key]
    return shares


@triton.jit
def _lengths(
    singles: tl.tensor, positions: tl.tensor, at: tl.tensor, live: tl.tensor, longest: tl.tensor
) -> tl.tensor:
    """The rows `at` these places, and about how many positions each reads."""
    rows = tl.where(live, at, -1) if singles is None else tl.load(singles + at, live, -1)
    return rows, tl.minimum(tl.load(positions + rows, rows >= 0, -1) + 1, longest)


@triton.jit(do_not_specialize=["first", "count", "room", "spare", "longest"])
def share_contexts(
    singles: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    bounds: tl.tensor,
    shares: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    room: tl.tensor,
    spare: tl.tensor,
    longest: tl.tensor,
    LEAST_SPAN: tl.constexpr,
    LEAST_SPLITS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A split is a `spare`th of all contexts, so the rows have at most `count + spare` shares."""
    total = tl.full([], 0, tl.int64)
    for done in range(0, count, ROWS):
        indices = done + tl.arange(0, ROWS)
        _, lengths = _lengths(singles, positions, first + indices, indices < count, longest)
        total += tl.sum(lengths)
    span = tl.maximum(tl.cdiv(total, spare), LEAST_SPAN)
    used = tl.full([], 0, tl.int32)
    for done in range(0, count, ROWS):
        indices = done + tl.arange(0, ROWS)
        ours, lengths = _lengths(singles, positions, first + indices, indices < count, longest)
        splits = tl.minimum(tl.maximum(tl.cdiv(lengths, span), LEAST_SPLITS), MOST_SPLITS)
        splits = tl.where(ours >= 0, splits, 0).to(tl.int32)
        begins = used + tl.cumsum(splits, 0) - splits
        tl.store(rows + indices, ours, indices < count)
        tl.store(bounds + indices, begins, indices < count)
        for split in range(tl.max(splits)):
            target = shares + 4 * (begins + split)
            tl.store(target, ours, split < splits)
            tl.store(target + 1, indices, split < splits)
            tl.store(target + 2, split, split < splits)
            tl.store(target + 3, splits, split < splits)
        used += tl.sum(splits)
    tl.store(bounds + count, used)
    for done in range(used, room, ROWS):
        unused = done + tl.arange(0, ROWS)
        tl.store(shares + 4 * unused, -1, unused < room)


@triton.jit
def shared_row(shares: tl.tensor) -> tl.tensor:
    """The row of this program's share, by the grid's first axis, and its index in `Shares.rows`."""
    shares += 4 * tl.program_id(0)
    return tl.load(shares).to(tl.int64), tl.load(shares + 1).to(tl.int64)


@triton.jit
def shared_range(
    shares: tl.tensor, start: tl.tensor, stop: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """This program's share of its row's positions. It may be empty."""
    shares += 4 * tl.program_id(0)
    span = tl.cdiv(stop - start, tl.load(shares + 3) * BLOCK) * BLOCK
    first = start + tl.load(shares + 2) * span
    return first, tl.minimum(first + span, stop)


@triton.jit
def merge_splits(
    partials: tl.tensor,
    lses: tl.tensor,
    rows: tl.tensor,
    bounds: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """One head of one row. The lses are in bits."""
    index = tl.program_id(0)
    row = tl.load(rows + index).to(tl.int64)
    if row < 0:
        return
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    lanes = tl.arange(0, LANES)
    shares = tl.load(bounds + index).to(tl.int64) + tl.arange(0, MAX_SPLITS)
    used = shares < tl.load(bounds + index + 1)
    places = shares * heads + head
    lse = tl.load(lses + places, used, float("-inf"))
    top = tl.max(lse)
    weights = tl.exp2(lse - top)
    total = tl.sum(weights)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * LOG2_E - top)
    parts = tl.load(partials + (places * DIM)[:, None] + lanes, used[:, None] & (lanes < DIM), 0.0)
    mixed = tl.sum(parts * weights[:, None], 0) / total
    tl.store(out + (row * heads + head) * DIM + lanes, mixed, lanes < DIM)
