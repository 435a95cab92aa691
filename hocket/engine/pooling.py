"""Makes one vector of an input's hidden states, in each of sentence-transformers' ways."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class Pooling:
    modes: tuple[Mode, ...] = ("lasttoken",)  # their vectors are joined in this order
    skipped: int = 0  # leading tokens that are left out
    dimensions: int | None = None  # how much of the joined vector is kept

    def span(self, length: int) -> tuple[int, int]:
        """The positions that are needed. Those before them may come from the prefix cache."""
        if self.modes == ("lasttoken",):
            return length - 1, length
        if self.modes == ("cls",):
            return self.skipped, self.skipped + 1
        return self.skipped, length

    def vector(self, summaries: list[bytes], length: int) -> list[float]:
        """Of length 1. Each step that computed a part of the span gave a summary, [5, hidden]."""
        parts = np.stack([np.frombuffer(part, np.float32).reshape(5, -1) for part in summaries])
        sums, weighted_sums, maxima, firsts, lasts = parts.astype(np.float64).swapaxes(0, 1)
        start, stop = self.span(length)
        count = stop - start
        total = sums.sum(0)
        pooled = {
            "cls": firsts[0],
            "max": maxima.max(0),
            "mean": total / count,
            "mean_sqrt_len_tokens": total / count**0.5,
            "weightedmean": weighted_sums.sum(0) / (count * (start + 1 + stop) / 2),
            "lasttoken": lasts[-1],
        }
        joined = np.concatenate([pooled[mode] for mode in self.modes])[: self.dimensions]
        return (joined / max(np.linalg.norm(joined), 1e-12)).astype(np.float32).tolist()
