"""Whether a step runs as two micro-batches, and where it is cut."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

# By rising count of rows: how many times faster a step ran split than whole.
Gains = tuple[tuple[int, float], ...]
ALWAYS: Gains = ((2, math.inf),)

WORTHWHILE = 1.02  # a smaller gain is within the noise of its measurement
_GEMM_TILE = 128


@dataclass(frozen=True)
class SplitPolicy:
    prefill: Gains = ()
    decode: Gains = ()  # for steps of one row a sequence, and its drafts
    position_cost: float = 0.0  # of attending to one position, where a row's products cost 1
    graphs: bool = False  # a split graph has halves of one size

    def pays(self, rows: int, decoding: bool) -> bool:
        gains = self.decode if decoding else self.prefill
        if rows < 2 or not gains:
            return False
        above = bisect_left(gains, (rows,))
        if above in (0, len(gains)):
            _, nearest = gains[min(above, len(gains) - 1)]
            return nearest > WORTHWHILE
        few, low = gains[above - 1]
        many, high = gains[above]
        return low + (high - low) * math.log(rows / few, many / few) > WORTHWHILE

    def cut(self, starts: list[int], counts: list[int], decoding: bool) -> int:
        """Rows in the first half: at least one. Run i has `counts[i]` from `starts[i]`."""
        rows = sum(counts)
        if rows < 2:
            return 1
        if decoding and self.graphs:
            return rows // 2
        totals = [0.0, *accumulate(map(self._cost, starts, counts))]
        run = bisect_left(totals, totals[-1] / 2) - 1
        rest = totals[-1] / 2 - totals[run]
        start = starts[run]
        inside = bisect_left(range(counts[run]), rest, key=lambda n: self._cost(start, n + 0.5))
        cut = sum(counts[:run]) + inside
        if rows >= 8 * _GEMM_TILE:  # Between matrix tiles, so that none is half used.
            cut = round(cut / _GEMM_TILE) * _GEMM_TILE
        return min(max(cut, 1), rows - 1)

    def _cost(self, start: int, count: float) -> float:
        return count * (1 + self.position_cost * (start + count / 2))
