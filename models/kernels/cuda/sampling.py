"""`Ops.penalise` and `Ops.sample` for CUDA.

Launches depend on the count of rows alone. A row whose slot does not ask for a stage leaves it at
once, so one graph serves rows of all settings.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hocket.models.kernels.cuda.cuts import find_floors
from hocket.models.kernels.cuda.slot_settings import (
    FREQUENCY,
    KEY0,
    KEY1,
    NOISY,
    OWN_START,
    PRESENCE,
    PROMPT_LEN,
    REPETITION,
    TEMPERATURE,
    real,
    settings_of,
    whole,
)
from hocket.models.kernels.sampling import Draws

_VOCAB_BLOCK = 2048
_TOKEN_BLOCK = tl.constexpr(2048)


def penalise(logits: Tensor, draws: Draws, tokens: Tensor) -> None:
    rows, width = logits.shape
    counters = tokens.new_empty(rows, draws.vocab)
    penalise_row[(rows,)](
        draws.settings,
        draws.slots,
        draws.positions,
        tokens,
        logits,
        counters,
        LENGTH=tokens.shape[1],
        WIDTH=width,
        VOCAB=draws.vocab,
        num_warps=16,
        enable_fp_fusion=False,  # Every device rounds each product.
    )


def sample(logits: Tensor, draws: Draws, cuts: bool, keeps: bool) -> Tensor:
    rows, width = logits.shape
    blocks = triton.cdiv(draws.vocab, _VOCAB_BLOCK)
    scores = logits.new_empty(rows, blocks)
    tokens = logits.new_empty(rows, blocks, dtype=torch.int64)
    floors = find_floors(logits, draws) if cuts else scores  # which is then not read
    gumbel_max[rows, blocks](
        draws.settings,
        draws.slots,
        draws.positions,
        logits,
        floors,
        scores,
        tokens,
        int(cuts),
        int(keeps),
        WIDTH=width,
        VOCAB=draws.vocab,
        BLOCK=_VOCAB_BLOCK,
    )
    return tokens.gather(1, scores.argmax(1, keepdim=True)).squeeze(1)


@triton.jit
def _seen(tokens: tl.tensor, first: tl.tensor, length: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """A block of positions, their tokens, and which of those have logits."""
    positions = first + tl.arange(0, _TOKEN_BLOCK)
    ids = tl.load(tokens + positions, positions < length, -1)
    return positions, ids, (ids >= 0) & (ids < VOCAB)


@triton.jit
def penalise_row(
    settings: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    logits: tl.tensor,
    counters: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    """Only the counters and logits of the row's own tokens are touched.

    A counter is one more than its token's count in the reply. Whichever occurrence empties it
    changes the logit.
    """
    row = tl.program_id(0).to(tl.int64)
    own = settings_of(settings, slots, row)
    presence = real(own, PRESENCE)
    frequency = real(own, FREQUENCY)
    repetition = real(own, REPETITION)
    if (presence == 0) & (frequency == 0) & (repetition == 1):
        return
    tokens += tl.load(slots + row) * LENGTH
    logits += row * WIDTH
    counters += row * VOCAB
    length = tl.load(lengths + row)
    reply_start = whole(own, PROMPT_LEN)
    start = tl.where(repetition == 1, reply_start, whole(own, OWN_START))
    for first in range(start, length, _TOKEN_BLOCK):
        _, ids, live = _seen(tokens, first, length, VOCAB)
        tl.store(counters + ids, 1, live)
    tl.debug_barrier()
    for first in range(reply_start, length, _TOKEN_BLOCK):
        _, ids, live = _seen(tokens, first, length, VOCAB)
        tl.atomic_add(counters + ids, 1, live, sem="relaxed")
    tl.debug_barrier()
    for first in range(start, length, _TOKEN_BLOCK):
        _, ids, live = _seen(tokens, first, length, VOCAB)
        counter = tl.atomic_xchg(counters + ids, 0, live, sem="relaxed")
        changes = live & (counter > 0)
        count = (counter - 1).to(tl.float32)
        logit = tl.load(logits + ids, changes, 0.0)
        logit = tl.where(logit > 0, tl.div_rn(logit, repetition), logit * repetition)
        logit = logit - frequency * count - tl.where(count > 0, presence, 0.0)
        tl.store(logits + ids, logit, changes)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _noise(own: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    a = _mix(whole(own, KEY0).to(tl.uint32) + _mix(position.to(tl.uint32)))
    b = _mix(whole(own, KEY1).to(tl.uint32) ^ a)
    bits = _mix(_mix(ids.to(tl.uint32) ^ a) + b) >> 9
    return -tl.log(-tl.log((bits.to(tl.float32) + 0.5) * (1.0 / 8388608.0)))


@triton.jit(do_not_specialize=["cuts", "keeps"])
def gumbel_max(
    settings: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    logits: tl.tensor,
    floors: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    cuts: tl.tensor,
    keeps: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The best noisy score, and its token, in one block of one row."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    own = settings_of(settings, slots, row)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(logits + row * WIDTH + ids, ids < VOCAB, float("-inf"))
    temperature = real(own, TEMPERATURE)
    if temperature != 1:
        score = tl.div_rn(score, temperature)
    noisy = whole(own, NOISY) != 0
    if cuts != 0:
        score = tl.where(score < tl.load(floors + row), float("-inf"), score)
        noisy &= tl.max(score) > float("-inf")
    if keeps != 0:
        tl.store(logits + row * WIDTH + ids, score, ids < VOCAB)
    if noisy:
        score += _noise(own, tl.load(positions + row), ids)
    best, index = tl.max(score, 0, return_indices=True)
    place = row * tl.num_programs(1) + block
    tl.store(scores + place, best)
    # Even a row of NaNs must give a real token: it indexes the embedding next.
    tl.store(tokens + place, tl.minimum(block * BLOCK + index, VOCAB - 1))
