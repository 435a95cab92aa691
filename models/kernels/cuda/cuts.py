"""Top-k, top-p and min-p on CUDA: the lowest logit that each row may sample, found with no sort.

A token weighs 1 under top-k, and else its probability. The floor is the highest logit that tokens
of the wanted weight reach. A row's programs each weigh a block of it against 8 falling pivots, and
twice more against 8 between the two that hold the floor. They collect the few logits between the
last two, and one program bisects those. So a block is read at most five times, and only twice if
all of it lies well below the floor.

No bit depends on other rows or on timing: sums of floats have an order that only the vocabulary
decides, and the collected logits, which come in any order, are summed as integers.
A temperature keeps the logits' order, so only the weights and the result are divided by it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hocket.models.kernels.cuda.slot_settings import (
    LOG_MIN_P,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    real,
    settings_of,
)
from hocket.models.kernels.sampling import Draws

_BLOCK = tl.constexpr(4096)
_PIVOTS = tl.constexpr(8)  # More would take longer to weigh than the block takes to read.
_ROUNDS = 3
_BISECTED = tl.constexpr(4096)  # logits at a time
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_REACH = tl.constexpr(64.0)  # below the top. All that lies further down shares the last interval.
_FAR = tl.constexpr(1e30)  # stands for an infinite distance, whose product with 0 is NaN
_WHOLE = tl.constexpr(2.0**40)  # a weight of 1, as an integer
_BISECTING = {"num_warps": 16, "maxnreg": 128}

# A row's search: its best logit and its worst within reach, the weight that it wants, and how
# much of that the logits at or above its first pivot have.
_TOP = tl.constexpr(0)
_BOTTOM = tl.constexpr(1)
_WANTED = tl.constexpr(2)
_ABOVE = tl.constexpr(3)
_SEARCH = tl.constexpr(4)


def find_floors(logits: Tensor, draws: Draws) -> Tensor:
    """[rows], for logits that are divided by their temperatures; -inf for a row with no cut."""
    rows, width = logits.shape
    blocks = triton.cdiv(draws.vocab, _BLOCK.value)
    tops = logits.new_empty(rows, blocks)
    bottoms = logits.new_empty(rows, blocks)
    searches = logits.new_empty(rows, _SEARCH.value)
    pivots = logits.new_empty(rows, _PIVOTS.value)
    sums = logits.new_empty(rows, blocks, _PIVOTS.value)
    collected = logits.new_empty(rows, draws.vocab)
    counts = logits.new_empty(rows, dtype=torch.int32)
    floors = logits.new_empty(rows)

    table = draws.settings, draws.slots
    by_block = {"WIDTH": width, "VOCAB": draws.vocab}
    by_row = {"BLOCKS": blocks, "LANES": triton.next_power_of_2(blocks), "num_warps": 1}
    bound_blocks[rows, blocks](*table, logits, tops, bottoms, **by_block)
    begin_search[(rows,)](*table, tops, bottoms, searches, pivots, counts, **by_row)
    for done in range(_ROUNDS):
        weigh_blocks[rows, blocks](*table, logits, tops, searches, pivots, sums, **by_block)
        narrow_search[(rows,)](*table, sums, searches, pivots, FIRST=not done, **by_row)
    collect_logits[rows, blocks](*table, logits, tops, pivots, collected, counts, **by_block)
    finish_search[(rows,)](
        *table, collected, counts, searches, pivots, floors, VOCAB=draws.vocab, **_BISECTING
    )
    return floors


@triton.jit
def _searches(own: tl.tensor) -> tl.tensor:
    return (real(own, TOP_K) > 0) | (real(own, TOP_P) < 1)


@triton.jit
def _cuts(own: tl.tensor) -> tl.tensor:
    return _searches(own) | (real(own, LOG_MIN_P) > float("-inf"))


@triton.jit
def _sharpness(own: tl.tensor) -> tl.tensor:
    """A weight is exp((logit - top) * sharpness), so under top-k this is 0."""
    return tl.where(real(own, TOP_K) > 0, 0.0, 1.0 / real(own, TEMPERATURE))


@triton.jit
def _weights(logits: tl.tensor, top: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    return tl.exp(tl.maximum(logits - top, -_FAR) * sharpness)


@triton.jit
def _block(logits: tl.tensor, WIDTH: tl.constexpr, VOCAB: tl.constexpr) -> tl.tensor:
    """This program's logits."""
    ids = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    return tl.load(logits + tl.program_id(0).to(tl.int64) * WIDTH + ids, ids < VOCAB, float("-inf"))


