"""Divides the attention of prompts' runs into calls that each gather a bounded number of keys.

The first call is causal. It has every run's own keys, and as much of their contexts as there is
room for. What is left of a context lies before all of its run's rows, and goes in calls of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hocket.models.batch import PromptRun

COPY_TOKENS = 64  # of one program


class _Segment(NamedTuple):
    """So many rows attend to these positions of a slot. Rows between runs have none."""

    rows: int
    slot: int = 0
    seen: range = range(0)


@dataclass(frozen=True)
class Call:
    """Its rows and its gathered keys are each cut into the same number of segments."""

    rows: slice
    keys: int
    most_rows: int  # of a segment
    most_keys: int
    row_bounds: Tensor  # [segments + 1] in int32, counted from its first row
    key_bounds: Tensor
    copies: Tensor  # [n, 4] in int32: a slot, a position, a count, and their place among the keys


@dataclass(frozen=True)
class Plan:
    runs: list[PromptRun]
    first: Call  # of all rows
    earlier: list[list[Call]]  # for each run whose context the first call does not hold


def plan_calls(
    runs: Sequence[PromptRun], rows: int, room: int, window: int, device: torch.device
) -> Plan | None:
    """No call has more than `room` keys, which is at least `rows`. None if no run is planned.

    A run is left out if its window does not fit the first call: the others have no mask.
    """
    spare = room - sum(run.count for run in runs)
    planned = []
    segments = []
    unseen = []
    end = 0
    for run in runs:
        context = min(run.position, window - 1) if window else run.position
        if window and context > spare:
            continue
        start = run.position - min(context, spare)
        spare -= run.position - start
        if run.row > end:
            segments.append(_Segment(run.row - end))
        segments.append(_Segment(run.count, run.slot, range(start, run.position + run.count)))
        end = run.row + run.count
        planned.append(run)
        if start and not window:
            unseen.append((run, range(start)))
    if not planned:
        return None
    if rows > end:
        segments.append(_Segment(rows - end))
    earlier = [
        [
            _call(run.row, [_Segment(run.count, run.slot, seen[first : first + room])], device)
            for first in seen[::room]
        ]
        for run, seen in unseen
    ]
    return Plan(planned, _call(0, segments, device), earlier)


def _call(first_row: int, segments: list[_Segment], device: torch.device) -> Call:
    counts = [segment.rows for segment in segments]
    lengths = [len(segment.seen) for segment in segments]
    row_bounds = np.cumsum([0, *counts])
    key_bounds = np.cumsum([0, *lengths])
    copies = np.concatenate([*map(_copies, segments, key_bounds)])
    # The copies come first, so that their kernel always finds them aligned.
    packed = np.concatenate([copies.ravel(), row_bounds, key_bounds], dtype=np.int32)
    uploaded = torch.from_numpy(packed).pin_memory().to(device, non_blocking=True)
    bounds = uploaded[copies.size :].view(2, -1)
    return Call(
        rows=slice(first_row, first_row + sum(counts)),
        keys=sum(lengths),
        most_rows=max(counts),
        most_keys=max(lengths),
        row_bounds=bounds[0],
        key_bounds=bounds[1],
        copies=uploaded[: copies.size].view(-1, 4),
    )


def _copies(segment: _Segment, first_key: int) -> np.ndarray:
    seen = segment.seen
    done = np.arange(0, len(seen), COPY_TOKENS)
    counts = np.minimum(len(seen) - done, COPY_TOKENS)
    slots = np.full_like(done, segment.slot)
    return np.stack([slots, seen.start + done, counts, first_key + done], axis=1)
