"""Triton kernels that choose each row's experts, and sort the pairs by expert.

Of tied experts or groups, the earlier win. A row of NaNs still gets real and distinct experts.
"""

import triton
import triton.language as tl

from hocket.models.kernels.cuda.arrivals import is_last_to_arrive

_LOWEST = tl.constexpr(-(1 << 31))  # below the key of every float


@triton.jit
def _lanes(EXPERTS: tl.constexpr, GROUPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The experts by group, [groups, size] in powers of two, and which of them are real."""
    SIZE: tl.constexpr = EXPERTS // GROUPS
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    members = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    return groups * SIZE + members, (groups < GROUPS) & (members < SIZE)


@triton.jit
def _in_best_groups(candidates: tl.tensor, experts: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """-inf outside the best COUNT groups."""
    best = tl.max(candidates, 1, keep_dims=True)
    leaders = tl.min(tl.where(candidates == best, experts, 1 << 30), 1, keep_dims=True)
    second = tl.max(tl.where(experts == leaders, float("-inf"), candidates), 1, keep_dims=True)
    ours = best + second
    theirs = ours.trans()
    groups = tl.arange(0, ours.shape[0])
    wins = (theirs > ours) | ((theirs == ours) & (groups[None, :] < groups[:, None]))
    return tl.where(tl.sum(wins.to(tl.int32), 1, keep_dims=True) < COUNT, candidates, float("-inf"))


@triton.jit
def _choose(
    logits: tl.tensor,
    correction: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    ROUTING: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """For the program's row. Other programs may just have written its logits."""
    row = tl.program_id(0).to(tl.int64)
    GROUPS: tl.constexpr = ROUTING.groups if ROUTING.top_groups < ROUTING.groups else 1
    experts, real = _lanes(EXPERTS, GROUPS)
    given = tl.load(logits + row * EXPERTS + experts, real, float("-inf"), cache_modifier=".cg")
    given = given.to(tl.float32)
    if ROUTING.sigmoid:
        scores = tl.sigmoid(given)
    else:
        scores = tl.exp(given - tl.max(given))
        scores /= tl.sum(scores)
    candidates = scores
    if correction is not None:
        candidates += tl.load(correction + experts, real, 0.0).to(tl.float32)
    candidates = tl.where(real & (candidates == candidates), candidates, float("-inf"))
    if GROUPS > 1:
        candidates = _in_best_groups(candidates, experts, ROUTING.top_groups)

    # Integers in the floats' order: a warp finds the largest in one instruction.
    bits = candidates.to(tl.int32, bitcast=True)
    keys = tl.where(real, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), _LOWEST)
    turns = tl.full(keys.shape, -1, tl.int32)
    for turn in range(ROUTING.top_k):
        taken = real & (experts == tl.min(tl.where(keys == tl.max(keys), experts, EXPERTS)))
        turns = tl.where(taken, turn, turns)
        keys = tl.where(taken, _LOWEST, keys)
    if ROUTING.normalise:
        scores /= tl.sum(tl.where(turns >= 0, scores, 0.0)) + 1e-20
    scores *= ROUTING.scale
    if scales is not None:
        scores *= tl.load(scales + experts, real, 0.0).to(tl.float32)
    places = row * ROUTING.top_k + turns
    tl.store(chosen + places, experts, turns >= 0)
    tl.store(shares + places, scores, turns >= 0)


@triton.jit
def choose_experts(
    logits: tl.tensor,
    correction: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    ROUTING: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """logits: [rows, EXPERTS]; chosen and shares: [rows, top_k]"""
    _choose(logits, correction, scales, chosen, shares, ROUTING, EXPERTS)


@triton.jit
def route_rows(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    logits: tl.tensor,
    arrivals: tl.tensor,
    correction: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    ROUTING: tl.constexpr,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TEAM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One row's logits for a TEAM of experts. The row's last program then chooses."""
    row = tl.program_id(0)
    team = tl.program_id(1) * TEAM + tl.arange(0, TEAM)
    real = team < EXPERTS
    terms = tl.zeros([TEAM, DEPTH], tl.float32)
    for first in tl.static_range(0, INPUTS, DEPTH):
        depth = first + tl.arange(0, DEPTH)[None, :]
        given = tl.load(x + row * INPUTS + depth, depth < INPUTS, 0.0).to(weight.dtype.element_ty)
        weights = tl.load(
            weight + team[:, None] * INPUTS + depth, real[:, None] & (depth < INPUTS), 0.0
        )
        terms += given.to(tl.float32) * weights.to(tl.float32)
    total = tl.sum(terms, 1)
    if bias is not None:
        total += tl.load(bias + team, real, 0.0).to(tl.float32)
    tl.store(logits + row * EXPERTS + team, total, real)
    if is_last_to_arrive(arrivals + row, tl.num_programs(1)):
        _choose(logits, correction, None, chosen, shares, ROUTING, EXPERTS)


@triton.jit
def _local(chosen: tl.tensor, ours: tl.tensor, pairs: tl.tensor, first: tl.tensor) -> tl.tensor:
    """These pairs' experts from the `first`. After the held come all others, then padding."""
    held = tl.num_programs(0) - 1
    local = tl.load(chosen + ours, ours < pairs, 0).to(tl.int32) - first
    local = tl.where((local >= 0) & (local < held), local, held)
    return tl.where(ours < pairs, local, held + 1)


@triton.jit(do_not_specialize=["pairs", "first"], do_not_specialize_on_alignment=["adapters"])
def sort_pairs(
    chosen: tl.tensor,
    adapters: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    factors: tl.tensor,
    pairs: tl.tensor,
    first: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills the fields of `Pairs`. Each held expert has a program, and all the others the last.

    A program counts the pairs that go before its own, so none waits for another.
    """
    expert = tl.program_id(0)
    held = tl.num_programs(0) - 1
    earlier = tl.zeros([BLOCK], tl.int32)
    for start in range(0, pairs, BLOCK):
        earlier += (_local(chosen, start + tl.arange(0, BLOCK), pairs, first) < expert).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(bounds + expert, place)
    for start in range(0, pairs, BLOCK):
        ours = start + tl.arange(0, BLOCK)
        is_ours = _local(chosen, ours, pairs, first) == expert
        found = is_ours.to(tl.int32)
        tl.store(order + place + tl.cumsum(found, 0) - 1, ours, is_ours)
        place += tl.sum(found)
        if adapters is not None:
            places = tl.load(adapters + ours // TOP_K, is_ours & (expert < held), -1)
            tl.store(factors + ours, tl.where(places >= 0, places * held + expert, -1), is_ours)