@triton.jit
def _place() -> tl.tensor:
    """Of this program in [rows, blocks]."""
    return tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def _pivots(high: tl.tensor, low: tl.tensor, top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    """From `high` to `low`. Those between are spread evenly over where the logits are."""
    places = tl.arange(0, _PIVOTS)
    start = tl.minimum(high, top)
    stride = tl.maximum(start - tl.maximum(low, bottom), 0.0) / (_PIVOTS - 1)
    between = tl.maximum(start - places * stride, low)
    return tl.where(places == 0, high, tl.where(places == _PIVOTS - 1, low, between))


@triton.jit
def _pick(values: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, _PIVOTS) == place, values, 0.0))


@triton.jit
def bound_blocks(
    settings: tl.tensor,
    slots: tl.tensor,
    logits: tl.tensor,
    tops: tl.tensor,
    bottoms: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    """The best and the worst of a block's possible tokens."""
    if _cuts(settings_of(settings, slots, tl.program_id(0))):
        block = _block(logits, WIDTH, VOCAB)
        tl.store(tops + _place(), tl.max(block))
        tl.store(bottoms + _place(), tl.min(tl.where(block >= _LOWEST, block, float("inf"))))


@triton.jit
def begin_search(
    settings: tl.tensor,
    slots: tl.tensor,
    tops: tl.tensor,
    bottoms: tl.tensor,
    searches: tl.tensor,
    pivots: tl.tensor,
    counts: tl.tensor,
    BLOCKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if _cuts(settings_of(settings, slots, row)):
        blocks = tl.arange(0, LANES)
        top = tl.max(tl.load(tops + row * BLOCKS + blocks, blocks < BLOCKS, float("-inf")))
        bottom = tl.min(tl.load(bottoms + row * BLOCKS + blocks, blocks < BLOCKS, float("inf")))
        bottom = tl.maximum(bottom, top - _REACH)
        tl.store(searches + row * _SEARCH + _TOP, top)
        tl.store(searches + row * _SEARCH + _BOTTOM, bottom)
        spread = _pivots(float("inf"), _LOWEST, top, bottom)
        tl.store(pivots + row * _PIVOTS + tl.arange(0, _PIVOTS), spread)
        tl.store(counts + row, 0)


@triton.jit(do_not_specialize_on_alignment=["logits"])
def weigh_blocks(
    settings: tl.tensor,
    slots: tl.tensor,
    logits: tl.tensor,
    tops: tl.tensor,
    searches: tl.tensor,
    pivots: tl.tensor,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    """The weight of a block's logits that reach each pivot.

    Alignment would decide how they are dealt out to the threads, and so the order of the sums.
    """
    row = tl.program_id(0)
    own = settings_of(settings, slots, row)
    if _searches(own):
        places = tl.arange(0, _PIVOTS)
        pivots += row * _PIVOTS
        reached = tl.zeros([_PIVOTS], tl.float32)
        if tl.load(tops + _place()) >= tl.load(pivots + _PIVOTS - 1):
            block = _block(logits, WIDTH, VOCAB)
            weights = _weights(block, tl.load(searches + row * _SEARCH + _TOP), _sharpness(own))
            for place in range(_PIVOTS):  # All at once, they would not fit the registers.
                weight = tl.sum(tl.where(block >= tl.load(pivots + place), weights, 0.0))
                reached = tl.where(places == place, weight, reached)
        tl.store(sums + _place() * _PIVOTS + places, reached)


@triton.jit
def narrow_search(
    settings: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,
    searches: tl.tensor,
    pivots: tl.tensor,
    FIRST: tl.constexpr,
    BLOCKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Spreads a row's pivots anew, between the two that hold its floor."""
    row = tl.program_id(0)
    own = settings_of(settings, slots, row)
    if _searches(own):
        places = tl.arange(0, _PIVOTS)
        blocks = tl.arange(0, LANES)[:, None]
        search = searches + row * _SEARCH
        cells = sums + (row * BLOCKS + blocks) * _PIVOTS + places[None, :]
        reached = tl.sum(tl.load(cells, blocks < BLOCKS, 0.0), 0)
        if FIRST:  # Every possible token reaches the last pivot.
            top_k = real(own, TOP_K)
            wanted = tl.where(top_k > 0, top_k, real(own, TOP_P) * _pick(reached, _PIVOTS - 1))
            tl.store(search + _WANTED, wanted)
        else:
            wanted = tl.load(search + _WANTED)
        falls_short = (reached < wanted) & (places < _PIVOTS - 1)
        upper = tl.max(tl.where(falls_short, places, 0))
        old = tl.load(pivots + row * _PIVOTS + places)
        top = tl.load(search + _TOP)
        new = _pivots(_pick(old, upper), _pick(old, upper + 1), top, tl.load(search + _BOTTOM))
        tl.debug_barrier()  # Several threads read each pivot.
        tl.store(pivots + row * _PIVOTS + places, new)
        tl.store(search + _ABOVE, _pick(reached, upper))


@triton.jit
def _has_both(own: tl.tensor) -> tl.tensor:
    """Then top-p needs all the logits that top-k keeps, and they are all collected."""
    return (real(own, TOP_K) > 0) & (real(own, TOP_P) < 1)


@triton.jit
def collect_logits(
    settings: tl.tensor,
    slots: tl.tensor,
    logits: tl.tensor,
    tops: tl.tensor,
    pivots: tl.tensor,
    collected: tl.tensor,
    counts: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    """Appends those of a block that lie from the last pivot up to the first."""
    row = tl.program_id(0)
    own = settings_of(settings, slots, row)
    if not _searches(own):
        return
    low = tl.load(pivots + row * _PIVOTS + _PIVOTS - 1)
    if tl.load(tops + _place()) >= low:
        high = tl.where(_has_both(own), float("inf"), tl.load(pivots + row * _PIVOTS))
        block = _block(logits, WIDTH, VOCAB)
        taken = (block >= low) & (block < high)
        count = tl.sum(taken.to(tl.int32))
        if count > 0:
            start = row.to(tl.int64) * VOCAB + tl.atomic_add(counts + row, count, sem="relaxed")
            tl.store(collected + start + tl.cumsum(taken.to(tl.int32), 0) - 1, block, taken)


@triton.jit
def _part(
    logits: tl.tensor, count: tl.tensor, pivot: tl.tensor, top: tl.tensor, sharpness: tl.tensor
) -> tl.tensor:
    """The integer weight of those that reach `pivot`, the worst of them, and the others' best."""
    weights = tl.zeros([_BISECTED], tl.int64)
    worst = tl.full([_BISECTED], float("inf"), tl.float32)
    next_best = tl.full([_BISECTED], float("-inf"), tl.float32)
    for first in range(0, count, _BISECTED):
        places = first + tl.arange(0, _BISECTED)
        some = tl.load(logits + places, places < count, float("-inf"))
        reaches = some >= pivot
        weights += tl.where(reaches, _weights(some, top, sharpness) * _WHOLE, 0.0).to(tl.int64)
        worst = tl.minimum(worst, tl.where(reaches, some, float("inf")))
        next_best = tl.maximum(next_best, tl.where(reaches, float("-inf"), some))
    return tl.sum(weights), tl.min(worst), tl.max(next_best)


@triton.jit
def _bisect(
    logits: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    wanted: tl.tensor,
    top: tl.tensor,
    sharpness: tl.tensor,
) -> tl.tensor:
    """The highest floor from `low` to `high` that the `wanted` weight reaches, or else `low`.

    An end always moves to a logit beyond the middle, so ties end the search, and so do NaNs.
    """
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where((middle > low) & (middle < high), middle, high)
        weight, worst, next_best = _part(logits, count, middle, top, sharpness)
        if weight >= tl.maximum(wanted, 1):
            low = worst
        else:
            high = next_best
    return low


@triton.jit
def finish_search(
    settings: tl.tensor,
    slots: tl.tensor,
    collected: tl.tensor,
    counts: tl.tensor,
    searches: tl.tensor,
    pivots: tl.tensor,
    floors: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    own = settings_of(settings, slots, row)
    if not _cuts(own):
        tl.store(floors + row, float("-inf"))
        return
    search = searches + row * _SEARCH
    top = tl.load(search + _TOP)
    temperature = real(own, TEMPERATURE)
    floor = tl.div_rn(top, temperature) + real(own, LOG_MIN_P)
    if _searches(own):
        logits = collected + row.to(tl.int64) * VOCAB
        count = tl.load(counts + row)
        above = tl.where(_has_both(own), 0.0, tl.load(search + _ABOVE))
        wanted = ((tl.load(search + _WANTED) - above) * _WHOLE).to(tl.int64)
        low = tl.load(pivots + row * _PIVOTS + _PIVOTS - 1)
        high = tl.minimum(tl.load(pivots + row * _PIVOTS), top)
        low = _bisect(logits, count, low, high, wanted, top, _sharpness(own))
        if _has_both(own):
            kept, _, _ = _part(logits, count, low, top, 1.0 / temperature)
            wanted = (kept.to(tl.float32) * real(own, TOP_P)).to(tl.int64)
            low = _bisect(logits, count, low, top, wanted, top, 1.0 / temperature)
        floor = tl.maximum(floor, tl.div_rn(low, temperature))
    tl.store(floors + row, floor)
