"""Turns runs of slots into the rows of a micro-batch, on the host and without a Python loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hocket.models.batch import UNUSED_SINGLE, PromptRun

_SPARE_TILES = 8  # of a graph, beyond those that its rows would fill: a run's last is seldom full
_GAP = np.zeros(1, np.int64)
_NOWHERE = slice(0)


@dataclass(frozen=True, slots=True)
class Rows:
    """For each row, its slot and how far it lies past that slot's computed tokens."""

    slots: np.ndarray
    offsets: np.ndarray
    wanted: np.ndarray | None = None  # as in `Batch`
    alone: np.ndarray | None = None  # flags the rows, at the ends of runs, that must be singles
    marks: np.ndarray | None = None  # [MARKS, rows]
    adapters: np.ndarray | None = None  # as in `Batch`
    prompt_positions: np.ndarray | None = None  # -1 for a row that is not a prompt's

    @classmethod
    def of(cls, slots: np.ndarray, counts: np.ndarray) -> "Rows":
        if counts.sum() == len(counts):
            return cls(slots, counts - 1)
        return cls(np.repeat(slots, counts), within_runs(counts))

    def __len__(self) -> int:
        return len(self.slots)

    def padded(self, count: int, padding_slot: int, first: int = 0) -> "Rows":
        """To `count` rows, of which these begin at `first`. All are then wanted."""
        if count == len(self) and self.wanted is None:
            return self

        def among(array: np.ndarray, padding: int) -> np.ndarray:
            wider = np.full((*array.shape[:-1], count), padding, array.dtype)
            wider[..., first : first + len(self)] = array
            return wider

        def if_any(array: np.ndarray | None, padding: int) -> np.ndarray | None:
            return None if array is None else among(array, padding)

        return Rows(
            among(self.slots, padding_slot),
            among(self.offsets, 0),
            alone=if_any(self.alone, False),
            marks=if_any(self.marks, 0),
            adapters=if_any(self.adapters, -1),
            prompt_positions=if_any(self.prompt_positions, -1),
        )

    def halves(self, split: int) -> list["Rows"]:
        """The cut may fall inside a sequence."""
        return [self._part(0, split), self._part(split, len(self))]

    def _part(self, start: int, stop: int) -> "Rows":
        def ours(array: np.ndarray | None) -> np.ndarray | None:
            return None if array is None else array[..., start:stop]

        wanted = self.wanted
        if wanted is not None:
            wanted = wanted[(wanted >= start) & (wanted < stop)] - start
        return Rows(
            self.slots[start:stop],
            self.offsets[start:stop],
            wanted,
            ours(self.alone),
            ours(self.marks),
            ours(self.adapters),
            ours(self.prompt_positions),
        )

    def prompt_runs(self) -> list[PromptRun]:
        if self.prompt_positions is None:
            return []
        rows = np.flatnonzero(self.prompt_positions >= 0)
        starts = np.flatnonzero(np.diff(self.slots[rows], prepend=-1))
        firsts = rows[starts]
        counts = np.diff(starts, append=len(rows))
        table = np.stack([firsts, counts, self.slots[firsts], self.prompt_positions[firsts]], 1)
        return [PromptRun(*run) for run in table.tolist()]

    def arrays(self, tile_rows: range | None, fixed: bool = False) -> list[np.ndarray]:
        """Slots, offsets, and `Batch`'s singles, tiles, wanted rows (none: all), marks, adapters.

        A graph needs shapes that depend on the count of rows alone. With no `tile_rows` all rows
        are singles. If `fixed`, both lists are filled up with unused entries.
        """
        none = self.offsets[:0]
        marks = none if self.marks is None else self.marks.ravel()
        adapters = none if self.adapters is None else self.adapters
        # The host must be quick for decoding.
        if tile_rows is None or not (fixed or self.offsets.any()):
            return [self.slots, self.offsets, np.arange(len(self)), none, none, marks, adapters]
        if fixed:
            most_tiles = len(self) // tile_rows[-1] + _SPARE_TILES
            singles, tiles = self._singles_and_tiles(tile_rows, most_tiles)
            singles = _filled_up(singles, len(self), UNUSED_SINGLE)
            tiles = _filled_up(tiles, 2 * most_tiles, 0)
        else:
            singles, tiles = self._singles_and_tiles(tile_rows)
        # With its last row, a micro-batch that samples nothing still has some to compute.
        wanted = none if self.wanted is None else np.union1d(self.wanted, [len(self) - 1])
        return [self.slots, self.offsets, singles, tiles, wanted, marks, adapters]

    def _singles_and_tiles(
        self, tile_rows: range, most_tiles: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tiles are flat. If they are too few, the longest runs get them."""
        starts = np.ones(len(self), bool)
        starts[1:] = self.slots[1:] != self.slots[:-1]
        starts[1:] |= self.offsets[1:] == self.offsets[:-1]  # padding
        firsts = np.flatnonzero(starts if self.alone is None else starts | self.alone)
        counts = np.diff(firsts, append=len(self))
        height = tile_rows[-1]
        pieces = np.where(counts >= tile_rows.start, -(-counts // height), 0)
        if most_tiles is not None and pieces.sum() > most_tiles:
            longest_first = np.argsort(-counts, kind="stable")
            pieces[longest_first[pieces[longest_first].cumsum() > most_tiles]] = 0
        singles = np.flatnonzero(np.repeat(pieces == 0, counts))
        done = within_runs(pieces) * height
        lengths = np.minimum(np.repeat(counts, pieces) - done, height)
        return singles, np.stack([np.repeat(firsts, pieces) + done, lengths], axis=1).ravel()


def _filled_up(array: np.ndarray, length: int, unused: int) -> np.ndarray:
    return np.concatenate([array, np.full(length - len(array), unused)])


def within_runs(counts: np.ndarray) -> np.ndarray:
    """[2, 3] -> [0, 1, 0, 1, 2]"""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


class Packer:
    """Lays arrays out in one buffer, for one upload.

    Each starts on a 16-byte boundary, or Triton would compile its kernels again for the others.
    """

    def __init__(self) -> None:
        self._pieces = [_GAP[:0]]
        self._end = 0

    def add(self, arrays: Sequence[np.ndarray]) -> list[slice]:
        """Where each will lie."""
        places = []
        for array in arrays:
            if not (size := array.size):
                places.append(_NOWHERE)
                continue
            places.append(slice(self._end, self._end + size))
            self._pieces += [array, _GAP] if size % 2 else [array]
            self._end += size + size % 2
        return places

    def buffer(self) -> np.ndarray:
        """Flat, in int64."""
        return np.concatenate(self._pieces, axis=None, dtype=np.int64)
