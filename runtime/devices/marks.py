"""Works out each row's `Marks` on the host, from the layout of its prompt."""

import numpy as np

from hocket.runtime.messages import Admission, Layout

MARKS = 7  # for each row: those of `Marks`, in its order
_ROPE = slice(0, 3)
_AHEAD = 3
_SOURCE_LENGTH = 4
_SEGMENT = 5
_DECODER_START = 6


def no_marks(rows: int) -> np.ndarray:
    return np.zeros((MARKS, rows), np.int64)


class PromptMarks:
    """Within a prompt the host knows each row's position. After it, all rows have one mark."""

    def __init__(self, slots: int) -> None:
        self._after = no_marks(slots)
        self._within: dict[int, np.ndarray] = {}  # [MARKS, prompt_len] by slot
        self._lengths = np.zeros(slots, np.int64)  # of those arrays

    def admit(self, admission: Admission) -> None:
        slot = admission.slot
        self._after[:, slot] = 0
        self._lengths[slot] = 0
        self._within.pop(slot, None)
        if admission.layout:
            marks = _marks(admission.layout, admission.prompt_len)
            self._after[:, slot] = marks[:, -1]
            self._lengths[slot] = admission.prompt_len
            self._within[slot] = marks

    def of(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """[MARKS, rows]. A slot's rows are neighbours."""
        marks = self._after[:, slots]
        inside = np.flatnonzero(positions < self._lengths[slots])
        if len(inside):
            for run in np.split(inside, np.flatnonzero(np.diff(slots[inside])) + 1):
                marks[:, run] = self._within[slots[run[0]]][:, positions[run]]
        return marks


def _marks(layout: Layout, prompt_len: int) -> np.ndarray:
    """[MARKS, prompt_len + 1]: the last stands for all later positions."""
    marks = no_marks(prompt_len + 1)
    for start, stop in layout.both_ways:
        marks[_AHEAD, start:stop] = np.arange(stop - start)[::-1]
    for start, height, width in layout.grids:
        # An image's rows share one time, and the text goes on after its longer side.
        rows = np.arange(height * width)
        stop = start + len(rows)
        marks[_ROPE, start:stop] += np.stack([0 * rows, *np.divmod(rows, width)]) - rows
        marks[_ROPE, stop:] += max(height, width) - len(rows)
    marks[_SOURCE_LENGTH] = layout.source_len
    marks[_DECODER_START] = layout.decoder_start
    marks[_AHEAD, : layout.source_len] = np.arange(layout.source_len)[::-1]
    if layout.second_text:
        marks[_SEGMENT, layout.second_text :] = 1
    return marks
