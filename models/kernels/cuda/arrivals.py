"""How the programs of one launch finish a sum together, with no atomic operation on a float.

Each stores its term and counts itself in. The last one adds all terms in a fixed order, so no bit
depends on which one that is. Counters are int32, and zero between launches. The launches that share
a counter must run on one stream.
"""

import triton
import triton.language as tl


@triton.jit
def is_last_to_arrive(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """If so, loads that pass the first cache by (".cg") see all that the others have stored."""
    tl.debug_barrier()  # One thread announces the stores of all.
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    if is_last:
        tl.store(counter, 0)
    return is_last


@triton.jit
def join_splits(
    total: tl.tensor,
    live: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    tile: tl.tensor,
    MAX_SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Whether this program is its tile's last to finish, and if so, the sum of their totals.

    The grid's last axis holds a tile's programs.
    """
    splits = tl.num_programs(2)
    SIDE: tl.constexpr = total.shape[0]
    ROWS: tl.constexpr = total.shape[1]
    partials += tile * splits * ROWS * SIDE
    partials += tl.arange(0, ROWS)[None, :] * SIDE + tl.arange(0, SIDE)[:, None]
    tl.store(partials + tl.program_id(2) * ROWS * SIDE, total, live)
    is_last = is_last_to_arrive(arrivals + tile, splits)
    if is_last:
        total = tl.zeros_like(total)
        for split in tl.static_range(MAX_SPLITS):
            theirs = partials + split * ROWS * SIDE
            total += tl.load(theirs, live & (split < splits), 0.0, cache_modifier=".cg")
    return is_last, total
