"""`Recurrences` for the CPU. A thread takes one head, or some channels, of one run at a time."""

import numba
import numpy as np
import torch
from numpy import float32, ndarray
from torch import Tensor

from hocket.models.batch import Batch
from hocket.models.kernels.cpu.arrays import as_array, as_tensor
from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.lanes import fused, recall, remember
from hocket.models.kernels.cpu.recording import buffer, launch
from hocket.models.kernels.cpu.rows import exp
from hocket.models.kernels.cpu.threads import claim, stretches

_CHANNELS = 512  # that a thread convolves at a time
_NO_BIAS = np.zeros(0, float32)
_NO_BETA = np.zeros((0, 0), float32)


class CpuRecurrences:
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
        if held is not None:
            bias = None if bias is None else bias[held]
            ours = self.convolve(x.index_select(1, held), weight[held], bias, silu, batch, cache)
            return ours.new_zeros(x.shape).index_copy_(1, held, ours)
        channels, width = weight.shape
        pool = as_array(batch.caches[cache].pool)
        out = buffer(*x.shape)
        launch(
            _convolve,
            _dense(x),
            _dense(weight),
            _NO_BIAS if bias is None else _dense(bias),
            silu,
            pool.reshape(len(pool), channels, width - 1),
            as_array(batch.caches[cache].table),
            as_array(batch.slots),
            as_array(batch.positions),
            torch.get_num_threads(),
            out,
        )
        return as_tensor(out)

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
        rows, heads, value_dim = values.shape
        pool = as_array(batch.caches[cache].pool)
        out = buffer(*values.shape)
        launch(
            _scan,
            _dense(queries),
            _dense(keys),
            _dense(values),
            _dense(log_decay).reshape(rows, heads, -1),
            _NO_BETA if beta is None else _dense(beta),
            pool.reshape(len(pool), heads, value_dim, keys.shape[2]),
            as_array(batch.caches[cache].table),
            as_array(batch.slots),
            as_array(batch.positions),
            torch.get_num_threads(),
            out,
        )
        return as_tensor(out)


def _dense(tensor: Tensor) -> ndarray:
    """One type and layout, so that each kernel compiles once and its loops vectorise."""
    return as_array(tensor.float())


@kernel(**JIT)
def _runs(slots: ndarray, positions: ndarray) -> ndarray:
    """[runs, 4]: the first row, the row after the last, the slot and the first position."""
    runs = np.empty((len(slots), 4), np.int64)
    count = 0
    for row in range(len(slots)):
        if not row or slots[row] != slots[row - 1] or positions[row] != positions[row - 1] + 1:
            runs[count, 0] = row
            runs[count, 2] = slots[row]
            runs[count, 3] = positions[row]
            count += 1
        runs[count - 1, 1] = row + 1
    return runs[:count]


