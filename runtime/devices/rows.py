"""Turns runs of slots into the rows of a micro-batch, on the host and without a Python loop."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Rows:
    """For each row, its slot and how far it lies past that slot's computed tokens."""

    slots: np.ndarray
    offsets: np.ndarray
    wanted: np.ndarray | None = None  # as in `Batch`
    alone: np.ndarray | None = None  # flags the rows, at the ends of runs, that must be singles
    marks: np.ndarray | None = None  # [MARKS, rows]
    adapters: np.ndarray | None = None  # as in `Batch`

    @classmethod
    def of(cls, slots: np.ndarray, counts: np.ndarray) -> "Rows":
        if counts.sum() == len(counts):
            return cls(slots, counts - 1)
        return cls(np.repeat(slots, counts), within_runs(counts))

    def __len__(self) -> int:
        return len(self.slots)

    def padded(self, count: int, padding_slot: int) -> "Rows":
        spare = 0, count - len(self)
        slots = np.pad(self.slots, spare, constant_values=padding_slot)
        alone = None if self.alone is None else np.pad(self.alone, spare)
        marks = None if self.marks is None else np.pad(self.marks, ((0, 0), spare))
        return Rows(slots, np.pad(self.offsets, spare), alone=alone, marks=marks)

    def halves(self, split: int) -> list["Rows"]:
        """The cut may fall inside a sequence. With 0 there is one "half"."""
        if not split:
            return [self]
        return [self._part(0, split), self._part(split, len(self))]

    def _part(self, start: int, stop: int) -> "Rows":
        wanted = self.wanted
        if wanted is not None:
            wanted = wanted[(wanted >= start) & (wanted < stop)] - start
        alone = None if self.alone is None else self.alone[start:stop]
        marks = None if self.marks is None else self.marks[:, start:stop]
        adapters = None if self.adapters is None else self.adapters[start:stop]
        slots = self.slots[start:stop]
        return Rows(slots, self.offsets[start:stop], wanted, alone, marks, adapters)

    def arrays(self, tile_rows: range | None) -> list[np.ndarray]:
        """Slots, offsets, and `Batch`'s singles, tiles, wanted rows (none: all), marks, adapters.

        With no `tile_rows` all are singles, so the shapes depend on the count of rows alone.
        """
        none = self.offsets[:0]
        marks = none if self.marks is None else self.marks.ravel()
        adapters = none if self.adapters is None else self.adapters
        if tile_rows is None or not self.offsets.any():  # The host must be quick for decoding.
            return [
                self.slots,
                self.offsets,
                np.arange(self.slots.size),
                none,
                none,
                marks,
                adapters,
            ]
        starts = np.ones(len(self), bool)
        starts[1:] = self.slots[1:] != self.slots[:-1]
        firsts = np.flatnonzero(starts if self.alone is None else starts | self.alone)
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
        # With its last row, a micro-batch that samples nothing still has some to compute.
        wanted = none if self.wanted is None else np.union1d(self.wanted, [len(self) - 1])
        return [self.slots, self.offsets, singles, tiles.ravel(), wanted, marks, adapters]


def within_runs(counts: np.ndarray) -> np.ndarray:
    """[2, 3] -> [0, 1, 0, 1, 2]"""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


class Packer:
    """Lays arrays out in one buffer, for one upload.

    Each starts on a 16-byte boundary, or Triton would compile its kernels again for the others.
    """

    def __init__(self) -> None:
        self._placed: list[tuple[slice, np.ndarray]] = []
        self._end = 0

    def add(self, arrays: list[np.ndarray]) -> list[slice]:
        """Where each will lie."""
        places = []
        for array in arrays:
            place = slice(self._end, self._end + array.size)
            self._end = place.stop + array.size % 2
            self._placed.append((place, array))
            places.append(place)
        return places

    def buffer(self) -> np.ndarray:
        buffer = np.zeros(self._end, np.int64)
        for place, array in self._placed:
            buffer[place] = array
        return buffer
