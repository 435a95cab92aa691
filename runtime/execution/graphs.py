"""Small steps as captured graphs: padded to a few shapes, and fed through static buffers."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
from torch import Tensor

from hocket.runtime.devices.device import Device, Work
from hocket.runtime.devices.marks import no_marks
from hocket.runtime.devices.rows import Rows
from hocket.runtime.execution.changes import NO_CHANGES, Changes, ChangeWriter
from hocket.runtime.execution.graph_shapes import Shape
from hocket.runtime.execution.layout import Packing, lay_out
from hocket.runtime.messages import RankRows

# Given a step's buffer, what lies where in it, and the hidden states that enter the first layer.
Run = Callable[[Tensor, Packing, Tensor | None], Awaitable[Tensor]]

# Beyond these a mixed step runs eagerly, since the device then takes longer than the host.
_MOST_PADDING = 256  # rows
_MOST_PAIRS = 1 << 20  # of a prompt's row and a position that it sees


class Graphs:
    """A graph runs one micro-batch of some size, or two of the same size.

    In a decode graph each row attends by itself, so it fits any step whose runs are a token and
    its drafts. A mixed graph has a single for each row and a few tiles, of which some stay unused.
    Real rows stay together and in order, so a recurrence still finds its runs. Padding rows are
    singles at position 0 of the padding slot, and a capture has no others: they touch no
    sequence's cache. Their marks are zeros, so they have no source to attend to.
    Steps with adapters have graphs of their own, so that the others do not pay for them.
    """

    _start: int  # of the part of the device's inputs that all these graphs read

    def __init__(
        self,
        drafts: int,
        device: Device,
        padding_slot: int,
        writer: ChangeWriter | None,
        layers: range,
        split_layers: range,
        entering: Tensor | None,
        marked: bool,
    ) -> None:
        """`entering` is a later stage's static input, with the rows of the largest graph."""
        self._device = device
        self._padding_slot = padding_slot
        self._writer = writer
        self._drafts = drafts
        self._layers = layers
        self._split_layers = split_layers
        self._entering = entering
        self._marked = marked
        self._graphs: dict[tuple[Shape, bool], Work] = {}  # also by whether it has adapters

    def capture(self, run: Run, shapes: list[Shape], adaptable: bool) -> None:
        inputs = self._device.inputs
        none = np.zeros(0, np.int64)
        keys = list(product(shapes, (True, False) if adaptable else (False,)))
        blanks = [
            self._lay_out(Rows(none, none, adapters=none if adapted else None), 0, shape)
            for shape, adapted in keys
        ]
        self._start = inputs.reserve(max(len(packed) for packed, _ in blanks))
        for (shape, adapted), (packed, packing) in zip(keys, blanks, strict=True):
            inputs.write(self._start, packed)
            inputs.flush()
            buffer = inputs.view(self._start, len(packed))
            entering = None if self._entering is None else self._entering[: shape.rows]
            work = partial(run, buffer, packing, entering)
            self._graphs[shape, adapted] = self._device.capture(work)

    async def replay(
        self,
        rows: Rows,
        split: int,
        entering: Tensor | None,
        ranks: RankRows | None,
        changes: Changes,
    ) -> Tensor | None:
        """Hidden states, valid until the next replay; None if no graph fits.

        Every attention rank replays the graph that the busiest needs, or none of them does.
        """
        if entering is not None and self._entering is None:
            return None
        shape = self._ranks_shape(ranks, split) if ranks else self._own_shape(rows, split)
        if not shape or not (graph := self._graphs.get((shape, rows.adapters is not None))):
            return None
        first = shape.rows // 2 - split if split else 0  # A first half is padded in front.
        real = slice(first, first + len(rows))
        packed, _ = self._lay_out(rows, first, shape, changes)
        if entering is not None and self._entering is not None:
            self._entering[real].copy_(entering)
        self._device.inputs.write(self._start, packed)
        self._device.inputs.flush()
        return (await graph())[real]

    def _own_shape(self, rows: Rows, split: int) -> Shape | None:
        size = max(split, len(rows) - split)
        # A draft model starts a row before the last token.
        mixed = bool(abs(rows.offsets).max() > self._drafts)
        shape = Shape.fitting(self._device, size, 2 if split else 1, mixed)
        if mixed:
            pairs = 0 if rows.prompt_positions is None else rows.prompt_positions.sum()
            if pairs > _MOST_PAIRS or shape.rows - len(rows) > _MOST_PADDING:
                return None
        return shape

    def _ranks_shape(self, ranks: RankRows, split: int) -> Shape | None:
        size = ranks.most(bool(split))
        halves = 2 if split else 1
        if not ranks.decoding and (ranks.embeds or halves * size * ranks.longest > _MOST_PAIRS):
            return None
        return Shape.fitting(self._device, size, halves, not ranks.decoding)

    def _lay_out(
        self, rows: Rows, first: int, shape: Shape, changes: Changes = NO_CHANGES
    ) -> tuple[np.ndarray, Packing]:
        """With so many padding rows `first`."""
        if self._marked and rows.marks is None:
            rows = replace(rows, marks=no_marks(len(rows)))
        if rows.prompt_positions is not None:  # A graph cannot keep what holds for one step alone.
            rows = replace(rows, prompt_positions=None)
        return lay_out(
            rows.padded(shape.rows, self._padding_slot, first),
            shape.rows // 2 if shape.halves == 2 else 0,
            self._layers,
            self._split_layers,
            self._device.ops.tile_rows if shape.mixed else None,
            changes=self._writer.padded(changes, shape.rows) if self._writer else NO_CHANGES,
            fixed=True,
        )