@kernel(parallel=True, **JIT)
def _convolve(
    x: ndarray,
    weight: ndarray,
    bias: ndarray,
    silu: bool,
    pool: ndarray,
    table: ndarray,
    slots: ndarray,
    positions: ndarray,
    threads: int,
    out: ndarray,
) -> None:
    runs = _runs(slots, positions)
    taps = _transposed(weight)
    pieces = -(-len(weight) // _CHANNELS)
    cursors = stretches(len(runs) * pieces, threads)
    for thread in numba.prange(threads):
        before = np.empty((len(taps) - 1, _CHANNELS), float32)
        item = claim(cursors, thread)
        while item >= 0:
            run, piece = divmod(item, pieces)
            _convolve_run(x, taps, bias, silu, pool, table, runs[run], piece, before, out)
            item = claim(cursors, thread)


@kernel(**JIT)
def _transposed(weight: ndarray) -> ndarray:
    channels, width = weight.shape
    taps = np.empty((width, channels), float32)
    for tap in range(width):
        for channel in range(channels):
            taps[tap, channel] = weight[channel, tap]
    return taps


@kernel(**INNER)
def _convolve_run(
    x: ndarray,
    taps: ndarray,
    bias: ndarray,
    silu: bool,
    pool: ndarray,
    table: ndarray,
    run: ndarray,
    piece: int,
    before: ndarray,
    out: ndarray,
) -> None:
    """`before` is room for the inputs that precede the run, [width - 1, channels of a piece]."""
    first, stop, slot, start = run
    ring = table.shape[1]
    kept = len(before)
    low = piece * _CHANNELS
    high = low + _CHANNELS

    state = pool[table[slot, start % ring], low:high]
    for tap in range(kept):
        for i in range(len(state)):
            before[tap, i] = state[i, tap] if start else float32(0)

    for row in range(first, stop):
        total = out[row, low:high]
        offsets = bias[low:high]
        for i in range(len(total)):
            total[i] = offsets[i] if len(bias) else float32(0)
        state = pool[table[slot, (start + row - first + 1) % ring], low:high]
        for tap in range(kept + 1):
            source = row - kept + tap
            inputs = x[source, low:high] if source >= first else before[source - first + kept]
            weights = taps[tap, low:high]
            for i in range(len(total)):
                total[i] = fused(weights[i], inputs[i], total[i])
            if tap and row >= stop - ring:
                for i in range(len(total)):
                    state[i, tap - 1] = inputs[i]
        if silu:
            for i in range(len(total)):
                total[i] /= float32(1) + exp(-total[i])


@kernel(parallel=True, **JIT)
def _scan(
    queries: ndarray,
    keys: ndarray,
    values: ndarray,
    log_decay: ndarray,
    beta: ndarray,
    pool: ndarray,
    table: ndarray,
    slots: ndarray,
    positions: ndarray,
    threads: int,
    out: ndarray,
) -> None:
    runs = _runs(slots, positions)
    heads = values.shape[1]
    cursors = stretches(len(runs) * heads, threads)
    for thread in numba.prange(threads):
        decay = np.empty(keys.shape[2], float32)
        item = claim(cursors, thread)
        while item >= 0:
            # By head first, so that one long run among short ones is not one thread's stretch.
            head, run = divmod(item, len(runs))
            _scan_run(
                queries, keys, values, log_decay, beta, pool, table, runs[run], head, decay, out
            )
            item = claim(cursors, thread)


@kernel(**INNER)
def _scan_run(
    queries: ndarray,
    keys: ndarray,
    values: ndarray,
    log_decay: ndarray,
    beta: ndarray,
    pool: ndarray,
    table: ndarray,
    run: ndarray,
    head: int,
    decay: ndarray,
    out: ndarray,
) -> None:
    """The state is updated in place, in the block of the next row whose state is to be kept."""
    first, stop, slot, start = run
    ring = table.shape[1]
    _, heads, value_dim, key_dim = pool.shape
    group = head // (heads // keys.shape[1])
    block = table[slot, start % ring]
    for row in range(first, stop):
        source = block
        block = table[slot, (start + max(row, stop - ring) - first + 1) % ring]
        state = pool[block, head]
        if start == 0 and row == first:
            state[:] = 0
        elif block != source:
            _copy(pool[source, head], state)

        if log_decay.shape[2] == 1:
            decay[:] = exp(log_decay[row, head, 0])
        else:
            for i in range(key_dim):
                decay[i] = exp(log_decay[row, head, i])
        query = queries[row, group]
        key = keys[row, group]
        for column in range(value_dim):
            memory = state[column]
            value = values[row, head, column]
            if len(beta):
                value = beta[row, head] * (value - recall(memory, decay, key))
            out[row, head, column] = remember(memory, decay, key, query, value)


@kernel(**INNER)
def _copy(source: ndarray, target: ndarray) -> None:
    """Numba's own assignment of slices allocates, in case they overlap."""
    for column in range(len(source)):
        for i in range(source.shape[1]):
            target[column, i] = source[column, i]
