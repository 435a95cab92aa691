"""What a step writes to the page tables and the slots, before its forward and after it.

The changes travel in the forward's own buffer, so a graph holds them too.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from hocket.runtime.cache.groups import PADDING_BLOCK
from hocket.runtime.cache.store import CacheStore
from hocket.runtime.devices.device import Device
from hocket.runtime.devices.slots import Slots
from hocket.runtime.messages import Step

_LEAST_PAGES = 64  # that a graph has room for. It has one more for every few rows.
_ROWS_A_PAGE = 4


class Changes(NamedTuple):
    """Each is a table with a column for each change."""

    pages: np.ndarray  # as `CacheStore.located` gives them
    tokens: np.ndarray  # slot, position and token, which a later stage has sampled
    advances: np.ndarray  # slot, and how many of its rows stand whatever the drafts' fate


NO_CHANGES = Changes(*(np.zeros((height, 0), np.int64) for height in (2, 3, 2)))


class ChangeWriter:
    """Every method needs the device's scope."""

    def __init__(self, device: Device, slots: Slots, store: CacheStore, last_stage: bool) -> None:
        self._device = device
        self._slots = slots
        self._store = store
        self._last_stage = last_stage
        # One column of each that changes nothing.
        self._neutral = Changes(
            store.located([(0, slots.padding, 0, PADDING_BLOCK)]),
            np.array([[slots.padding], [0], [0]]),
            np.array([[slots.padding], [0]]),
        )

    def of(self, step: Step, slots: np.ndarray, standing: np.ndarray) -> Changes:
        """Given each run's slot, and its rows but for the drafts."""
        pages = self._store.located(step.pages) if step.pages else NO_CHANGES.pages
        is_news = step.tokens and not self._last_stage
        tokens = np.array(step.tokens).T if is_news else NO_CHANGES.tokens
        return Changes(pages, tokens, np.array([slots, standing]))

    def write_now(self, changes: Changes) -> Changes:
        """For work that comes ahead of the forward. Returns what is left for the forward."""
        if changes.pages.size:
            self._store.write(*self._device.upload(changes.pages))
        if changes.tokens.size:
            self._slots.write(*self._device.upload(changes.tokens.copy()))
        return NO_CHANGES._replace(advances=changes.advances)

    def padded(self, changes: Changes, rows: int) -> Changes:
        """To the widths that a graph of so many rows has. What does not fit is written now."""
        # Where an upload is free, it costs less to write pages only in the steps that have some.
        pages = 0 if self._device.ops.host_reads_are_free else _LEAST_PAGES + rows // _ROWS_A_PAGE
        tokens = 0 if self._last_stage else rows
        if changes.pages.shape[1] > pages or changes.tokens.shape[1] > tokens:
            changes = self.write_now(changes)
        widths = pages, tokens, min(rows, self._slots.padding)
        return Changes(*map(_filled, changes, self._neutral, widths))

    def before(self, pages: Tensor, tokens: Tensor) -> None:
        """Here and in `after`, the tables are flat and on the device."""
        if len(pages):
            self._store.write(*pages.view(2, -1))
        if len(tokens):
            self._slots.write(*tokens.view(3, -1))

    def after(self, advances: Tensor) -> None:
        if len(advances):
            self._slots.advance(*advances.view(2, -1))


def _filled(table: np.ndarray, neutral: np.ndarray, width: int) -> np.ndarray:
    if table.shape[1] == width:
        return table
    filled = neutral.repeat(width, 1)
    filled[:, : table.shape[1]] = table
    return filled
