"""Sums along rows, in an order that only their width decides.

torch chooses its order by the count of rows, and by where each row begins in memory. These kernels
are compiled once for all alignments, since Triton would deal a row out to its threads by that too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_VALUES = 4096  # that a program reads at a time
_NARROW_BLOCK = 128
_WARPS = 8


def row_sums(x: Tensor) -> Tensor:
    """[rows, width] of any strides -> [rows] in fp32"""
    rows, width = x.shape
    if not x.numel():
        return x.new_zeros(rows, dtype=torch.float32)
    out = x.new_empty(rows, dtype=torch.float32)
    block = _NARROW_BLOCK if width <= _VALUES // 4 else _VALUES
    height = _VALUES // block
    grid = (triton.cdiv(rows, height),)
    sum_rows[grid](x.contiguous(), out, rows, width, height, block, num_warps=_WARPS)
    return out


def log_softmax(logits: Tensor) -> Tensor:
    """fp32 [rows, vocab] of any strides -> the same shape"""
    rows, vocab = logits.shape
    out = logits.new_empty(rows, vocab)
    if out.numel():
        normalise_logits[(rows,)](logits.contiguous(), out, vocab, _VALUES, num_warps=_WARPS)
    return out


@triton.jit(do_not_specialize=["rows", "width"], do_not_specialize_on_alignment=["x"])
def sum_rows(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    ours = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = ours < rows
    totals = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        inside = live[:, None] & (columns < width)
        totals += tl.load(x + ours[:, None] * width + columns, inside, 0.0).to(tl.float32)
    tl.store(out + ours, tl.sum(totals, 1), live)


@triton.jit
def _logits(row: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + ids, ids < VOCAB, float("-inf"))


@triton.jit(do_not_specialize_on_alignment=["logits"])
def normalise_logits(
    logits: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One row's log-softmax."""
    start = tl.program_id(0).to(tl.int64) * VOCAB
    ids = tl.arange(0, BLOCK)
    tops = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        tops = tl.maximum(tops, _logits(logits + start, first + ids, VOCAB))
    top = tl.max(tops)
    totals = tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCAB, BLOCK):
        totals += tl.exp(_logits(logits + start, first + ids, VOCAB) - top)
    log_total = tl.log(tl.sum(totals))
    for first in range(0, VOCAB, BLOCK):
        logprobs = _logits(logits + start, first + ids, VOCAB) - top - log_total
        tl.store(out + start + first + ids, logprobs, first + ids < VOCAB)
