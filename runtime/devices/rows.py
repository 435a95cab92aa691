"""Turns runs of slots into the rows of a micro-batch, on the host and without a Python loop."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Rows:
    """For each row, its slot and how far it lies past that slot's computed tokens."""

    slots: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, slots: np.ndarray, counts: np.ndarray) -> "Rows":
        if counts.sum() == len(counts):
            return cls(slots, counts - 1)
        return cls(np.repeat(slots, counts), within_runs(counts))

    def __len__(self) -> int:
        return len(self.slots)

    def halves(self, split: int) -> list["Rows"]:
        """The cut may fall inside a sequence. With 0 there is one "half"."""
        if not split:
            return [self]
        first = Rows(self.slots[:split], self.offsets[:split])
        second = Rows(self.slots[split:], self.offsets[split:])
        return [first, second]

    def as_singles(self) -> list[np.ndarray]:
        """Like `arrays`, but their shapes depend on the count of rows alone."""
        return [self.slots, self.offsets, np.arange(len(self)), self.offsets[:0]]

    def arrays(self, tile_rows: range) -> list[np.ndarray]:
        """Slots, offsets, and `Batch`'s singles and tiles."""
        if not self.offsets.any():  # A decode step, for which the host must be quick.
            return self.as_singles()
        starts = np.ones(len(self), bool)
        starts[1:] = self.slots[1:] != self.slots[:-1]
        firsts = np.flatnonzero(starts)
        counts = np.diff(firsts, append=len(self))
        tiled = counts >= tile_rows.start
        singles = np.flatnonzero(np.repeat(~tiled, counts))

        size = tile_rows[-1]
        firsts = firsts[tiled]
        counts = counts[tiled]
        pieces = -(-counts // size)
        done = within_runs(pieces) * size
        lengths = np.minimum(np.repeat(counts, pieces) - done, size)
        tiles = np.stack([np.repeat(firsts, pieces) + done, lengths], axis=1)
        return [self.slots, self.offsets, singles, tiles.ravel()]


def within_runs(counts: np.ndarray) -> np.ndarray:
    """[2, 3] -> [0, 1, 0, 1, 2]"""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def pack(arrays: list[np.ndarray]) -> tuple[np.ndarray, list[slice]]:
    """One buffer for one upload, and where each array lies in it.

    Each starts on a 16-byte boundary, or Triton would compile its kernels again for the others.
    """
    places = []
    end = 0
    for array in arrays:
        places.append(slice(end, end + len(array)))
        end += len(array) + len(array) % 2
    buffer = np.zeros(end, np.int64)
    for array, place in zip(arrays, places, strict=True):
        buffer[place] = array
    return buffer, places
