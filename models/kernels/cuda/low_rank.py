"""`LowRank` for CUDA: one launch takes rows down to their pairs' rank, and one back up.

Rows are never sorted. A tile of neighbouring rows goes through the pairs that it has, which in a
prompt is one. The order of a row's sums follows from the layer's sizes and its pair's rank alone.

a: [count, PARTS, RANK, INPUTS]; b: [count, RANK, OUTPUTS]; ranks: [count, PARTS], those in use;
inner: [rows, PARTS, SPLITS, RANK] in fp32
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hocket.models.kernels.storage import Storage

_ROWS = tl.constexpr(16)  # of a tile
_TEAM = tl.constexpr(16)  # ranks that are taken at a time
_SPLIT_INPUTS = 1024  # A few rows would wait for one program to read a wide layer's inputs.
_MAX_SPLITS = 8
_PROGRAMS = 2048  # Up to so many, a tile's pairs get programs of their own.


class _Packed(NamedTuple):
    a: Tensor
    b: Tensor
    ranks: Tensor


class CudaLowRank:
    def __init__(
        self,
        count: int,
        widths: Sequence[int],
        inputs: int,
        rank: int,
        storage: Storage,
        dtype: torch.dtype,
    ) -> None:
        self._widths = list(widths)
        self._a = storage.zeros((count, len(widths), rank, inputs), dtype)
        self._b = storage.zeros((count, rank, sum(widths)), dtype)
        self._ranks = storage.zeros((count, len(widths)), torch.int32)
        # With no tensor cores, a thread holds a product's whole depth.
        self._depth, self._side = (32, 64) if dtype == torch.float32 else (128, 256)
        self._splits = min(triton.cdiv(inputs, _SPLIT_INPUTS), _MAX_SPLITS)
        self._edges = tuple(accumulate(widths, initial=0))
        sides = (triton.cdiv(width, self._side) for width in widths)
        self._side_edges = tuple(accumulate(sides, initial=0))

    def pack(self, a: Tensor, b: Tensor) -> _Packed:
        in_b = torch.stack([part.any(1) for part in b.split(self._widths, 1)], 1)
        numbers = torch.arange(1, a.shape[2] + 1)
        ranks = (numbers * (a.any(3) & in_b)).amax(2)
        sources = (a, self._a), (b.mT, self._b), (ranks, self._ranks)
        return _Packed(*(_on_host(given, held) for given, held in sources))

    def write(self, first: int, packed: _Packed) -> None:
        a, b, ranks = (each.to(self._a.device, non_blocking=True) for each in packed)
        count, rank, _ = b.shape
        ours = slice(first, first + count)
        self._a[ours, :, :rank] = a
        self._b[ours, :rank] = b
        self._ranks[ours] = ranks

    def clear(self, first: int, count: int) -> None:
        self._ranks[first : first + count].zero_()

    def add(self, out: Tensor, x: Tensor, pairs: Tensor) -> None:
        if not out.numel() or not self._a.numel():
            return
        _, parts, rank, inputs = self._a.shape
        rows = len(out)
        pairs = pairs.contiguous()
        inner = out.new_empty(rows, parts, self._splits, rank, dtype=torch.float32)
        shape = {"PARTS": parts, "SPLITS": self._splits, "RANK": rank}
        shrink[self._grid(rows, parts * self._splits * triton.cdiv(rank, _TEAM.value))](
            x.contiguous(), self._a, inner, pairs, self._ranks, rows, rows // len(x),
            INPUTS=inputs, DEPTH=self._depth, **shape,
        )  # fmt: skip
        expand[self._grid(rows, self._side_edges[-1])](
            inner, self._b, out, pairs, self._ranks, rows,
            EDGES=self._edges, SIDE_EDGES=self._side_edges, SIDE=self._side, **shape,
        )  # fmt: skip

    def _grid(self, rows: int, pieces: int) -> tuple[int, int, int]:
        """The last axis shares out a tile's pairs, which changes no sum."""
        tiles = -(-rows // _ROWS.value)
        most = min(rows, _ROWS.value, len(self._ranks))
        return tiles, pieces, max(1, min(most, _PROGRAMS // (tiles * pieces)))


def _on_host(given: Tensor, held: Tensor) -> Tensor:
    """Contiguous, in the dtype of `held`, and pinned if that is on a GPU."""
    copy = given.to(held.dtype).contiguous()
    return copy if held.is_cpu else copy.pin_memory()


@triton.jit
def _tile(pairs: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The tile's rows, their pairs, and for the first row of each pair, its turn; else -1."""
    places = tl.arange(0, _ROWS)
    ours = tl.program_id(0).to(tl.int64) * _ROWS + places
    theirs = tl.load(pairs + ours, ours < rows, -1).to(tl.int32)
    firsts = tl.min(tl.where(theirs[:, None] == theirs[None, :], places[None, :], _ROWS), 1)
    leads = (firsts == places) & (theirs >= 0)
    return ours, theirs, tl.where(leads, tl.cumsum(leads.to(tl.int32), 0) - 1, -1)


@triton.jit(do_not_specialize=["rows", "fan"], do_not_specialize_on_alignment=["pairs"])
def shrink(
    x: tl.tensor,
    a: tl.tensor,
    inner: tl.tensor,
    pairs: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    fan: tl.tensor,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    RANK: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A team of one part's ranks for a tile, over one split of the inputs."""
    split = tl.program_id(1) % SPLITS
    part = tl.program_id(1) // SPLITS % PARTS
    first_rank = tl.program_id(1) // (SPLITS * PARTS) * _TEAM
    team = first_rank + tl.arange(0, _TEAM)[None, :]
    ours, theirs, turns = _tile(pairs, rows)
    depth = tl.arange(0, DEPTH)
    left = x + (ours // fan * INPUTS)[:, None] + depth[None, :]
    target = inner + (((ours * PARTS + part) * SPLITS + split) * RANK)[:, None] + team
    steps = tl.cdiv(INPUTS, DEPTH)
    for turn in range(tl.program_id(2), tl.max(turns) + 1, tl.num_programs(2)):
        pair = tl.max(tl.where(turns == turn, theirs, 0))
        rank = tl.load(ranks + pair * PARTS + part)
        if first_rank < rank:
            live = (theirs == pair)[:, None]
            right = a + ((pair.to(tl.int64) * PARTS + part) * RANK + team) * INPUTS + depth[:, None]
            total = tl.zeros([_ROWS, _TEAM], tl.float32)
            for step in range(steps * split // SPLITS, steps * (split + 1) // SPLITS):
                in_row = (step * DEPTH + depth < INPUTS) | (INPUTS % DEPTH == 0)
                given = tl.load(left + step * DEPTH, live & in_row[None, :], 0.0)
                factor = tl.load(right + step * DEPTH, in_row[:, None] & (team < rank), 0.0)
                total = tl.dot(given.to(factor.dtype), factor, total, input_precision="ieee")
            tl.store(target, total, live & (team < rank))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["pairs"])
def expand(
    inner: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    RANK: tl.constexpr,
    EDGES: tl.constexpr,
    SIDE_EDGES: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """SIDE outputs of one part for a tile. The edges are the parts', in outputs and in programs."""
    OUTPUTS: tl.constexpr = EDGES[PARTS]
    side = tl.program_id(1)
    part = tl.full([], 0, tl.int32)
    first = side * SIDE
    end = tl.full([], EDGES[1], tl.int32)
    for later in tl.static_range(1, PARTS):
        is_reached = side >= SIDE_EDGES[later]
        part = tl.where(is_reached, later, part)
        first = tl.where(is_reached, EDGES[later] + (side - SIDE_EDGES[later]) * SIDE, first)
        end = tl.where(is_reached, EDGES[later + 1], end)
    columns = first + tl.arange(0, SIDE)[None, :]
    inside = columns < end
    ours, theirs, turns = _tile(pairs, rows)
    source = inner + ((ours * PARTS + part) * SPLITS * RANK)[:, None]
    target = out + (ours * OUTPUTS)[:, None] + columns
    for turn in range(tl.program_id(2), tl.max(turns) + 1, tl.num_programs(2)):
        pair = tl.max(tl.where(turns == turn, theirs, 0))
        rank = tl.load(ranks + pair * PARTS + part)
        if rank > 0:
            live = (theirs == pair)[:, None]
            total = tl.zeros([_ROWS, SIDE], tl.float32)
            for first_rank in tl.range(0, rank, _TEAM, num_stages=1):
                team = first_rank + tl.arange(0, _TEAM)
                used = team < rank
                thin = tl.zeros([_ROWS, _TEAM], tl.float32)
                for split in tl.static_range(SPLITS):
                    thin += tl.load(source + split * RANK + team, live & used[None, :], 0.0)
                starts = b + ((pair.to(tl.int64) * RANK + team) * OUTPUTS)[:, None]
                factor = tl.load(starts + columns, used[:, None] & inside, 0.0)
                total = tl.dot(thin.to(factor.dtype), factor, total, input_precision="ieee")
            before = tl.load(target, live & inside, 0.0).to(tl.float32)
            tl.store(target, before + total, live & inside)
