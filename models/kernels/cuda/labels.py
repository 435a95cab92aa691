"""Triton kernels that score a context on its labels, and choose its best tokens.

pool: [pages, label heads, PAGE, DIM]; keys: [n, label heads, TABLE * PAGE], unsigned integers that
order as the scores do. Each kernel takes one label head of one of n rows. Both read only as
far as that row's context goes, and return at once if it needs no choice, or is padding (-1).
"""

import triton
import triton.language as tl

from hocket.models.kernels.cuda.attention import EVERY_TOKEN, first_visible, scores_in_pieces
from hocket.models.kernels.cuda.shares import shared_range, shared_row
from hocket.models.kernels.cuda.store import token_starts

_DIGIT_BITS = tl.constexpr(4)
_DIGITS = tl.constexpr(16)


@triton.jit
def _candidates(
    row: tl.tensor,
    prompt_lengths: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    COUNT: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
) -> tl.tensor:
    """The positions that a row sees, and whether it attends to them all."""
    position = tl.load(positions + row).to(tl.int32)
    start = first_visible(position, WINDOW, CHUNKED)
    takes_all = position - start < COUNT
    if prompt_lengths is not None:
        takes_all |= position < tl.load(prompt_lengths + tl.load(slots + row))
    return start, position + 1, takes_all


@triton.jit
def score_labels(
    queries: tl.tensor,
    gates: tl.tensor,
    keys: tl.tensor,
    shares: tl.tensor,
    prompt_lengths: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    COUNT: tl.constexpr,
    FIRST: tl.constexpr,
    LAST: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    TABLE: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    GROUP: tl.constexpr,
    TEAM: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One share of the context. A label head has GROUP queries, which go TEAM at a time."""
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    row, index = shared_row(shares)
    if row < 0:
        return
    begin, end, takes_all = _candidates(
        row, prompt_lengths, slots, positions, COUNT, WINDOW, CHUNKED
    )
    if takes_all:
        return
    start, stop = shared_range(shares, begin, end, BLOCK)
    pages = table + tl.load(slots + row) * TABLE
    keys += (index * heads + head) * (TABLE * PAGE)
    for first in range(start, stop, BLOCK):
        seen = first + tl.arange(0, BLOCK)
        stored = seen < stop
        labels = pool + token_starts(pages, seen, stored, head, heads, PAGE, DIM)[:, None]
        scores = tl.full([BLOCK], float("-inf") if gates is None else 0.0, tl.float32)
        for team in range(0, GROUP, TEAM):
            members = (team + tl.arange(0, TEAM))[:, None]
            live = members < GROUP
            ours = (row * heads + head) * GROUP + members
            products = scores_in_pieces(
                queries + ours * DIM, live, labels, stored[:, None], None, DIM, DEPTH
            )
            if gates is None:
                scores = tl.maximum(scores, tl.max(tl.where(live, products, float("-inf")), 0))
            else:
                scores += tl.sum(tl.load(gates + ours, live, 0.0) * tl.maximum(products, 0.0), 0)
        scores = tl.where((seen < begin + FIRST) | (seen >= end - LAST), float("inf"), scores)
        bits = scores.to(tl.int32, bitcast=True)
        tl.store(keys + seen, bits ^ (bits >> 31 | -(2**31)), stored)


@triton.jit
def choose_best(
    keys: tl.tensor,
    chosen: tl.tensor,
    rows: tl.tensor,
    prompt_lengths: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    COUNT: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finds the key in place COUNT a digit at a time, and lists the positions that reach it."""
    index = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + index)
    if row < 0:
        return
    item = index * tl.num_programs(1) + tl.program_id(1)
    keys += item * WIDTH
    chosen += item * COUNT
    start, stop, takes_all = _candidates(
        row, prompt_lengths, slots, positions, COUNT, WINDOW, CHUNKED
    )
    if takes_all:
        tl.store(chosen, EVERY_TOKEN)
        return
    digits = tl.arange(0, _DIGITS)
    least = tl.full([], 0, tl.uint32)  # the digits found so far
    ties = tl.full([], COUNT, tl.int32)  # how many are wanted of the keys that begin with those
    for place in range(32 // _DIGIT_BITS):
        shift = tl.full([], 32 - _DIGIT_BITS, tl.uint32) - (place * _DIGIT_BITS)
        counts = tl.zeros([_DIGITS], tl.int32)
        for first in range(start, stop, BLOCK):
            seen = first + tl.arange(0, BLOCK)
            top = tl.load(keys + seen, seen < stop, 0).to(tl.uint32, bitcast=True) >> shift
            tied = (seen < stop) & (top >> _DIGIT_BITS == least)
            counts += tl.histogram((top % _DIGITS).to(tl.int32), _DIGITS, tied)
        digit = tl.sum((tl.cumsum(counts, 0, reverse=True) >= ties).to(tl.int32)) - 1
        ties -= tl.sum(tl.where(digits > digit, counts, 0))
        least = least << _DIGIT_BITS | digit.to(tl.uint32)
    taken = tl.full([], 0, tl.int32)
    for first in range(start, stop, BLOCK):
        seen = first + tl.arange(0, BLOCK)
        key = tl.load(keys + seen, seen < stop, 0).to(tl.uint32, bitcast=True)
        tied = (seen < stop) & (key == least)
        wins = (key > least) | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= ties))
        tl.store(chosen + taken + tl.cumsum(wins.to(tl.int32), 0) - 1, seen, wins)
        ties -= tl.sum(tied.to(tl.int32))
        taken += tl.sum(wins.to(tl.int32))
