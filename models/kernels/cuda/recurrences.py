"""`Recurrences` for CUDA. Runs are found on the device, so a captured graph fits any step.

Sizes in capitals are fixed for a model. A tile's side is the power of two that covers its size.
"""

import triton
import triton.language as tl
from torch import Tensor

from hocket.models.batch import Batch
from hocket.models.kernels.cuda.cards import rounding

_SEARCHED_ROWS = 256
_WARP_VALUES = 1024  # of state: 32 registers of each thread
_CHANNELS = 512  # that a program convolves


class CudaRecurrences:
    """A run is taken a row at a time, with its state in fp32, so it may be cut anywhere."""

    def __init__(self, batch_invariant: bool) -> None:
        self._rounding = rounding(batch_invariant)

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        silu: bool,
        batch: Batch,
        cache: int,
        held: Tensor | None = None,
    ) -> Tensor:
        rows, columns = x.shape
        channels = columns if held is None else len(held)
        width = weight.shape[1]
        pool = batch.caches[cache].pool
        table = batch.caches[cache].table
        ring = table.shape[1]
        x = _dense_rows(x)
        out = x.new_empty(x.shape) if channels == columns else x.new_zeros(x.shape)
        shape = {"CHANNELS": channels, "KEPT": width - 1, "RING": ring}
        sequences = (pool, table, batch.slots, batch.positions)
        convolve_rows[(rows, triton.cdiv(channels, _CHANNELS))](
            x, x.stride(0), held, weight.contiguous(), None if bias is None else bias.contiguous(),
            out, *sequences, COLUMNS=columns, SILU=silu, BLOCK=_CHANNELS, **shape,
        )  # fmt: skip
        # A launch of its own, since the rows above read the block that this may overwrite.
        runs = _runs(batch)
        ring_side = triton.next_power_of_2(ring)
        kept_side = triton.next_power_of_2(max(width - 1, 1))
        block = max(_WARP_VALUES // (ring_side * kept_side), 1)
        keep_inputs[(len(runs), triton.cdiv(channels, block))](
            x, x.stride(0), held, runs, *sequences,
            RING_SIDE=ring_side, KEPT_SIDE=kept_side, BLOCK=block, **shape,
        )  # fmt: skip
        return out

    def scan(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decay: Tensor,
        beta: Tensor | None,
        batch: Batch,
        cache: int,
    ) -> Tensor:
        _, groups, key_dim = keys.shape
        _, heads, value_dim = values.shape
        table = batch.caches[cache].table
        queries = _dense_rows(queries)
        keys = _dense_rows(keys)
        values = _dense_rows(values)
        out = values.new_empty(values.shape)
        runs = _runs(batch)
        lanes = triton.next_power_of_2(key_dim)
        columns = heads // groups * value_dim
        block = min(max(_WARP_VALUES // lanes, 1), triton.next_power_of_2(columns))
        scan_runs[(len(runs), groups, triton.cdiv(columns, block))](
            queries, queries.stride(0), keys, keys.stride(0), values, values.stride(0),
            log_decay.contiguous(), None if beta is None else beta.contiguous(), out,
            runs, batch.caches[cache].pool, table, batch.slots, batch.positions,
            batch.padding_slot,
            HEADS=heads, COLUMNS=columns, KEY_DIM=key_dim, VALUE_DIM=value_dim,
            DECAYS=log_decay.shape[2:].numel(), RING=table.shape[1], LANES=lanes, BLOCK=block,
            num_warps=1, **self._rounding,
        )  # fmt: skip
        return out


def _dense_rows(tensor: Tensor) -> Tensor:
    """Rows may lie apart, as those of a projection's parts do, and then need no copy."""
    return tensor if tensor[0].is_contiguous() else tensor.contiguous()


def _runs(batch: Batch) -> Tensor:
    """[singles + tiles, 2]: the first row of each, and the length of the run that starts there."""
    if _runs not in batch.memo:
        singles = len(batch.singles)
        found = batch.slots.new_empty(singles + len(batch.tiles), 2)
        find_runs[(len(found),)](
            batch.singles, batch.tiles, batch.slots, batch.positions, found,
            singles, len(batch.slots), BLOCK=_SEARCHED_ROWS,
        )  # fmt: skip
        batch.memo[_runs] = found
    runs: Tensor = batch.memo[_runs]
    return runs


@triton.jit
def _same_run(
    slots: tl.tensor, positions: tl.tensor, row: tl.tensor, others: tl.tensor, exist: tl.tensor
) -> tl.tensor:
    same_slot = tl.load(slots + others, exist, -1) == tl.load(slots + row)
    distance = tl.load(positions + others, exist, 0) - tl.load(positions + row)
    return same_slot & (distance == others - row)


@triton.jit(do_not_specialize=["num_singles", "num_rows"])
def find_runs(
    singles: tl.tensor,
    tiles: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    runs: tl.tensor,
    num_singles: tl.tensor,
    num_rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A single or a tile that is unused, or that continues a run, gets a length of 0."""
    index = tl.program_id(0)
    if index < num_singles:
        first = tl.load(singles + index)
        is_used = first >= 0
    else:
        first = tl.load(tiles + 2 * (index - num_singles))
        is_used = tl.load(tiles + 2 * (index - num_singles) + 1) > 0
    first = tl.maximum(first, 0)
    stop = first
    searching = is_used & (_same_run(slots, positions, first, first - 1, first > 0) == 0)
    while searching:
        rows = stop + tl.arange(0, BLOCK)
        inside = _same_run(slots, positions, first, rows, rows < num_rows)
        count = tl.min(tl.where(inside, BLOCK, tl.arange(0, BLOCK)))
        stop += count
        searching = count == BLOCK
    tl.store(runs + 2 * index, first)
    tl.store(runs + 2 * index + 1, stop - first)


@triton.jit
def _block(table: tl.tensor, slot: tl.tensor, tokens: tl.tensor, RING: tl.constexpr) -> tl.tensor:
    """Where the state after so many tokens lies."""
    return tl.load(table + slot * RING + tokens % RING).to(tl.int64)


@triton.jit
def _columns(held: tl.tensor, channels: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """Where the state's channels lie in the input."""
    if held is not None:
        channels = tl.load(held + channels, channels < CHANNELS, 0).to(tl.int32)
    return channels


@triton.jit
def convolve_rows(
    x: tl.tensor,
    X_STRIDE: tl.constexpr,
    held: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
    RING: tl.constexpr,
    COLUMNS: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    columns = _columns(held, channels, CHANNELS)
    earlier = 0  # rows of its run that this one sees
    for lag in tl.static_range(1, KEPT + 1):
        earlier += _same_run(slots, positions, row, row - lag, row >= lag).to(tl.int32)
    start = tl.load(positions + row) - earlier
    state = pool + (_block(table, tl.load(slots + row), start, RING) * CHANNELS + channels) * KEPT

    total = tl.zeros([BLOCK], tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    for tap in tl.static_range(KEPT + 1):
        in_run = KEPT - tap <= earlier
        in_state = (KEPT - tap > earlier) & (start > 0)
        inputs = tl.load(x + (row - KEPT + tap) * X_STRIDE + columns, inside & in_run, 0.0)
        inputs = inputs.to(tl.float32) + tl.load(state + earlier + tap, inside & in_state, 0.0)
        total += inputs * tl.load(weight + columns * (KEPT + 1) + tap, inside, 0.0).to(tl.float32)
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(out + row * COLUMNS + columns, total, inside)


@triton.jit
def keep_inputs(
    x: tl.tensor,
    X_STRIDE: tl.constexpr,
    held: tl.tensor,
    runs: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
    RING: tl.constexpr,
    RING_SIDE: tl.constexpr,
    KEPT_SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write a convolution's state after each of a run's last rows: [ring, channels, kept]."""
    first = tl.load(runs + 2 * tl.program_id(0))
    length = tl.load(runs + 2 * tl.program_id(0) + 1)
    if length == 0:
        return
    slot = tl.load(slots + first)
    start = tl.load(positions + first)
    back = tl.arange(0, RING_SIDE)[:, None, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :, None]
    columns = _columns(held, channels, CHANNELS)
    taps = tl.arange(0, KEPT_SIDE)[None, None, :]
    inside = (back < RING) & (back < length) & (channels < CHANNELS) & (taps < KEPT)
    done = tl.maximum(length - back, 0)  # rows of the run that each state has seen
    source = done - KEPT + taps  # negative before the run

    old = pool + (_block(table, slot, start, RING) * CHANNELS + channels) * KEPT
    inputs = tl.load(x + (first + source) * X_STRIDE + columns, inside & (source >= 0), 0.0)
    in_state = (source < 0) & (start > 0)
    inputs = inputs.to(tl.float32) + tl.load(old + KEPT + source, inside & in_state, 0.0)
    tl.debug_barrier()  # Another thread may overwrite what this one reads.
    new = pool + (_block(table, slot, start + done, RING) * CHANNELS + channels) * KEPT
    tl.store(new + taps, inputs, inside)


@triton.jit(do_not_specialize=["padding_slot"])
def scan_runs(
    queries: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    keys: tl.tensor,
    KEY_STRIDE: tl.constexpr,
    values: tl.tensor,
    VALUE_STRIDE: tl.constexpr,
    log_decay: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    padding_slot: tl.tensor,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DECAYS: tl.constexpr,
    RING: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A column is one value of one head, and a group has COLUMNS. Their states are independent.

    A program takes BLOCK of them through one run, with their state [BLOCK, LANES] in registers.
    """
    first = tl.load(runs + 2 * tl.program_id(0))
    length = tl.load(runs + 2 * tl.program_id(0) + 1)
    if length == 0:
        return
    slot = tl.load(slots + first)
    start = tl.load(positions + first)
    group = tl.program_id(1)
    lanes = tl.arange(0, LANES)[None, :]
    in_key = lanes < KEY_DIM
    in_group = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[:, None] < COLUMNS
    first_column = group * COLUMNS + tl.program_id(2) * BLOCK
    columns = first_column + tl.arange(0, BLOCK)[:, None]
    if VALUE_DIM % BLOCK == 0:  # All are one head's, and share its decay.
        heads = first_column // VALUE_DIM + tl.zeros([1, 1], tl.int32)
    else:
        heads = tl.minimum(columns // VALUE_DIM, HEADS - 1)

    queries += group * KEY_DIM + lanes
    keys += group * KEY_DIM + lanes
    values += columns
    log_decay += heads * DECAYS
    if DECAYS > 1:
        log_decay += tl.minimum(lanes, KEY_DIM - 1)
    pool += columns * KEY_DIM + lanes
    block_size: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    in_state = in_group & in_key
    source = pool + _block(table, slot, start, RING) * block_size
    state = tl.load(source, in_state & (start > 0), 0.0)

    # Each row's inputs are loaded during the row before, which hides the memory's latency.
    next_query = tl.load(queries + first * QUERY_STRIDE, in_key, 0.0)
    next_key = tl.load(keys + first * KEY_STRIDE, in_key, 0.0)
    next_value = tl.load(values + first * VALUE_STRIDE, in_group, 0.0)
    next_log_decay = tl.load(log_decay + first * HEADS * DECAYS)
    if beta is not None:
        next_beta = tl.load(beta + first * HEADS + heads)
    for done in range(1, length + 1):
        query = next_query.to(tl.float32)
        key = next_key.to(tl.float32)
        value = next_value.to(tl.float32)
        state *= tl.exp(next_log_decay.to(tl.float32))
        following = first + tl.minimum(done, length - 1)
        next_query = tl.load(queries + following * QUERY_STRIDE, in_key, 0.0)
        next_key = tl.load(keys + following * KEY_STRIDE, in_key, 0.0)
        next_value = tl.load(values + following * VALUE_STRIDE, in_group, 0.0)
        next_log_decay = tl.load(log_decay + following * HEADS * DECAYS)
        if beta is not None:
            strength = next_beta.to(tl.float32)
            next_beta = tl.load(beta + following * HEADS + heads)
            value = strength * (value - tl.sum(state * key, 1, keep_dims=True))
        state += value * key
        result = tl.sum(state * query, 1, keep_dims=True)
        tl.store(out + (first + done - 1) * HEADS * VALUE_DIM + columns, result, in_group)
        if (done > length - RING) & (slot != padding_slot):
            tl.store(pool + _block(table, slot, start + done, RING) * block_size, state, in_state)
